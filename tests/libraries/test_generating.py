"""Folders of transformers.js and onnxruntime-genai come back so that those libraries load them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import narrowgauge
from tests.conftest import OPTIMUM
from tests.generative.handmade import open_folder
from tests.generative.support import SHORT, prose, smallest
from tests.support import needs
from tests.support.toy_decoder import prose as toy_prose
from tests.support.toy_decoder import write_decoder

NODE_PACKAGES = OPTIMUM.with_name("node-packages")
FIRST_LOGITS = """
import { AutoModelForCausalLM, AutoTokenizer, env } from "@huggingface/transformers";
env.allowRemoteModels = false;
const [folder, prompt] = process.argv.slice(1);
const inputs = (await AutoTokenizer.from_pretrained(folder))(prompt);
const model = await AutoModelForCausalLM.from_pretrained(folder);
await model.generate({ ...inputs, max_new_tokens: 3 });
console.log(JSON.stringify((await model(inputs)).logits.tolist()[0].at(-1)));
"""
PROMPT = prose(9, seed=1)


def in_transformers_js(folder):
    if not (shutil.which("node") and NODE_PACKAGES.is_dir()):
        needs.lacking("transformers.js is not installed; `make test-exports` installs it")
    command = ["node", "--input-type=module", "--eval", FIRST_LOGITS, folder, PROMPT]
    done = subprocess.run(command, cwd=NODE_PACKAGES, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


def add_settings(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers.js_config": settings}))


@pytest.mark.parametrize("search", [False, True])
def test_transformers_js_loads_what_is_written(exported, tmp_path, search):
    model = Path(shutil.copytree(exported("llama"), tmp_path / "model"))
    (model / "onnx").mkdir()
    graph = onnx.load(model / "model.onnx")
    (model / "model.onnx").unlink()
    weights = {"save_as_external_data": True, "location": "model.onnx_data"}
    onnx.save(graph, model / "onnx" / "model.onnx", **weights)
    add_settings(model, {"use_external_data_format": {"model.onnx": 1}, "dtype": "fp32"})

    smallest(model, [prose()], tmp_path / "out", metric="kl", threshold=5, search=search)

    before, after = in_transformers_js(model), in_transformers_js(tmp_path / "out")
    assert 0.9 < np.corrcoef(before, after)[0, 1] < 1


def test_a_checkpoints_settings_for_transformers_js_cost_an_optimum_export_nothing(tmp_path):
    add_settings(
        model := write_decoder(tmp_path / "model"), {"kv_cache_dtype": {"fp16": "float16"}}
    )
    assert not open_folder(model).is_for_transformers_js


def test_transformers_js_loads_a_folder_for_the_web_by_default(exported, web, tmp_path):
    options = {"platform": "web", "metric": "kl", "threshold": 5, "search": False}
    output = smallest(exported("llama"), [prose()], tmp_path / "out", **options).output
    assert not (output / "model.onnx").exists()
    assert len(in_transformers_js(output)) == 400


def in_genai(folder):
    genai = needs.module("onnxruntime_genai")
    model = genai.Model(str(folder))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens([20, 30, 40, 50])
    logits = generator.get_logits().ravel().copy()
    for _ in range(3):
        generator.generate_next_token()
    return logits


def test_onnxruntime_genai_loads_what_is_written(optimum, tmp_path):
    optimum("save_language_model", checkpoint := tmp_path / "checkpoint", prose())
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    places = ["-i", checkpoint, "-o", model := tmp_path / "model", "-c", tmp_path / "cache"]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    subprocess.run([*builder, *places], env=offline, check=True, capture_output=True)

    result = smallest(model, [prose()], tmp_path / "out", metric="kl", threshold=5)

    assert result.verdict in ("met", "inconclusive")
    assert 0.9 < np.corrcoef(in_genai(model), in_genai(result.output))[0, 1] < 1


def test_every_decoder_is_written_and_the_config_names_what_is_there(tmp_path):
    write_decoder(model := tmp_path / "model")
    (model / "onnx").mkdir()
    shutil.copy(model / "model.onnx", model / "onnx" / "decoder_model_merged.onnx")
    add_settings(model, {"use_external_data_format": {"model.onnx": 2}, "dtype": "q4"})
    options = {"search": False, **SHORT}
    (model / "model.onnx").rename(aside := tmp_path / "model.onnx")
    plan_of_one = narrowgauge.calibrate(model, [toy_prose()], output=tmp_path / "a", **options).plan
    aside.rename(model / "onnx" / "model.onnx")

    output = narrowgauge.calibrate(model, [toy_prose()], output=tmp_path / "b", **options).output

    written = {file.name: file.read_bytes() for file in (output / "onnx").iterdir()}
    assert written["model.onnx"] == written["decoder_model_merged.onnx"]
    assert onnx.load(output / "onnx" / "model.onnx").opset_import[0].version <= 21
    settings = json.loads((output / "config.json").read_text())["transformers.js_config"]
    assert settings == {"use_external_data_format": False, "dtype": "fp32"}
    narrowgauge.apply(model, plan_of_one, output=tmp_path / "c")
    (again,) = (tmp_path / "c" / "onnx").iterdir()
    assert again.read_bytes() == written["decoder_model_merged.onnx"]
