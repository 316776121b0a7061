"""What a folder's verdict rests on, and what is refused."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import narrowgauge
from narrowgauge import DataError, ModelError, OptionError
from narrowgauge.models.generative.finding import find_folder
from narrowgauge.quantize.folder_plan import FUSE_ATTENTION, FUSE_NORMS, FolderPlan
from tests.generative.support import SHORT, contents, prose, smallest
from tests.support.opening import checkpoint_of

CHAT = [{"role": "user", "content": prose(5)}, {"role": "assistant", "content": prose(6, seed=1)}]


def passages(folder, data, **options):
    return checkpoint_of(folder, **options).read(data).passages


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "whisper"])
def test_fusing_changes_nothing_in_a_padded_batch(exported, optimum, clips, tmp_path, kind):
    source = find_folder(exported(kind), None)
    rewrites = FUSE_NORMS, FUSE_ATTENTION
    source.write(FolderPlan(folder_sha256="", rewrites=rewrites, layers={}), tmp_path)
    for name, file in source.companions().items():
        shutil.copyfile(file, tmp_path / name)
    for file in tmp_path.glob("*.onnx"):
        assert b"Attention" in file.read_bytes()
    inputs = sorted(clips.iterdir())[:2] if kind == "whisper" else [prose(9), prose(2, seed=3)]
    before, after = (optimum("generate", each, inputs) for each in (source.root, tmp_path))
    np.testing.assert_allclose(after["logits"], before["logits"], atol=2e-3)


def _with_logits_shaken(model, folder, when):
    """`when` is a comparison of the new tokens' count, or the whole length, with a number."""
    shutil.copytree(model, folder)
    proto, (port, comparison, number) = onnx.load(folder / "model.onnx"), when
    for node in proto.graph.node:
        node.output[:] = ["exact" if each == "logits" else each for each in node.output]
    noise = np.random.default_rng(0).normal(size=400).astype(np.float32)
    constants = {"number": np.array([number]), "noise": noise}
    proto.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    proto.graph.node.extend(
        [
            helper.make_node("Shape", [port], ["length"], start=1),
            helper.make_node(comparison, ["length", "number"], ["is_shaken"]),
            helper.make_node("Add", ["exact", "noise"], ["shaken"]),
            helper.make_node("Where", ["is_shaken", "shaken", "exact"], ["logits"]),
        ]
    )
    onnx.save(proto, folder / "model.onnx")
    return folder


@pytest.mark.parametrize(
    ("when", "said"),
    [
        (("input_ids", "Equal", 1), "through its cache"),
        (("attention_mask", "Greater", 36), "On texts of 64 tokens"),
    ],
)
def test_a_fault_that_only_generation_shows_is_no_pass(exported, text, tmp_path, when, said):
    model = exported("gpt2")
    other = _with_logits_shaken(model, tmp_path / "other", when)
    result = narrowgauge.compare(model, other, text, threshold=3, **SHORT)
    assert result.drop == 0
    assert result.verdict == "keep-float"
    assert said in result.summary


def test_each_form_of_a_decoder_is_checked_from_its_first_step(exported, text, tmp_path):
    other = shutil.copytree(exported("t5"), tmp_path / "other")
    proto = onnx.load(other / "decoder_model.onnx")
    for node in proto.graph.node:
        node.output[:] = ["exact" if each == "logits" else each for each in node.output]
    proto.graph.node.append(helper.make_node("Neg", ["exact"], ["logits"]))
    onnx.save(proto, other / "decoder_model.onnx")
    data = [{"prompt": prose(6, seed)} for seed in range(12)]
    result = narrowgauge.compare(exported("t5"), other, data, threshold=1, **SHORT)
    assert (result.drop, result.verdict) == (0, "keep-float")


def test_copies_are_no_evidence_for_compare(exported, text, tmp_path):
    model, record = exported("gpt2"), {"prompt": prose(6), "completion": prose(9, seed=1)}
    other = smallest(model, text, tmp_path / "out", search=False).output
    result = narrowgauge.compare(model, other, [record] * 200, threshold=5, **SHORT)
    assert result.verdict == "inconclusive"


def test_text_that_was_calibrated_on_is_not_held_out_however_it_is_cut(exported, text, tmp_path):
    with pytest.raises(DataError, match="not also calibration samples"):
        smallest(exported("gpt2"), text, tmp_path / "out", validation=[f"ba ki lu {prose()}"])


def test_compare_refuses_a_folder_that_reads_text_in_another_way(exported, text, tmp_path):
    other = shutil.copytree(exported("llama"), tmp_path / "other")
    (other / "chat_template.jinja").unlink()
    with pytest.raises(OptionError, match="other configs or tokenizers"):
        narrowgauge.compare(exported("llama"), other, text, threshold=1)


def test_the_bound_resamples_windows(exported, text, tmp_path):
    result = smallest(exported("gpt2"), text, tmp_path / "out", threshold=5, samples=True)
    assert result.samples.holdout == result.samples.holdout_groups
    assert result.samples.holdout < len(passages(exported("gpt2"), text, max_length=32))
    assert result.generation.long_length == 64
    assert len(result.generation.replies) == 3


