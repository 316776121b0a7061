"""What a saved tokenizer or config states is followed as transformers follows it."""

import json

import numpy as np
import pytest

import narrowgauge
from narrowgauge import ModelError, OptionError
from narrowgauge.data.generation_config import read_decoding
from tests.data.support import read_all, word_model
from tests.data.test_texts import IDS
from tests.measure.helpers import identity_model
from tests.support.tiny_models import write_onnx
from tests.support.toy_decoder import write_decoder


def test_padding_goes_on_the_side_that_the_config_names(tmp_path):
    model = word_model(tmp_path)
    config = {"padding_side": "left", "pad_token": "[PAD]"}
    model.with_name("tokenizer_config.json").write_text("\ufeff" + json.dumps(config), "utf-8")
    (sample,) = read_all(["very good"], IDS, model, max_length=4)
    assert [values.tolist() for values in sample.inputs.values()] == [
        [[1, 1, 4, 2]],
        [[0, 0, 1, 1]],
    ]


@pytest.mark.parametrize("language", ["fr", "french", "French", "<|fr|>"])
def test_whispers_language_may_be_a_word(tmp_path, language):
    config = {"decoder_start_token_id": 1, "lang_to_id": {"<|en|>": 2, "<|fr|>": 3}}
    config |= {"task_to_id": {"transcribe": 4}, "language": language}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    assert read_decoding(tmp_path, has_encoder=True).start == (1, 3, 4)


def test_a_chats_tools_reach_its_template(tmp_path):
    model = write_decoder(tmp_path / "model")
    template = (
        "{% for m in messages %}{{ m.content }} "
        "{% if loop.first and tools is not none %}{{ tools[0].name }} {% endif %}{% endfor %}"
    )
    (model / "chat_template.jinja").write_text(template)

    def perplexity(question, **more):
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "w5"}]
        return narrowgauge.evaluate(model, [{"messages": turns, **more}]).metrics["perplexity"]

    assert perplexity("w1", tools=[{"name": "w9"}]) == perplexity("w1 w9") != perplexity("w1")


def test_a_role_can_be_stated(tmp_path):
    model = identity_model(tmp_path / "model.onnx", [1, 34], "y")
    data = np.random.default_rng(0).normal(size=(20, 34)).astype("f")
    compared = narrowgauge.compare(model, model, data, role="y=keypoints")
    assert [metric.name for metric in compared.metrics] == ["keypoint-error"]
    with pytest.raises(OptionError, match="keypoints"):
        narrowgauge.compare(model, model, data, role="y=points of view")


@pytest.mark.parametrize(
    ("architecture", "modules", "advice"),
    [
        ("T5ForConditionalGeneration", False, "--task text2text-generation-with-past"),
        ("BertModel", True, r'SentenceTransformer\(.*backend="onnx"\)\.save_pretrained'),
    ],
)
def test_without_an_exporter_the_advice_loses_nothing(tmp_path, architecture, modules, advice):
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    config = {"model_type": "any", "architectures": [architecture]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    if modules:
        (tmp_path / "modules.json").write_text("[]")
    with pytest.raises(ModelError, match=advice):
        narrowgauge.inspect(tmp_path)


@pytest.mark.parametrize("options", [{}, {"role": "tokens=embedding"}, {"scored_output": "tokens"}])
def test_naming_the_token_vectors_keeps_the_folders_pooling(tmp_path, options):
    table = np.random.default_rng(0).normal(size=(5, 64)).astype("f")
    text = """g (int64[b, t] input_ids) => (float[b, t, 64] tokens) {
        tokens = Gather(table, input_ids) }"""
    model = write_onnx(word_model(tmp_path), text, {"table": table})
    table[4] *= -1  # the first token of each text
    damaged = write_onnx(tmp_path / "damaged.onnx", text, {"table": table})
    (tmp_path / "modules.json").write_text('[{"type": "Pooling", "path": "1_Pooling"}]')
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    texts = ["very" + " good" * count for count in range(20, 40)]
    compared = narrowgauge.compare(model, damaged, texts, metric="cosine", **options)
    assert compared.metrics[0].drop == pytest.approx(200, abs=0.1)
