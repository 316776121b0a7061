"""Modules and checkpoints. PyTorch is too large for the dev extra: see `make test-exports`."""

import functools
import re
import subprocess
import sys

import numpy as np
import pytest

import narrowgauge
from narrowgauge import ModelError, OptionError
from narrowgauge.models import torch_module
from tests.calibrate.support import COUNTED, decibels, normal, outputs
from tests.data.support import save_images
from tests.support import needs

SAMPLES = normal(12, 3, 8, 8)


@pytest.fixture
def torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch = needs.module("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def network(torch):
    nn = torch.nn
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Dropout()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 64))


def calibrated(module, data, **options):
    return narrowgauge.calibrate(module, data, search=False, **COUNTED, **options)


def own_outputs(torch, module, *inputs):
    return module.eval()(*map(torch.tensor, inputs)).detach().numpy()


@pytest.fixture
def older_exporter(monkeypatch):
    """As without onnxscript. It is the quicker one."""
    monkeypatch.setattr(torch_module, "find_spec", lambda name: None)


@pytest.mark.parametrize("kind", ["array", "loader", "generator", "images", "script"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_module_is_calibrated_and_left_as_it_was(torch, network, tmp_path, request, kind):
    if kind == "script":
        network = torch.jit.script(network)
    elif kind != "array":
        request.getfixturevalue("older_exporter")
    pairs = torch.utils.data.TensorDataset(torch.tensor(SAMPLES), torch.arange(12))
    data, options = {
        "array": (SAMPLES.astype(float), {}),
        "script": (torch.tensor(SAMPLES), {}),
        "loader": (torch.utils.data.DataLoader(pairs, batch_size=5), {}),
        "generator": (iter(SAMPLES), {}),
        "images": (
            save_images(tmp_path / "images", *(f"{n}.png" for n in range(12))),
            {"preprocess": "scale=255,mean=0.5,std=0.1", "shape": "1,3,8,8"},
        ),
    }[kind]
    result = calibrated(network, data, **options)
    stem = f"{type(network).__name__}_i8"
    assert (result.model, result.samples.calibration) == (f"{stem}.float.onnx", 12)
    assert all(each.training for each in network.modules())
    expected = own_outputs(torch, network, SAMPLES)
    assert decibels(expected, outputs(result.model, SAMPLES)[0]) > 90
    assert 15 < decibels(expected, outputs(f"{stem}.onnx", SAMPLES)[0]) < 90


def test_inputs_go_by_name(torch):
    class Pair(torch.nn.Linear):
        def forward(self, left, unused=None, right=None):
            return super().forward(left - 2 * right)

    module, data = Pair(64, 64), {"right": normal(12, 64), "left": normal(12, 64, seed=3)}
    calibrated(module, data, output="pair.onnx")
    expected = own_outputs(torch, module, data["left"], 0, data["right"])
    assert decibels(expected, outputs("pair.float.onnx", data)[0]) > 90


def test_the_older_exporter_passes_no_defaults(torch, older_exporter):
    def with_settings(forward):  # as transformers fills in a model's config
        return functools.wraps(forward)(lambda *given, **named: forward(*given, gain=2, **named))

    class Pair(torch.nn.Linear):
        @with_settings
        def forward(self, left, gain=None, right=None):
            return {"sum": super().forward(left - gain * right), "cache": object()}

    module, data = Pair(64, 64), {"right": normal(12, 64), "left": normal(12, 64, seed=3)}
    calibrated(module, data, output="pair.onnx")
    expected = module(torch.tensor(data["left"]), right=torch.tensor(data["right"]))["sum"]
    assert decibels(expected.detach().numpy(), outputs("pair.float.onnx", data)[0]) > 90


def test_batches_that_could_be_samples_are_asked_about(torch, older_exporter):
    module, batches = torch.nn.Linear(64, 64), list(normal(3, 4, 64))
    with pytest.raises(OptionError, match="Give `shape`"):
        calibrated(module, batches)
    assert calibrated(module, batches, shape=(1, 64)).samples.calibration == 12


def test_a_module_that_does_not_export_truly_is_refused(torch, network, tmp_path, older_exporter):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + np.random.default_rng().normal(5)

    with pytest.raises(ModelError, match="other outputs than the module"):
        calibrated(Noisy(), SAMPLES)
    with pytest.raises(ModelError, match=r"cannot export Sequential.*3 channels"):
        calibrated(network, normal(4, 5, 8, 8))
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["weights.pth", "whole.pt", "script.pt", "w.safetensors", "p.pt2"])
def test_the_printed_steps_export_a_checkpoint(torch, network, kind):
    needs.module("onnxscript")
    image = normal(1, 3, 224, 224)
    expected = own_outputs(torch, network, image)
    {
        "weights.pth": lambda: torch.save(network.state_dict(), kind),
        "whole.pt": lambda: torch.save(network, kind),
        "script.pt": lambda: torch.jit.script(network).save(kind),
        "w.safetensors": lambda: needs.module("safetensors.torch").save_model(network, kind),
        "p.pt2": lambda: torch.export.save(
            torch.export.export(network, (torch.tensor(image),)), kind
        ),
    }[kind]()
    with pytest.raises(ModelError, match="is a PyTorch checkpoint") as refusal:
        narrowgauge.inspect(kind)
    exec("\n".join(re.findall("\n  (.*)", str(refusal.value))), {"YourModel": lambda: network})
    assert decibels(expected, outputs(f"{kind.partition('.')[0]}.onnx", image)[0]) > 90


def test_torch_is_not_imported_for_a_file(torch):
    program = "import sys, narrowgauge; narrowgauge.calibrate; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
