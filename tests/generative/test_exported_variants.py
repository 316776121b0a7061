"""Optimum's float16 exports and mixtures of experts are quantized, and load in Optimum again."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import narrowgauge
from narrowgauge.formats.folder_source import count_stored_weights
from tests.conftest import OPTIMUM
from tests.generative.handmade import open_folder
from tests.generative.support import contents, smallest
from tests.generative.test_folders import FORMATS, PROMPTS, first_kl
from tests.support import needs


@pytest.fixture(scope="module")
def variants(optimum, text, tmp_path_factory):
    needs.module("openvino")
    root = tmp_path_factory.mktemp("variants")
    command = [sys.executable, Path(__file__).with_name("export_variants.py"), root, text]
    environment = {**os.environ, "PYTHONPATH": str(OPTIMUM), "HF_HUB_OFFLINE": "1"}
    export = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert export.returncode == 0, export.stderr
    return root


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("variant", ["float16", "experts"])
def test_the_written_folder_is_quantized_and_generates_in_optimum(
    variants, optimum, text, tmp_path, variant, format
):
    model = variants / f"{variant}-{format}"
    result = smallest(model, text, tmp_path / "out", metric="kl", threshold=1)

    assert result.verdict in ("met", "inconclusive")
    assert not any(attempt.failure for attempt in result.attempts)
    counts = count_stored_weights(result.output, open_folder(model).layout)
    in_float = {name: count for name, count in counts.matmuls.items() if "float" in name}
    assert in_float == ({"float32": 64 * 8} if variant == "experts" else {})  # the router
    assert not [name for name in counts.embeddings if "float" in name]
    before, after = (optimum("generate", folder, PROMPTS) for folder in (model, result.output))
    assert 0 < first_kl(before, after) < 0.08
    again = narrowgauge.apply(model, result.plan, tmp_path / "again")
    assert contents(again.output) == contents(result.output)
    if format == "onnx":
        was, now = (onnx.load(folder / "model.onnx").graph for folder in (model, result.output))
        assert [*now.input, *now.output] == [*was.input, *was.output]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_only_cross_attentions_keys_and_values_read_the_encoders_states(exported, kind, format):
    sites = open_folder(exported(kind, format)).sites
    names = [matrix.name for site in sites if site.reads_encoder_states for matrix in site.matrices]
    assert len(names) == {"t5": 4, "whisper": 2}[kind]
    assert all("EncDecAttention" in name or "encoder_attn" in name for name in names)


@pytest.mark.parametrize("format", FORMATS)
def test_weights_that_several_files_hold_count_once(exported, text, tmp_path, format):
    model = exported("t5", format)
    source = open_folder(model)
    written = smallest(model, text, tmp_path / "out", search=False).output
    before, after = (count_stored_weights(folder, source.layout) for folder in (model, written))

    weights = sum(site.size for site in source.sites if not site.is_embedding)
    assert before.matmuls == {"float32": weights}
    assert after.matmuls == {
        {"onnx": "int8-per-token", "openvino": "int8-channels"}[format]: weights
    }
    assert after.embeddings == {"int8-blocks": 400 * 64, "float32": 2 * 32 * 4}  # position biases
