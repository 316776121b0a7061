"""A search for a microcontroller keeps within its memory, and is scored on its interpreter."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge.calibration import cache_keys
from narrowgauge.calibration.notes import HELD_BACK, NOT_ON_MICRO
from tests.support.tiny_models import TfliteBuilder
from tests.tflite.cases import weights
from tests.tflite.devices import on_micro

ROWS = 32
SAMPLES = np.random.default_rng(0).uniform(-1, 1, (120, 1, ROWS, 16)).astype(np.float32)


@pytest.fixture
def model(tmp_path):
    """Two layers add offsets that dwarf their signal, and the next ones take them off again.

    The large one's offsets are the greater, so it is the first to want 16 bits.
    """
    b, width, offsets = TfliteBuilder(), 16, 0
    x = tensor = b.tensor("x", (1, ROWS, width))
    layers = [
        ("large", 256, 60),
        ("after", 16, 0),
        ("plain", 16, 0),
        ("small", 16, 30),
        ("y", 8, 0),
    ]
    for seed, (name, outputs, offset) in enumerate(layers):
        matrix = weights(outputs, width, seed=seed) * np.float32(np.sqrt(2 / width))
        bias = -matrix @ np.resize(np.float32(offsets), width)
        bias += (offsets := np.resize(np.float32([offset, -offset]), outputs))
        constants = (b.tensor(f"{name}/{e.ndim}", e.shape, data=e) for e in (matrix, bias))
        operands, tensor, width = [tensor, *constants], b.tensor(name, (1, ROWS, outputs)), outputs
        options = b.schema.FullyConnectedOptionsT(keepNumDims=True)
        b.operator("FULLY_CONNECTED", operands, [tensor], options)
    b.ends([x], [tensor])
    return b.write(tmp_path / "float.tflite")


def searched(model, **options):
    options = {"metric": "relative-error", "threshold": 0.1, "isolate": False} | options
    output = model.with_name("out.tflite")
    return narrowgauge.calibrate(
        model, SAMPLES[:, 0], platform="tflite-micro", output=output, **options
    )


def wide(result):
    return {each.name for each in result.layers if each.precision == "int16-activations"}


@pytest.mark.parametrize(("limit", "size"), [("ram_limit", "arena"), ("flash_limit", "flash")])
def test_the_layers_that_fit_get_16_bits_in_place_of_those_that_do_not(model, limit, size):
    free, narrow = searched(model), searched(model, search=False)
    most, least = (getattr(each.footprint, f"{size}_size") for each in (free, narrow))
    assert {"large", "after"} <= wide(free)
    within = searched(model, **{limit: (most + least) // 2})
    assert getattr(within.footprint, f"{size}_size") <= (most + least) // 2
    assert {"small", "y"} <= wide(within)
    assert within.drop < searched(model, threshold=99).drop
    assert HELD_BACK in within.notes
    on_micro(within, SAMPLES[:1])


def test_the_holdout_is_scored_on_tflite_micro_itself(model, monkeypatch):
    seen = set()

    def noted(found, reference):
        seen.add(found["y"].tobytes())
        return 1.0

    result = searched(model, metric=noted, threshold=99)
    on_its_own = {on_micro(result, [row])[0].tobytes() for row in SAMPLES}
    assert len(seen & on_its_own) >= result.samples.holdout + 24
    assert NOT_ON_MICRO not in result.notes
    monkeypatch.setattr(cache_keys, "find_spec", lambda name: None)
    assert NOT_ON_MICRO in searched(model, metric=noted, threshold=99).notes


def test_scores_from_before_tflite_micro_was_installed_are_not_reused(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cache_keys, "find_spec", lambda name: None)
        searched(model, threshold=99)
    assert not searched(model, threshold=99).reused.scores
    assert searched(model, threshold=99).reused.scores
