"""What a user reads after `calibrate`, for a file and for a folder."""

import html
import re

import pytest
from rich.console import Console

from narrowgauge.report.calibration_text import show_calibration
from narrowgauge.report.outcomes import drop_text
from tests.calibrate.support import calibrated, kernel, normal, write
from tests.support.clock import ModelClock
from tests.support.kinds import subject_of


@pytest.fixture(params=["file", "folder"])
def subject(request, tmp_path, monkeypatch):
    ModelClock(monkeypatch)
    monkeypatch.chdir(tmp_path)
    return subject_of(request.param, tmp_path)


def shown(result, width=80, verbose=False):
    console = Console(width=width)
    with console.capture() as capture:
        console.print(show_calibration(result, verbose))
    return capture.get()


def test_the_result_fits_in_15_lines_and_verbose_has_the_rest(subject):
    result = subject.calibrate(threshold=30, output=subject.output.name)
    lines = shown(result).splitlines()
    assert len(lines) <= 15
    labels = [line[:9].strip() for line in lines[lines.index("") + 1 :] if line[0] != " "]
    assert labels == ["Files", "Accuracy", "Latency", "Size", "Holds for", "Next"]
    assert "Left in float" in shown(result, verbose=True)


@pytest.mark.parametrize("report", ["report.md", "report.html"])
def test_the_terminal_and_the_report_give_the_same_figures(subject, tmp_path, report):
    result = subject.calibrate(threshold=30, report=report)
    terminal = shown(result, width=400, verbose=True)
    page = html.unescape((tmp_path / report).read_text(encoding="utf-8")).replace("\\", "")
    for view in terminal, page:
        assert result.summary in view
        assert f"{result.speedup:.2f}×" in view
        counts = re.findall(r"(\d+) held.out", view)
        assert set(counts) == {str(result.samples.holdout)}
    (binding,) = (metric for metric in result.metrics if metric.name == result.metric)
    assert drop_text(binding) in terminal


TWO_HEADS = """g (float[1,64] x) => (float[1,64] exact, float[1,64] rounded) {
    exact = Tanh(x)  h = MatMul(x, w)  r = Relu(h)  rounded = MatMul(r, v) }"""


def test_the_headline_names_the_guard_that_binds_and_its_output(tmp_path):
    model = write(tmp_path, TWO_HEADS, {"w": kernel(64, 64), "v": kernel(64, 64, seed=3)})
    result = calibrated(model, normal(200, 64))
    assert "rounded" in result.summary
    assert "exact" not in result.summary
    assert "by 0.000" not in result.summary
