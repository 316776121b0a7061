"""The evidence is a fair sample of the data, and a holdout that was used is known again."""

import numpy as np
import pytest

from narrowgauge.calibration import split
from narrowgauge.calibration.generative.calibrator import _in_sections, _pools
from narrowgauge.data.passages import Passage
from tests.support import toy_decoder

SMALLEST = {"objective": "size", "timing_iterations": 1, "threshold": 10}


def pool_of(groups, longest=None):
    return split.Pool([str(at).encode() for at in range(len(groups))], groups, longest=longest)


@pytest.mark.parametrize("seed", range(5))
def test_a_group_with_half_of_the_samples_has_half_of_any_part_of_the_holdout(seed):
    groups = [*range(1, 1001), *[0] * 1000]
    held_out = np.array(split.three_ways(pool_of(groups), seed).holdout_groups)
    assert np.mean(held_out == 0) == pytest.approx(0.5, abs=0.01)
    assert np.mean(held_out[:100] == 0) == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("seed", range(5))
def test_a_long_document_has_its_share_of_every_set(seed):
    documents = [*map(str, range(1000)), *["book"] * 1000]
    passages = _in_sections(
        [Passage("", (at,), (at,), document=d) for at, d in enumerate(documents)]
    )
    found = split.three_ways(_pools(passages)[0], seed)
    for part in (found.search[:40], found.holdout[:112]):
        assert np.mean(np.array(part) >= 1000) == pytest.approx(0.5, abs=0.22)
    assert max(found.calibration[:48]) >= 1000


@pytest.mark.parametrize("seed", range(5))
def test_the_longest_sample_is_scored_first(seed):
    assert split.three_ways(pool_of([at // 3 for at in range(90)], 41), seed).holdout[0] == 41


def test_a_holdout_is_known_by_its_content_whatever_the_options(subject, kind, tmp_path):
    def uses(**options):
        result = subject.calibrate(**SMALLEST | options)
        return result.holdout_used_before, any("other settings" in note for note in result.notes)

    if kind == "folder":
        text, other = subject.data.read_text(), {"max_length": 20}
        more, fresh = [f"w9 w8 w7 {text}"], [toy_decoder.prose(6000, seed=1)]
    else:
        rows, other = np.load(subject.data), {"seed": 1, "metric": "relative-error"}
        more, fresh = np.concatenate([rows[::-1], 2 * rows[:5]]), 2 * rows + 1
    assert uses() == (False, False)
    assert uses() == (True, False)
    assert uses(**other) == (True, True)
    assert uses(data=more) == (True, True)
    assert uses(data=fresh) == (False, False)
