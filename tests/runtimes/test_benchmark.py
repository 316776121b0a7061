import csv
import dataclasses
import sys
from pathlib import Path

import numpy as np
import pytest

import narrowgauge
from narrowgauge import BenchmarkConfiguration, OptionError
from narrowgauge.data.generated import generate_inputs
from narrowgauge.device.cold_start import ColdStart
from narrowgauge.execution.machine import HERE
from tests.runtimes.models import ir_network, onnx_network, tflite_network, write_samples
from tests.support import needs
from tests.support.tiny_models import write_onnx

CONFIG = """models:
  - name: net
    launchers: [{framework: dlsdk, device: CPU, model: net.xml, adapter: classification}]
    datasets:
      - name: absent
        data_source: absent
        annotation_conversion: {converter: imagenet, annotation_file: absent.txt}
        metrics: [{type: accuracy, top_k: 1}]
"""


@pytest.fixture
def no_cold_start(monkeypatch):
    """It takes a process for each case, and one test covers it."""
    monkeypatch.setattr(type(HERE), "cold_start", lambda *_: ColdStart(1.0, 1.0, 1.0))


def test_load_time_first_inference_and_the_memory_of_the_weights(tmp_path):
    text = "g (float[1, 2048] x) => (float[1, 2048] y) { y = MatMul (x, w) }"
    model = write_onnx(tmp_path / "m.onnx", text, {"w": (2048, 2048)})
    (timed,) = narrowgauge.benchmark(model, benchmark_iterations_count=8).models
    assert min(timed.load_ms, timed.first_inference_ms) > 0
    assert 16 <= timed.peak_memory_mb < 100


@pytest.mark.usefixtures("no_cold_start")
class TestBenchmark:
    def test_several_models_on_several_runtimes(self, cli, tmp_path):
        models = (onnx_network(tmp_path), tflite_network(tmp_path))
        needs.module("openvino")
        rows = cli.json("benchmark", *models, "--runtime", "all", "-ic", 16, "--csv", "t.csv")[
            "models"
        ]
        assert [each["runtime"] for each in rows] == [
            "onnxruntime",
            "openvino",
            "litert",
            "openvino",
        ]
        for row, line in zip(
            rows, csv.DictReader(Path("t.csv").read_text().splitlines()), strict=True
        ):
            times = row["latency_ms"]
            assert 0 < times["min"] <= times["median"] <= times["p90"] <= times["p99"]
            assert (row["iterations"], row["precision"], row["device"]) == (16, "float32", "cpu")
            assert (line["name"], float(line["median_ms"])) == (row["name"], times["median"])
        assert rows[0]["speedup"] is None
        assert all(
            r["speedup"]["low"] < r["speedup"]["value"] < r["speedup"]["high"] for r in rows[1:]
        )

    def test_sweeps_compare_within_a_batch_size(self, tmp_path):
        rows = narrowgauge.benchmark(
            onnx_network(tmp_path), batch=[1, 3], threads="1,2", seconds=0.01
        ).models
        assert [(each.shapes["x"][0], each.threads) for each in rows] == [
            (1, 1),
            (1, 2),
            (3, 1),
            (3, 2),
        ]
        assert [each.baseline for each in rows] == [None, rows[0].name, None, rows[2].name]

    def test_the_seven_fields(self, tmp_path):
        assert [each.name for each in dataclasses.fields(BenchmarkConfiguration)] == [
            *("config", "model", "weights", "device", "cpu_extension", "gpu_extension"),
            "benchmark_iterations_count",
        ]
        model = ir_network(tmp_path)
        weights = model.with_suffix(".bin").rename(tmp_path / "elsewhere.bin")
        configuration = BenchmarkConfiguration(model=model, weights=weights, device="CPU")
        (timed,) = narrowgauge.benchmark(configuration).models
        assert (timed.runtime, timed.iterations) == ("openvino", 1000)
        with pytest.raises(OptionError, match=r"absent\.so does not exist"):
            narrowgauge.benchmark(dataclasses.replace(configuration, cpu_extension="absent.so"))

    def test_a_config_is_timed_without_its_dataset(self, cli, tmp_path):
        ir_network(tmp_path)
        Path("c.yml").write_text(CONFIG)
        arguments = ("-c", "c.yml", "--models", tmp_path, "--benchmark_iterations_count", 9)
        (timed,) = cli.json("benchmark", *arguments)["models"]
        assert (timed["runtime"], timed["iterations"], timed["inputs"]) == (
            "openvino",
            9,
            "generated",
        )

    def test_benchmark_apps_flags(self, cli, tmp_path):
        model = ir_network(tmp_path)
        flags = "-d CPU -hint none -api async -niter 10 -b 2 -nireq 3 -nstreams 1 -nthreads 1 -pc"
        arguments = ("-m", model, "-i", write_samples(model), "-latency_percentile", 75)
        (timed,) = cli.json("benchmark", *arguments, *flags.split())["models"]
        wanted = {"iterations": 10, "batch": 2, "requests": 3, "streams": 1, "threads": 1}
        assert {key: timed[key] for key in wanted} == wanted
        assert (timed["inputs"], list(timed["latency_ms"]["percentiles"])) == ("real", ["75"])
        assert sum(each["type"] == "Convolution" for each in timed["profile"]) == 3
        shown = cli(
            "benchmark", "-m", model, "-shape", "x[4,16,12,12]", "-t", 0.02, "-hint", "tput"
        )
        assert "generated inputs: x[4,16,12,12]" in shown.out

    def test_the_precision_is_that_of_the_kernels(self):
        model = needs.shared("models/mlperf-tiny/kws_ref_model.tflite")
        assert narrowgauge.benchmark(model, seconds=0.01).models[0].precision == "int8"

    def test_hints_are_reported(self, cli, tmp_path):
        arguments = ("--convolution-method", "gemm", "-ic", 2)
        (timed,) = cli.json("benchmark", onnx_network(tmp_path), *arguments)["models"]
        outcomes = [(each["layer"], each["requested"], each["status"]) for each in timed["hints"]]
        assert outcomes == [(layer, "gemm", "applied") for layer in "abc"]

    def test_a_noisy_machine_is_warned_of(self, cli, tmp_path, monkeypatch):
        monkeypatch.setattr("narrowgauge.measure.timing.NOISY_SPREAD", -1)
        assert "noisy" in cli("benchmark", onnx_network(tmp_path), "-ic", 2).err


