"""Every name and type that `inspect` shows can be excluded, whatever a rewrite made of it."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge.calibration.workbench.sources import open_source
from narrowgauge.quantize.exclusions import excluded_layers
from tests.calibrate.support import kernel, write
from tests.support.tiny_models import TfliteBuilder

NET = """net (float[1, 4, 6, 6] x) => (float[1, 4, 8, 8] y) {
    [pad] p = Pad (x, sides)
    [first] a = Conv (p, w)
    [norm] n = BatchNormalization (a, ones, ones, ones, ones)
    [clamp] r = Relu (n)
    [same] i = Identity (r)
    [turn] t = Transpose <perm = [1, 0, 2, 3]> (w)
    [second] y = Conv (i, t)
}"""
WEIGHTS = {
    "w": kernel(4, 4, 1, 1),
    "ones": np.ones(4, np.float32),
    "sides": np.array([0, 0, 1, 1] * 2),
}


def excluder(path, format, rewrites=()):
    network, graph = open_source(path, None, format, rewrites).network, narrowgauge.load(path)
    return lambda names=(), types=(): set(excluded_layers(network, names, types, lambda: graph))


@pytest.fixture(scope="module")
def exclude(tmp_path_factory):
    return excluder(write(tmp_path_factory.mktemp("exclusions"), NET, WEIGHTS), "onnx")


@pytest.mark.parametrize("name", ["pad", "norm", "clamp", "n*"])
def test_a_merged_operator_stands_for_its_layer(exclude, name):
    assert exclude([name]) == {"first"}


@pytest.mark.parametrize(
    "wish", [{"names": ["same"]}, {"names": ["turn"]}, {"types": ["Transpose"]}]
)
def test_a_removed_operator_is_accepted_and_said_to_change_nothing(exclude, caplog, wish):
    assert exclude(**wish) == set()
    assert "changes nothing" in caplog.text


def test_a_merged_type_does_not_take_its_hosts_along(exclude, caplog):
    assert exclude(types=["BatchNormalization"]) == set()
    assert "--exclude 'norm'" in caplog.text


def test_a_type_reaches_what_replaced_it(tmp_path):
    b = TfliteBuilder()
    x, y = b.tensor("x", [1, 4, 4, 8]), b.tensor("y", [1, 1, 1, 8])
    b.operator("AVERAGE_POOL_2D", [x], [y], b.schema.Pool2DOptionsT(1, 4, 4, 4, 4))
    b.ends([x], [y])
    exclude = excluder(b.write(tmp_path / "m.tflite"), "tflite", ["global-pool-as-mean"])
    assert exclude(types=["AVERAGE_POOL_2D"]) == exclude(types=["MEAN"]) == {"y"}
