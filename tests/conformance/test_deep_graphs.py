"""Four times the layers take four times the work, in every format and command."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge.calibration.workbench.sources import open_source
from narrowgauge.passes.blocks import blocks_of
from narrowgauge.passes.merging import merging_sites
from narrowgauge.quantize.subgraphs import Names
from tests.support import deep_models, needs
from tests.support.counting import lines_run, superlinear_lines
from tests.support.tiny_models import write_ir

RUNTIMES = {".onnx": "onnxruntime", ".tflite": "ai_edge_litert", ".xml": "openvino"}
GROWTH = 4
MAY_GROW = (
    "formats/onnx/wire.py",  # it skips the weights of files above a certain size
    "formats/limits.py",
)


def deep_model(folder, kind, suffix, blocks):
    needs.module(RUNTIMES[suffix])
    path = folder / f"{kind}{blocks}{suffix}"
    if suffix == ".xml":
        return write_ir(path, deep_models.write_deep(path.with_suffix(".onnx"), kind, blocks))
    return deep_models.write_deep(path, kind, blocks)


def assert_linear(small, large, fewest):
    lines = superlinear_lines(small, large, GROWTH, fewest)
    assert {line: lines[line] for line in lines if not line.startswith(MAY_GROW)} == {}


def samples_for(kind, suffix):
    shape = deep_models.sample_shape(kind, suffix)
    return np.random.default_rng(0).standard_normal((2, *shape[1:]), np.float32)


@pytest.mark.parametrize("suffix", RUNTIMES)
@pytest.mark.parametrize("kind", deep_models.NODES_IN_A_BLOCK)
def test_no_line_runs_quadratically_often(tmp_path, kind, suffix):
    def lines_at(blocks):
        model, samples = deep_model(tmp_path, kind, suffix, blocks), samples_for(kind, suffix)

        def every_command():
            output = model.with_stem(f"{model.stem}_out")
            options = {"search": False, "threads": 1, "run_dir": "none", "output": output}
            result = narrowgauge.calibrate(model, samples, **options)
            narrowgauge.apply(model, result.plan, model.with_stem(f"{model.stem}_again"))
            narrowgauge.inspect(model)
            narrowgauge.extract(
                model, ops=f"2-{blocks}", output=model.with_stem(f"{model.stem}_cut")
            )

        return lines_run(every_command)

    blocks = 4 if kind == "transformer" else 10
    nodes = GROWTH * blocks * deep_models.NODES_IN_A_BLOCK[kind]
    assert_linear(lines_at(blocks), lines_at(GROWTH * blocks), fewest=4 * nodes)


@pytest.mark.parametrize("suffix", RUNTIMES)
@pytest.mark.parametrize("kind", ["mlp", "unrolled"])
def test_compare_cuts_out_each_layer_without_going_over_the_model(tmp_path, kind, suffix):
    def lines_at(blocks):
        model, samples = deep_model(tmp_path, kind, suffix, blocks), samples_for(kind, suffix)
        other = narrowgauge.calibrate(
            model, samples, search=False, threads=1, output=model.with_stem(f"{model.stem}_out")
        ).output
        counts = lines_run(lambda: narrowgauge.compare(model, other, samples, threads=1))
        # How often the models are timed depends on the clock, so only reading and cutting count.
        static = ("/formats/", "/graph/", "/comparison/")
        return type(counts)({at: counts[at] for at in counts if any(s in at[0] for s in static)})

    assert_linear(lines_at(8), lines_at(8 * GROWTH), fewest=600)


def test_the_sites_for_merging_tokens_are_found_in_one_walk(tmp_path):
    def lines_at(blocks):
        source = open_source(deep_model(tmp_path, "transformer", ".onnx", blocks), None, "onnx", ())
        view, sites = source.view(), []
        counts = lines_run(
            lambda: sites.extend(merging_sites(view, blocks_of(view, source.network)))
        )
        assert len(sites) == blocks - 1  # after the last attention only one token is computed
        return counts

    assert_linear(lines_at(6), lines_at(6 * GROWTH), fewest=500)


def test_a_repeated_name_gets_the_lowest_free_number():
    names = Names(["w", "w#3"])
    assert [names.claim("w") for _ in range(3)] == ["w#2", "w#4", "w#5"]
    assert names.claim_alongside(["w", "v"], ["w", "w"]) == [["w#6", "v"], ["w#6", "w#7"]]
    assert [names.claim(name) for name in ("w", "v")] == ["w#8", "v#2"]
