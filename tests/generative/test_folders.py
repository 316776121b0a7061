"""Folders go in and come out, and Optimum is the judge of what was written."""

import json
import shutil

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax

import narrowgauge
from narrowgauge.calibration.stopwatch import Speed
from narrowgauge.measure.language import plain_words
from narrowgauge.measure.timing import Timings
from narrowgauge.report.calibration import CalibrationResult
from tests.generative.support import SHORT, contents, prose, smallest, write_clips
from tests.support import command

KINDS = ["llama", "gpt2", "t5", "whisper"]
FORMATS = ["onnx", "openvino"]
PROMPTS = [prose(9, seed=1), prose(3, seed=2)]


def first_kl(before, after):
    """At the first token, since two replies may part ways after it."""
    was, now = (log_softmax(np.array(each["logits"])[:, 0], axis=-1) for each in (before, after))
    return float((np.exp(was) * (was - now)).sum(axis=-1).max())


def operators(file):
    def of(graph):
        bodies = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
        return [*graph.node, *(node for body in bodies for node in of(body))]

    return of(onnx.load(file).graph)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_written_folder_generates_in_optimum(
    exported, optimum, text, clips, tmp_path, kind, format
):
    model, is_speech = exported(kind, format), kind == "whisper"
    options = {"metric": "kl", "threshold": 1}
    result = smallest(model, clips if is_speech else text, tmp_path / "out", **options)

    assert result.verdict in ("met", "inconclusive")
    assert not any(each.failure for each in result.attempts)
    assert contents(result.output).keys() == contents(model).keys()
    assert result.size < 0.8 * result.float_size  # much of so small a file is its graph
    inputs = sorted(clips.iterdir())[:1] if is_speech else PROMPTS
    before, after = (optimum("generate", each, inputs) for each in (model, result.output))
    assert 0 < first_kl(before, after) < 0.08
    again = narrowgauge.apply(model, result.plan, tmp_path / "again")
    assert contents(again.output) == contents(result.output)
    assert CalibrationResult.model_validate_json(result.model_dump_json()) == result


@pytest.mark.parametrize("format", FORMATS)
def test_the_verdict_holds_on_other_text_in_optimum(exported, optimum, text, tmp_path, format):
    model = exported("llama", format)
    result = smallest(model, text, tmp_path / "out", threshold=2)
    before, after = (optimum("perplexity", e, prose(seed=5), 32) for e in (model, result.output))
    assert [each.name for each in result.metrics] == ["perplexity", "kl", "token-agreement"]
    assert result.size < 0.6 * result.float_size
    assert 100 * (after / before - 1) < 2


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_perplexity_is_optimums(exported, optimum, text, kind, format):
    model = exported(kind, format)
    (run,) = narrowgauge.evaluate(model, text, max_length=32).runs
    assert run.metrics["perplexity"] == pytest.approx(
        optimum("perplexity", model, prose(), 32), 1e-3
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_the_replies_shown_are_optimums(exported, optimum, tmp_path, kind, format):
    model, asked = exported(kind, format), [prose(6, seed) for seed in range(3)]
    data = [{"prompt": each} for each in asked]
    shown = narrowgauge.compare(model, model, data, samples=True, **SHORT).generation.replies
    if kind == "llama":
        asked = [f"<|turn|>user\n{each}<|endoftext|>\n<|turn|>assistant\n" for each in asked]
    expected = [optimum("generate", model, [each], 24)["texts"][0] for each in asked]
    assert [each.float_text for each in shown] == expected


@pytest.mark.parametrize("format", FORMATS)
def test_word_error_rate_is_that_of_optimums_transcripts(exported, optimum, tmp_path, format):
    model, folder = exported("whisper", format), write_clips(tmp_path, 3)
    files = sorted(folder.iterdir())
    heard = [plain_words(optimum("generate", model, [each], 37)["texts"][0]) for each in files]
    truth = [f"{heard[0]} more", *heard[1:]]
    rows = (f"{file.name}\t{each}\n" for file, each in zip(files, truth, strict=True))
    (folder / "transcripts.tsv").write_text("".join(rows))
    (run,) = narrowgauge.evaluate(model, folder).runs
    assert run.metrics["wer"] == pytest.approx(100 / len(" ".join(truth).split()))


@pytest.mark.parametrize(
    ("kept", "options"),
    [
        (["decoder_model_merged.onnx"], {}),
        (["decoder_model.onnx", "decoder_with_past_model.onnx"], {"use_merged": False}),
        (["decoder_model.onnx"], {"use_merged": False, "use_cache": False}),
    ],
)
def test_each_form_of_a_decoder(exported, optimum, text, tmp_path, kept, options):
    model = shutil.copytree(exported("t5"), tmp_path / "t5")
    for each in model.glob("decoder*"):
        if each.name not in kept:
            each.unlink()
    result = smallest(model, text, tmp_path / "out", metric="kl", threshold=1)
    assert contents(result.output).keys() == contents(model).keys()
    before, after = (optimum("generate", e, PROMPTS, **options) for e in (model, result.output))
    assert 0 < first_kl(before, after) < 0.08


@pytest.mark.parametrize("format", FORMATS)
def test_a_decoder_with_no_cache(exported, optimum, text, tmp_path, format):
    model = exported("gpt2", format, cache=False)
    result = smallest(model, text, tmp_path / "out", metric="kl", threshold=1)
    before, after = (
        optimum("generate", e, PROMPTS, use_cache=False) for e in (model, result.output)
    )
    assert 0 < first_kl(before, after) < 0.08


def test_weights_that_were_beside_the_model_stay_beside_it(exported, optimum, text, tmp_path):
    model = shutil.copytree(exported("gpt2"), tmp_path / "gpt2")
    file = model / "model.onnx"
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="model.onnx_data")
    result = smallest(model, text, tmp_path / "out", metric="kl", threshold=1)
    assert contents(result.output).keys() == contents(model).keys()
    assert 0 < first_kl(*(optimum("generate", e, PROMPTS) for e in (model, result.output))) < 0.08


