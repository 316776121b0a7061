"""How often the holdout loop says `met` just past the threshold, for files and folders.

Every finalist is 1% over its limit, and errs on its own. The loop, gates and splits are real.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from narrowgauge.calibration.budget import Budget
from narrowgauge.calibration.contract import Coverage, ScoredSetting
from narrowgauge.calibration.holdout import Holdout
from narrowgauge.data.passages import Passage
from narrowgauge.measure.classification import TopK
from narrowgauge.measure.divergence import Divergence
from narrowgauge.measure.gate import Gate
from narrowgauge.measure.language import LanguageGate, language_metric
from narrowgauge.measure.metric import MeanMetric
from narrowgauge.measure.scores import Row, Scores
from narrowgauge.options.calibrate import CalibrateOptions
from narrowgauge.progress import Progress
from narrowgauge.search.candidates import Candidate
from narrowgauge.search.search import Search, SearchSettings

RUNS = 120
SLACK = 2 * np.sqrt(0.05 * 0.95 / RUNS)


class Accuracy(TopK):
    """Top-1, whose records are simply 0 and 100."""

    _values, headroom = MeanMetric._values, MeanMetric.headroom

    def hits(self, record):
        return None


def classifier(random, true_drop):
    gate = Gate([Accuracy(None)])

    def score():
        draws = 100 * random.random(600)
        before, after = 100.0 * (draws < 99), 100.0 * (draws > true_drop + 1)
        return Scores(
            gate.metrics, None, [Row([a], [b], 0.01) for a, b in zip(before, after, strict=True)]
        )

    return gate, score


def language_model(random, true_drop):
    """Its 112 windows come from 40 documents, and the loss is skewed and differs by document."""
    gate = LanguageGate(
        [language_metric("perplexity", False, False).renamed("perplexity", 1.0)], str
    )
    documents = random.integers(0, 40, 112)
    passages = [Passage("", (1,), (1,), document=str(number)) for number in documents]

    def score():
        by_document = random.lognormal(-0.125, 0.5, 40)[documents]
        rises = np.log1p(true_drop / 100) * by_document + random.normal(0, 0.01, 112)
        rows = [Divergence(256, 768.0, 256 * (3 + rise), 2.56, 0.0, 256) for rise in rises]
        return gate.scores(passages, rows)

    return gate, score


def verdict_of(world, random, true_drop):
    gate, score = world(random, true_drop)
    finalist = SimpleNamespace(
        speed=lambda: None,
        checks=list,
        settings=lambda: [ScoredSetting()],
        score=lambda setting, is_enough: score(),
        coverage=lambda setting, scores: Coverage(),
    )
    calibrator = SimpleNamespace(
        gate=gate,
        limits_for=lambda recipe: gate.limits(1.0),
        holdout_record=None,
        needs_integers=False,
        runs_only_integers=False,
        does_less_work=lambda recipe: False,
        finalist=lambda recipe: nullcontext(finalist),
    )
    job = SimpleNamespace(
        options=CalibrateOptions(strict=True), budget=Budget(), progress=Progress()
    )
    search = Search([], [], None, SearchSettings((1,)))
    return Holdout(job, calibrator, search).decide(Candidate(number) for number in range(9)).verdict


@pytest.mark.parametrize("world", [classifier, language_model])
def test_met_is_rare_just_past_the_threshold(world):
    random = np.random.default_rng(0)
    assert np.mean([verdict_of(world, random, 1.01) == "met" for _ in range(RUNS)]) <= 0.05 + SLACK


def test_met_is_usual_for_a_folder_well_within_the_threshold():
    random = np.random.default_rng(0)
    assert np.mean([verdict_of(language_model, random, 0.4) == "met" for _ in range(30)]) >= 0.9