def test_generated_tokens_and_masks_are_valid(tmp_path):
    ports = "int64[N, L] input_ids, int64[N, L] attention_mask, int64[N, L] token_type_ids"
    text = f"g ({ports}) => (int64[N, L] y) {{ y = Mul (input_ids, attention_mask) }}"
    graph = narrowgauge.load(write_onnx(tmp_path / "m.onnx", text, {}))
    ids, mask, types = generate_inputs(graph.inputs, {"input_ids": (2, 9)}).values()
    assert 0 <= ids.min() < ids.max() < 100
    np.testing.assert_array_equal([mask, types], [np.ones((2, 9)), np.zeros((2, 9))])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--runtime tvm", "onnxruntime, litert, openvino"),
        ("--runtime onnxruntime,litert", "litert cannot run net.onnx"),
        ("-niter 0", "at least 1"),
        ("-t 0", "more than 0"),
        ("-b two", "whole numbers"),
        ("-shape 1,3,5,5", "fits no input"),
        ("-hint fastest", "latency or throughput"),
        ("--csv net.onnx", "also an input"),
    ],
)
def test_bad_flags(cli, tmp_path, flags, message):
    assert message in cli.refusal("benchmark", onnx_network(tmp_path), *flags.split())


def test_doctor_says_what_to_install(cli, monkeypatch):
    def get(name, real=narrowgauge.runtimes.get):
        return real.__wrapped__(name) if name == "litert" else real(name)

    monkeypatch.setitem(sys.modules, "narrowgauge.runtimes.litert", None)
    monkeypatch.setattr(narrowgauge.runtimes, "get", get)
    found = cli.json("doctor")
    assert [each["installed"] for each in found["runtimes"]][:2] == [True, False]
    assert found["runtimes"][0]["devices"][0]["name"] == "cpu"
    assert any("[litert]" in each for each in found["advice"])
    assert "not installed" in cli("doctor").out