@pytest.mark.parametrize("kind", KINDS)
def test_all_matrices_change_and_no_port_or_companion(exported, text, clips, tmp_path, kind):
    model, data = exported(kind), clips if kind == "whisper" else text
    written = contents(smallest(model, data, tmp_path / "out", search=False).output)
    for name, content in contents(model).items():
        if name.endswith(".onnx"):
            was, now = (onnx.load_from_string(each).graph for each in (content, written[name]))
            stored = (e for e in now.initializer if e.data_type == e.FLOAT and len(e.dims) == 2)
            assert not [e.name for e in stored if min(e.dims) >= 64 and 1500 not in e.dims]
            assert [*now.input, *now.output] == [*was.input, *was.output]
        else:
            assert written[name] == content


@pytest.mark.parametrize("format", FORMATS)
def test_a_tied_embedding_is_stored_once(exported, optimum, text, tmp_path, format):
    model = exported("llama", format)
    result = smallest(model, text, tmp_path / "out", threshold=100)
    assert {each.precision for each in result.layers} == {"int4-blocks", "int4-tied"}
    assert 0 < first_kl(*(optimum("generate", e, PROMPTS) for e in (model, result.output))) < 0.5
    if format == "onnx":
        file = result.output / "model.onnx"
        tables = [e for e in onnx.load(file).graph.initializer if e.dims[:1] == [400]]
        assert sorted(len(each.raw_data) for each in tables) == [400 * 2 * 4, 400 * 32]
        levels = [a.i for e in operators(file) for a in e.attribute if a.name == "accuracy_level"]
        assert set(levels) == {4}


def test_standard_operators(exported, optimum, text, tmp_path):
    model = exported("llama")
    result = smallest(model, text, tmp_path / "out", standard_operators=True, threshold=5)
    assert {each.domain for each in operators(result.output / "model.onnx")} == {""}
    assert 0 < first_kl(*(optimum("generate", e, PROMPTS) for e in (model, result.output))) < 0.08


def test_excluded_layers_stay_in_float(exported, text, tmp_path):
    options = {"exclude": "*mlp*", "exclude_types": "Gather", "threshold": 100}
    result = smallest(exported("llama"), text, tmp_path / "out", **options)
    floats = {each.name for each in result.layers if each.precision == "float"}
    assert floats == {e.name for e in result.layers if "mlp" in e.name or e.type == "Gather"}
    stored = onnx.load(result.output / "model.onnx").graph.initializer
    assert sum(sorted(e.dims) == [64, 128] and e.data_type == e.FLOAT for e in stored) == 6


def test_a_threshold_that_nothing_meets_writes_nothing(exported, text, tmp_path):
    result = smallest(exported("gpt2"), text, tmp_path / "out", metric="kl", threshold=0)
    assert result.verdict == "keep-float"
    assert list(tmp_path.iterdir()) == []


def test_a_second_run_repeats_nothing(exported, text, tmp_path, monkeypatch):
    monkeypatch.setattr(Timings, "noisy", False)  # a timing in doubt would be taken again
    monkeypatch.setattr(Speed, "is_proof", True)
    first = smallest(exported("gpt2"), text, tmp_path / "first", threshold=2)
    monkeypatch.setattr("narrowgauge.execution.client.Client.together", pytest.fail)
    second = smallest(exported("gpt2"), text, tmp_path / "second", threshold=2)
    assert contents(second.output) == contents(first.output)
    assert second.metrics == first.metrics


def test_the_commands(exported, text, tmp_path):
    """For latency, where a tiny model's verdict may go either way."""
    model, lengths = exported("llama"), ("--prompt-length", 16, "--reply-length", 4)
    data = ("--data", text, "--max-length", 32, *lengths)
    more = ("--report", "r.html", "--json", "-ic", 8)
    done = command.run("calibrate", model, *data, *more, cwd=tmp_path)
    result = json.loads(done.stdout)
    assert done.returncode == (result["verdict"] == "keep-float")
    assert (tmp_path / "llama_i8").is_dir() == (result["verdict"] != "keep-float")
    assert result["generation"]["prompt_length"] == 16
    assert "Tokens a second" in (tmp_path / "r.html").read_text()

    other = smallest(model, text, tmp_path / "other", threshold=100).output
    compared = command.run_json("compare", model, other, *data, "--threshold", 0.01, status=1)
    assert compared["verdict"] == "keep-float"
    timed = command.run("benchmark", model, other, *lengths, "--iterations", 3)
    assert "first token" in timed.stdout.lower()


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(("kind", "format"), [("llama", "openvino"), ("whisper", "onnx")])
def test_a_folder_is_calibrated_and_timed_on_a_device(
    exported, text, clips, tmp_path, kind, format
):
    model, data = exported(kind, format), clips if kind == "whisper" else text
    options = {"metric": "kl", "threshold": 1, "on": "ssh://board"}
    result = smallest(model, data, tmp_path / "out", **options)
    assert result.verdict in ("met", "inconclusive")
    assert (result.on.address, [note for note in result.notes if "there" in note]) == (
        "ssh://board",
        [],
    )
    timed = narrowgauge.benchmark(
        result.output, reply_length=3, benchmark_iterations_count=2, on="ssh://board"
    )
    assert timed.models[0].tokens_per_second > 0
