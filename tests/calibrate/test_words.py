"""A result says what happened, and no more."""

import numpy as np
import pytest

from narrowgauge.calibration.contract import Checked, Decision
from narrowgauge.calibration.headline import summary
from narrowgauge.platforms.table import EIGHT_BITS
from narrowgauge.report.outcomes import MetricOutcome, drop_text
from narrowgauge.search.candidates import Candidate
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.trials import Cost
from tests.calibrate.support import calibrated, normal, write

IMAGES = normal(8, 16, 8, 8)
CLOSEST = Checked(Candidate(Recipe(EIGHT_BITS), Cost(0.5, beats_float=True)))


def said_of(result, out_of_time=False, doubt=False):
    return summary(result, Decision(result.verdict, CLOSEST, ran_out_of_time=out_of_time), doubt)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return calibrated(write(tmp_path_factory.mktemp("words")), IMAGES, search=False)


def scored(result, verdict, name, before, after, drop):
    metric = MetricOutcome(
        name=name,
        unit="percent",
        threshold=1,
        float_score=before,
        score=after,
        drop=drop,
        drop_bound=drop + 0.5,
        standard_error=0.1,
        samples_to_settle=None,
        caveat="",
    )
    return result.model_copy(update={"verdict": verdict, "metric": name, "metrics": (metric,)})


@pytest.mark.parametrize(
    ("name", "after", "drop", "said", "row"),
    [
        ("rmse", 50.13, 0.26, "rmse rises by 0.26% (worse)", "rise 0.26%"),
        ("rmse", 49.87, -0.26, "rmse falls by 0.26% (better)", "rise -0.26%"),
        ("top1", 50.13, -0.26, "top1 rises by 0.26% (better)", "drop -0.26%"),
        ("top1", 50, 0, "top1 is unchanged", "drop 0.00%"),
        ("expected-drop", 49.87, 0.26, "expected accuracy falls by 0.26% (worse)", "drop 0.26%"),
    ],
)
def test_a_score_is_said_to_move_as_it_did(written, name, after, drop, said, row):
    result = scored(written, "met", name, 50, after, drop)
    assert said in said_of(result)
    assert drop_text(result.metrics[0]).startswith(row)
    assert f": {row}" in result._repr_html_()


def test_float_is_best_only_after_a_finished_search(written):
    result = scored(written, "keep-float", "top1", 50, 45, 10)
    assert said_of(result).startswith("Float is best.")
    assert said_of(result, doubt=True).startswith("Nothing was proven")
    assert said_of(result, out_of_time=True).startswith("Nothing better than float was found")


def test_samples_in_groups_are_said_to_be(written):
    samples = written.samples.model_copy(update={"holdout": 600, "holdout_groups": 6})
    result = scored(written, "inconclusive", "top1", 50, 50, 0)
    assert "600 held-out samples, in 6 groups, are too few" in said_of(
        result.model_copy(update={"samples": samples})
    )


def test_a_file_from_an_earlier_run_is_named_and_kept(written):
    before = written.output.read_bytes()
    result = calibrated(written.output.with_name("model.onnx"), IMAGES, search=False, exclude="*")
    assert result.verdict == "keep-float"
    assert f"{written.output} and {written.plan} are from an earlier run" in result.next_step
    assert written.output.read_bytes() == before


def test_what_stands_in_the_way_is_named(tmp_path):
    text = """net (float[1, 1, 8] x, bool flag) => (float[1, 1, 8] y) {
        y = Scan (x) <num_scan_inputs = 1, body = step (float[1, 8] row) => (float[1, 8] out) {
            [choice] out = If (flag) <
                then_branch = a () => (float[1, 8] p) { p = MatMul (row, w) },
                else_branch = b () => (float[1, 8] q) { q = Neg (row) }> }> }"""
    data = [{"x": each, "flag": np.array(True)} for each in normal(8, 1, 1, 8)]
    result = calibrated(write(tmp_path, text, {"w": (8, 8)}), data, search=False)
    assert "If (choice): control flow" in result.summary
