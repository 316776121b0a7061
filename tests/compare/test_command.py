"""The command: its gate, its views and its refusals."""

import shlex

import numpy as np
import pytest

import narrowgauge
from tests.compare.support import CHAIN, chain, chain_weights, images
from tests.support.command import refusal, run, run_json


@pytest.fixture
def folder(tmp_path):
    chain(tmp_path / "float.onnx")
    chain(tmp_path / "bad.onnx", w3=-chain_weights()["w3"])
    np.savez(tmp_path / "x.npz", x=images(48))
    return tmp_path


def test_a_drop_over_the_threshold_fails_the_gate(folder):
    words = ("compare", "float.onnx", "bad.onnx", "--data", "x.npz", "--threshold", 1)
    found = run_json(*words, "--report", "r.md", status=1, cwd=folder)
    assert (found["verdict"], found["worst_layers"][0]) == ("keep-float", "third")
    assert found["drop_bound"] >= found["drop"] > found["threshold"] == 1
    assert "narrowgauge compare float.onnx bad.onnx --data x.npz" in (folder / "r.md").read_text()


def test_without_a_threshold_it_advises_a_command_that_runs(folder):
    done = run("compare", "float.onnx", "bad.onnx", "--data", "x.npz", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "- third (Conv) adds an error" in done.stdout
    advice = shlex.split(done.stdout.split("Try next:")[1])
    assert advice[:2] == ["narrowgauge", "calibrate"]
    assert run(*advice[1:], "--no-search", cwd=folder).returncode == 0


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"threshold": 20}, "met"),
        ({"threshold": 0.1}, "inconclusive"),
        ({"threshold": 0.1, "strict": True}, "keep-float"),
        ({"metric": "expected-drop:20"}, "met"),
    ],
)
def test_verdicts(folder, options, verdict):
    model = folder / "float.onnx"
    assert narrowgauge.compare(model, model, folder / "x.npz", **options).verdict == verdict


def test_another_model_is_refused(folder):
    chain(folder / "wide.onnx", CHAIN.replace("12, 12]", "16, 16]"))
    words = ("compare", "float.onnx", "wide.onnx", "--data", "x.npz", "--report", "r.html")
    assert "two versions of the same model" in refusal(*words, cwd=folder)
    assert not (folder / "r.html").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "--data"),
        ({"threshold": -1}, "0 or more"),
        ({"strict": True}, "Add --threshold"),
        ({"layer_samples": 0}, "--layer-samples"),
        ({"report": "r.pdf"}, "must end in .html"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(narrowgauge.OptionError, match=message):
        narrowgauge.compare(
            folder / "float.onnx", folder / "bad.onnx", **{"data": images(), **options}
        )
