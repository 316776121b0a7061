"""A provider that is listed but does not start. scripts/check_install has the real CUDA build."""

from functools import cache

import onnxruntime as ort
import pytest

from narrowgauge import ModelError, runtimes
from narrowgauge.runtimes.contract import LoadOptions
from narrowgauge.runtimes.onnxruntime import providers
from tests.runtimes.models import onnx_network, write_samples


@pytest.fixture
def preloads(monkeypatch):
    """The CPU build claims CUDA. Like the GPU build without its libraries, it takes the CPU."""
    calls = []
    listed = ["CUDAExecutionProvider", *ort.get_available_providers()]
    monkeypatch.setattr(ort, "get_available_providers", lambda: listed)
    monkeypatch.setattr(ort, "preload_dlls", lambda: calls.append(print("Failed to load")))
    for function in (providers._failure, providers._preload_cuda):
        monkeypatch.setattr(providers, function.__name__, cache(function.__wrapped__))
    return calls


@pytest.mark.filterwarnings("ignore:Specified provider")
class TestCudaThatDoesNotStart:
    def test_doctor_gives_the_reason_in_place_of_the_device(self, cli, preloads):
        report = cli.json("doctor")["runtimes"][0]
        assert "cuda" not in [each["name"] for each in report["devices"]]
        assert "CUDAExecutionProvider" in report["unavailable_devices"][0]["reason"]
        assert len(preloads) == 1

    @pytest.mark.parametrize("flag", ["--device", "--target"])
    def test_it_is_refused(self, cli, preloads, tmp_path, flag):
        model = onnx_network(tmp_path)
        said = cli.refusal(
            "run", model, "--data", write_samples(model), "-o", "y.npz", flag, "cuda"
        )
        assert "cannot start the device 'cuda'" in said

    def test_a_worker_does_not_take_the_cpu_in_its_place(self, preloads, tmp_path):
        with pytest.raises(ModelError, match="CUDAExecutionProvider"):
            runtimes.get("onnxruntime").load(onnx_network(tmp_path), LoadOptions(device="cuda"))
