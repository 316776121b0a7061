from contextlib import contextmanager

import numpy as np
import pytest

from narrowgauge import GraphContext, ModelError
from narrowgauge.benchmarking.tuner import Loaded, Tuner
from narrowgauge.tuning.resolution import rules_of
from tests.runtimes.models import (
    assert_as_on_the_bare_cpu,
    onnx_network,
    tflite_network,
    write_samples,
)
from tests.runtimes.test_timing import Machine


class Deployer:
    """A model whose time and output under each context the test decides."""

    layers = ("a", "b", "c", "d")

    def __init__(self, machine, time, output=lambda context: 1.0, gpu=False):
        self._machine, self._time, self._output, self._gpu = machine, time, output, gpu

    @contextmanager
    def load(self, context):
        yield Loaded(
            self._machine.job(self._time(context)), [{"y": np.array(self._output(context))}]
        )

    def settings(self, context):
        return [[{"threads": 2}, {"threads": 4}], [{"runtime": "other"}]]

    def devices(self, context):
        return ["gpu"] * self._gpu

    def convolution_times(self, context):
        return {"default": {"a": 4, "b": 4}, "gemm": {"a": 2, "b": 9}, "direct": {"a": 4, "b": 4}}


@pytest.fixture
def search(monkeypatch):
    def run(*arguments, **keywords):
        deployer = Deployer(Machine(monkeypatch, noise=0.02), *arguments, **keywords)
        return Tuner(deployer, 1.0, lambda note: None).run(GraphContext())

    return run


def test_gains_of_each_kind_add_up(search):
    def time(context):
        rules = {(each.layer, each.target or each.convolution_method) for each in rules_of(context)}
        saved = 2 * (context.threads == 2) + 2 * len(rules & {("a", "gemm"), ("c", "gpu")})
        return 10 - saved

    found = search(time, gpu=True)
    expected = GraphContext(threads=2).override("a", convolution_method="gemm")
    assert found.context == expected.hint_from("c", target="gpu")
    assert found.speedup.value == pytest.approx(10 / 4, rel=0.03)


def test_a_faster_choice_that_changes_the_outputs_or_fails_is_left(search):
    def output(context):
        if context.threads == 4:
            raise ModelError("no room")
        return 1.1 if context.runtime else 1.0

    found = search(lambda context: 5 if context.runtime else 10, output)
    assert (found.context, found.speedup) == (GraphContext(), None)
    assert [each.outcome for each in found.trials][1:3] == ["cannot run", "outputs differ"]


def test_a_gain_that_the_last_timing_does_not_confirm_is_dropped(search):
    lucky_once = iter([5])
    found = search(lambda context: next(lucky_once, 12) if context.threads else 10)
    assert found.trials[0].outcome == "kept"
    assert (found.context, found.speedup) == (GraphContext(), None)


@pytest.mark.parametrize(
    ("make", "objective"), [(onnx_network, "latency"), (tflite_network, "throughput")]
)
def test_the_written_file_runs_and_keeps_the_outputs(cli, tmp_path, make, objective):
    model = make(tmp_path)
    samples = write_samples(model)
    arguments = ("--data", samples, "--seconds", 0.02, "--objective", objective)
    tuned = cli.json("tune", model, "--output", "h.yaml", *arguments)
    assert "runtime openvino" in [each["choice"] for each in tuned["trials"]]
    assert tuned["improved"] is (tuned["speedup"] is not None)
    ran = cli.json("run", model, "--data", samples, "-o", "y.npz", "--hints", "h.yaml", "--strict")
    assert ran["runtime"] == tuned["runtime"]
    assert_as_on_the_bare_cpu(model, samples, "y.npz")
