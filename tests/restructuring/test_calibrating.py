"""`calibrate --allow`, from the flag to the file and back through its Plan."""

import json
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import narrowgauge
from narrowgauge.calibration.holdout import Holdout
from narrowgauge.calibration.moves.restructurer import Restructurer
from narrowgauge.calibration.stopwatch import Speed
from narrowgauge.data.spool import NoRoomError
from narrowgauge.errors import OptionError
from narrowgauge.measure.timing import Timing, Timings, WarmUp
from narrowgauge.search.search import Search
from narrowgauge.search.trials import OutOfTimeError
from tests.calibrate.support import COUNTED
from tests.restructuring.support import run, transformer_for
from tests.support import command, transformer

X, UNSEEN = transformer.samples(400), transformer.samples(100, seed=7)
BY_ERROR = {"metric": "relative-error", "threshold": 10}


def calibrated(model, suffix, **options):
    output = model.with_name(f"out{suffix}")
    return narrowgauge.calibrate(model, X, output=output, **(COUNTED | BY_ERROR | options))


def percent_off(path):
    expected = np.array([transformer.reference(each, transformer.weights()) for each in UNSEEN])
    return 100 * np.linalg.norm(run(path, UNSEEN) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("suffix", [".onnx", ".xml", ".tflite"])
def test_what_repeats_is_pruned_and_the_plan_replays_it(tmp_path, suffix):
    model = transformer_for(tmp_path, suffix)
    whole = calibrated(model, suffix, threshold=15)
    assert "prune" not in whole.moves
    assert json.loads(whole.plan.read_text())["format_version"] == 1
    assert "--allow prune,merge-tokens" in whole.next_step
    result = calibrated(model, suffix, allow="prune", threshold=15)
    assert result.verdict in ("met", "inconclusive")
    assert result.moves["prune"].startswith("pruned to 3, 3, ")
    assert any("fitted to data like the samples" in each for each in result.notes)
    assert result.size < 0.92 * whole.size
    assert percent_off(result.output) < 15
    assert json.loads(result.plan.read_text())["format_version"] == 2
    again = narrowgauge.apply(model, result.plan, tmp_path / f"again{suffix}")
    assert again.output.read_bytes() == result.output.read_bytes()


@pytest.mark.parametrize("suffix", [".onnx", ".xml", ".tflite"])
def test_tokens_are_merged_within_the_threshold(tmp_path, suffix):
    model = transformer_for(tmp_path, suffix)
    result = calibrated(model, suffix, allow=["merge-tokens"], threshold=35, run_dir=tmp_path / "r")
    assert not result.reused.statistics
    assert result.moves["merge-tokens"].startswith("16 tokens merged to ")
    assert 10 < percent_off(result.output) < 35


def test_a_move_with_no_place_changes_nothing(tmp_path):
    model = transformer_for(tmp_path, ".onnx")
    result = calibrated(model, ".onnx", allow="resize")
    assert result.recipe == calibrated(model, ".onnx").recipe
    assert any("--allow resize found no place" in each for each in result.notes)


def test_the_size_objective_prunes_too_and_the_report_is_written(tmp_path):
    model = transformer_for(tmp_path, ".onnx")
    result = calibrated(
        model, ".onnx", allow="all", objective="size", threshold=35, report=tmp_path / "r.md"
    )
    assert set(result.moves) >= {"prune"}
    assert result.moves["prune"] in (tmp_path / "r.md").read_text(encoding="utf-8")


def test_the_flag_takes_names_as_users_type_them(tmp_path):
    model = transformer_for(tmp_path, ".onnx")
    np.save(tmp_path / "x.npy", X)
    flags = ["--data", tmp_path / "x.npy", "--output", tmp_path / "out.onnx", "--json"]
    flags += ["--platform", "x86-avx2", "--metric", "relative-error"]
    said = command.run("calibrate", model, *flags, "--allow", "Prune, merge_tokens")
    assert "prune" in json.loads(said.stdout)["moves"]
    with pytest.raises(
        OptionError, match=r"Cannot allow 'purne'\. Name prune, merge-tokens, resize"
    ):
        calibrated(model, ".onnx", allow="purne")
    with pytest.raises(OptionError, match="--allow needs the search"):
        calibrated(model, ".onnx", allow="all", search=False)


def test_heads_with_a_bias_of_their_own_stay_and_neurons_still_go(tmp_path):
    model = transformer_for(tmp_path, ".onnx", addends=["for_each_head"] * transformer.BLOCKS)
    result = calibrated(model, ".onnx", allow="prune", threshold=15)
    assert "neurons" in result.moves["prune"]
    assert "heads" not in result.moves["prune"]
    assert [each.failure for each in result.attempts if each.failure] == []


def test_a_model_in_float16_is_pruned(tmp_path):
    model = transformer_for(tmp_path, ".onnx")
    onnx.save(convert_float_to_float16(onnx.load(model)), model)
    assert "prune" in calibrated(model, ".onnx", allow="prune", threshold=15).moves


def test_a_mask_that_marks_no_token_leaves_them_all_for_the_refit(tmp_path):
    model = transformer_for(tmp_path, ".onnx", is_masked=True, addends=[""] * transformer.BLOCKS)
    data = {"x": X, "attention_mask": np.zeros(X.shape[:2], np.int64)}
    options = COUNTED | BY_ERROR | {"threshold": 15, "output": tmp_path / "out.onnx"}
    assert "prune" in narrowgauge.calibrate(model, data, allow="prune", **options).moves


@pytest.mark.parametrize(
    ("stop", "words"), [(OutOfTimeError(), "time ran out"), (NoRoomError("It", 0), "scratch space")]
)
def test_a_refit_that_is_stopped_leaves_the_whole_model(tmp_path, monkeypatch, stop, words):
    monkeypatch.setattr(Restructurer, "check_time", Mock(side_effect=[None, None, stop]))
    result = calibrated(transformer_for(tmp_path, ".onnx"), ".onnx", allow="prune", threshold=15)
    assert (result.verdict, "prune" in result.moves) == ("met", False)
    assert any("--allow prune" in each and words in each for each in result.notes)


def test_the_whole_model_is_checked_however_badly_a_pruned_one_fails(tmp_path, monkeypatch):
    examine = Holdout._examine

    def too_slow_if_pruned(holdout, candidate, finalist, alpha):
        if candidate.recipe.of("prune"):
            slow, quick = (Timing(((ms,),) * 12, WarmUp(1, True, 1)) for ms in (2.0, 1.0))
            finalist.speed = lambda: Speed(Timings({"candidate": slow, "float": quick}))
        return examine(holdout, candidate, finalist, alpha)

    monkeypatch.setattr(Holdout, "_examine", too_slow_if_pruned)
    monkeypatch.setattr(Search, "closest", lambda _: None)
    result = calibrated(transformer_for(tmp_path, ".onnx"), ".onnx", allow="prune", threshold=15)
    assert (result.verdict, "prune" in result.moves) == ("met", False)