def test_a_text_that_repeats_itself_proves_nothing(exported, tmp_path):
    with pytest.raises(DataError, match=r"repeat|distinct|different"):
        smallest(exported("gpt2"), [prose(12)] * 200, tmp_path / "out", threshold=5)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        CHAT,
        {"prompt": CHAT[0]["content"], "completion": CHAT[1]["content"]},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT],
        {"instruction": CHAT[0]["content"], "input": "", "output": CHAT[1]["content"]},
        {
            "conversations": [
                {"from": who, "value": each["content"]}
                for who, each in zip(("human", "gpt"), CHAT, strict=True)
            ]
        },
    ],
)
def test_a_chat_goes_through_the_template_as_in_transformers(exported, optimum, tmp_path, record):
    model, file = exported("llama"), tmp_path / "chats.jsonl"
    file.write_text(json.dumps(record) + "\n")
    (passage,) = passages(model, file)
    assert [*passage.prompt, *passage.reply] == optimum("chat_tokens", model, CHAT, False)
    assert list(passage.prompt) == optimum("chat_tokens", model, CHAT[:1], True)


def test_a_records_system_prompt_and_context_are_part_of_its_prompt(exported, optimum):
    record = {"system": "ba", "instruction": "ki", "context": "lu"}
    turns = [{"role": "system", "content": "ba"}, {"role": "user", "content": "ki\n\nlu"}]
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}]
    (passage,) = passages(exported("llama"), [record, image])
    assert list(passage.prompt) == optimum("chat_tokens", exported("llama"), turns, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["text.txt", "prompts.jsonl"])
def test_a_file_saved_on_windows_reads_the_same(exported, tmp_path, name, encoding):
    lines = [prose(30, seed) for seed in range(5)]
    lines = lines if name == "text.txt" else [json.dumps({"prompt": each}) for each in lines]
    found = []
    for how in ({}, {"encoding": encoding, "newline": "\r\n"}):
        (tmp_path / name).write_text("\n".join(lines) + "\n", **how)
        found.append(passages(exported("llama"), tmp_path / name, max_length=32))
    assert found[0] == found[1] != []


def test_prompts_with_no_replies_are_scored_on_the_float_models(exported, tmp_path):
    data = [{"prompt": prose(6, seed)} for seed in range(40)]
    result = smallest(exported("llama"), data, tmp_path / "out", metric="kl", threshold=5)
    assert result.output
    assert 0 < result.metrics[0].drop < 5


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"platform": "arm64"}, "--platform arm64 does not apply"),
        ({"allow": "prune"}, "takes only trim-audio"),
        ({"max_length": 500}, "160 positions"),
        ({"metric": "top1"}, "no metric 'top1'"),
        ({"exclude": "nothing"}, "No layer matches"),
        ({"labels": "labels.txt"}, "this model reads text"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(exported, text, tmp_path, options, said):
    with pytest.raises(OptionError, match=said):
        smallest(exported("gpt2"), text, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_the_wrong_kind_of_data_is_named(exported, text, clips, tmp_path):
    with pytest.raises(DataError, match="takes WAV or FLAC"):
        smallest(exported("whisper"), text, tmp_path / "out")
    with pytest.raises(DataError, match="takes running text"):
        smallest(exported("gpt2"), clips, tmp_path / "out")


def test_no_folder_with_other_files_is_replaced(exported, text, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(OptionError, match=r"notes\.txt would be lost"):
        smallest(exported("gpt2"), text, tmp_path)
    with pytest.raises(OptionError, match="holds the input"):
        smallest(exported("gpt2"), text, exported("gpt2"))
    with pytest.raises(OptionError, match="did not write it"):
        smallest(exported("llama"), text, shutil.copytree(exported("gpt2"), tmp_path / "other"))


def test_samples_in_the_folder_are_not_copied(exported, text, tmp_path, monkeypatch):
    model = shutil.copytree(exported("gpt2"), tmp_path / "gpt2")
    (model / "data").mkdir()
    for name in ("mine.txt", "data/more.txt", "chats.jsonl"):
        shutil.copyfile(text, model / name)
    monkeypatch.chdir(model)
    narrowgauge.calibrate(".", "mine.txt", search=False, max_length=32)
    assert contents(tmp_path / "gpt2_i8").keys() == contents(exported("gpt2")).keys()


def test_a_missing_file_is_named(exported, text, tmp_path):
    model = shutil.copytree(exported("t5"), tmp_path / "t5")
    for name in ("tokenizer.json", "decoder_model.onnx", "config.json"):
        (model / name).unlink()
        with pytest.raises(narrowgauge.NarrowgaugeError, match=name):
            narrowgauge.evaluate(model, text)
        (model / "decoder_model_merged.onnx").unlink(missing_ok=True)


def test_a_failed_write_leaves_the_earlier_folder_whole(exported, text, tmp_path, monkeypatch):
    model = exported("t5")
    result = smallest(model, text, tmp_path / "out", search=False)
    before = contents(tmp_path)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("shutil.copyfile", full_disk)
    with pytest.raises(OptionError, match="No space left"):
        narrowgauge.apply(model, result.plan, result.output)
    assert contents(tmp_path) == before
    with pytest.raises(OptionError, match="made for another model"):
        narrowgauge.apply(exported("gpt2"), result.plan, tmp_path / "other")


def test_a_folder_that_is_already_quantized(exported, text, tmp_path):
    first = smallest(exported("gpt2"), text, tmp_path / "first", search=False)
    with pytest.raises(ModelError, match="no float32 matrix"):
        smallest(first.output, text, tmp_path / "second")


def test_a_report_can_leave_out_the_samples(exported, text, tmp_path):
    for shown in (True, False):
        page, options = tmp_path / "report.html", {"report_samples": shown, "threshold": 5}
        result = smallest(exported("gpt2"), text, tmp_path / "out", report=page, **options)
        assert bool(result.generation.replies) == ("Replies" in page.read_text()) == shown
