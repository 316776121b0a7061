"""An output replaces only what narrowgauge wrote for this model and nobody changed."""

import json
import shutil
import stat

import numpy as np
import pytest

import narrowgauge
from narrowgauge import OptionError
from narrowgauge.calibration import outcome
from narrowgauge.delivery import delivery
from tests.support import needs
from tests.support.kinds import contents, subject_of


def refused(call, tmp_path, match):
    before = contents(tmp_path)
    with pytest.raises(OptionError, match=match):
        call()
    assert contents(tmp_path) == before


def test_its_own_output_is_replaced_even_where_no_receipt_was_kept(subject, tmp_path, monkeypatch):
    subject.calibrate(search=False)
    first = subject.written_model.stat().st_ino
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another home"))
    result = subject.calibrate(search=False, seed=1)
    assert (result.output, result.plan) == (subject.output, subject.plan)
    assert subject.written_model.stat().st_ino != first
    assert not list(tmp_path.glob(".narrowgauge*"))


def test_another_models_output_needs_force(subject, kind, tmp_path):
    other = subject_of(kind, tmp_path, seed=1)
    other.calibrate(search=False)
    refused(lambda: subject.calibrate(search=False), tmp_path, "for another model.*--force")
    theirs = subject.written_model.read_bytes()
    assert subject.calibrate(search=False, force=True).output == subject.output
    assert subject.written_model.read_bytes() != theirs


def test_a_model_that_was_trained_again_replaces_its_own_output(subject, kind, tmp_path):
    subject.calibrate(search=False)
    first = subject.written_model.read_bytes()
    subject.model.rename(tmp_path / "last week")
    subject_of(kind, tmp_path, seed=1).model.rename(subject.model)
    assert subject.calibrate(search=False).output == subject.output
    assert subject.written_model.read_bytes() != first
    assert subject.model.name not in subject.plan.read_text().rpartition('"receipt"')[2]


def test_another_float_model_is_not_replaced(subject, kind, tmp_path):
    tuned = subject_of(kind, tmp_path, seed=1).model
    refused(lambda: subject.calibrate(search=False, output=tuned), tmp_path, "did not write it")


@pytest.mark.parametrize("edited", ["written_model", "plan"])
def test_an_edited_output_is_not_replaced(subject, tmp_path, edited):
    subject.calibrate(search=False)
    file = getattr(subject, edited)
    file.write_bytes(file.read_bytes().replace(b"layers", b"Layers", 1) + b" ")
    refused(lambda: subject.calibrate(search=False), tmp_path, "changed since")


@pytest.mark.parametrize("name", ["README.md", "copy.onnx", ".git/HEAD"])
def test_a_file_that_the_user_put_in_the_folder_is_kept(tmp_path, name):
    subject = subject_of("folder", tmp_path)
    (subject.model / "README.md").write_text("The float model.")
    subject.calibrate(search=False)
    (subject.output / name).parent.mkdir(exist_ok=True)
    shutil.copyfile(subject.written_model, subject.output / name)
    refused(lambda: subject.calibrate(search=False), tmp_path, f"{name} would be lost")


@pytest.mark.parametrize("linked", ["model", "data"])
def test_an_input_that_links_into_the_output_is_safe_from_force(subject, tmp_path, linked):
    file = (
        subject.data
        if linked == "data"
        else next(filter(lambda f: f.is_file(), [subject.model / "model.onnx", subject.model]))
    )
    subject.written_model.parent.mkdir(exist_ok=True)
    file.rename(subject.written_model)
    file.symlink_to(subject.written_model)
    refused(lambda: subject.calibrate(search=False, force=True), tmp_path, "input")


@pytest.mark.parametrize("force", [False, True])
def test_work_goes_beside_a_file_that_was_saved_during_the_run(subject, monkeypatch, force, caplog):
    choose = outcome._place_for

    def save_first(*arguments):
        subject.written_model.parent.mkdir(exist_ok=True)
        subject.written_model.write_text("mine")
        return choose(*arguments)

    monkeypatch.setattr(outcome, "_place_for", save_first)
    result = subject.calibrate(search=False, force=force)
    assert subject.written_model.read_text() == "mine"
    assert (result.output.stem, result.plan.name) in [
        (s, "out.new.plan.json") for s in ("out", "out.new")
    ]
    assert result.output != subject.output
    assert "out.new" in caplog.text
    again = narrowgauge.apply(subject.model, result.plan, subject.output.with_stem("again"))
    assert again.size == result.size


def test_a_file_saved_after_the_last_check_is_kept(subject, monkeypatch):
    subject.calibrate(search=False)
    swap, calls = delivery._swap, []

    def save_first(*arguments):
        if not calls:
            calls.append(subject.written_model.write_text("mine"))
        swap(*arguments)

    monkeypatch.setattr(delivery, "_swap", save_first)
    old_plan = subject.plan.read_bytes()
    assert subject.calibrate(search=False, seed=1).output != subject.output
    assert (subject.written_model.read_text(), subject.plan.read_bytes()) == ("mine", old_plan)


def test_a_private_output_stays_private(subject):
    subject.calibrate(search=False)
    subject.output.chmod(0o700)
    subject.calibrate(search=False, seed=1)
    assert stat.S_IMODE(subject.output.stat().st_mode) == 0o700


def test_apply_replaces_only_its_own_or_the_same_bytes(subject, kind, tmp_path):
    first = shutil.copyfile(subject.calibrate(search=False).plan, tmp_path / "first.json")
    second = subject.calibrate(search=False, seed=1).plan
    again = subject.output.with_stem("again")
    for plan, output in ((first, again), (second, again), (second, subject.output)):
        assert narrowgauge.apply(subject.model, plan, output).output == output
    tuned = subject_of(kind, tmp_path, seed=1).model
    refused(lambda: narrowgauge.apply(subject.model, first, tuned), tmp_path, "--force")
    assert narrowgauge.apply(subject.model, first, tuned, force=True).output == tuned


COMMANDS = {
    "part.onnx": lambda s, path, **more: narrowgauge.extract(s.model, ops="0", output=path, **more),
    "y.npz": lambda s, path, **more: narrowgauge.run(s.model, s.data, path, **more),
    "hints.yaml": lambda s, path, **more: narrowgauge.tune(
        s.model, path, seconds=0.01, runtime="onnxruntime", threads=1, **more
    ),
    "times.csv": lambda s, path, **more: narrowgauge.benchmark(
        s.model, csv=path, benchmark_iterations_count=1, **more
    ),
    "page.md": lambda s, path, **more: narrowgauge.inspect(s.model, report=path, **more),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_knows_its_own_output_from_the_users(tmp_path, name):
    subject, path, command = subject_of("file", tmp_path), tmp_path / name, COMMANDS[name]
    command(subject, path)
    command(subject, path)
    path.write_text("edited")
    refused(lambda: command(subject, path), tmp_path, "--force")
    command(subject, path, force=True)
    assert path.read_bytes() != b"edited"


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_report_never_replaces_the_data(tmp_path, in_folder):
    subject = subject_of("folder", tmp_path)
    (tmp_path / "texts").mkdir()
    notes = subject.data.rename(tmp_path / "texts" / "notes.md")
    given = {"data": notes.parent if in_folder else notes, "report": notes, "force": True}
    for command in (
        lambda: subject.calibrate(search=False, **given),
        lambda: narrowgauge.compare(subject.model, subject.model, **given),
        lambda: narrowgauge.evaluate(subject.model, **given),
    ):
        refused(command, tmp_path, "input")


def test_a_plan_with_its_receipt_is_plain_json(subject):
    plan = json.loads(subject.calibrate(search=False).plan.read_bytes())
    assert plan["format_version"] == 1
    assert np.all([len(line.split()[0]) == 64 for line in plan["receipt"]["files"]])


def test_another_command_does_not_replace_a_calibrated_model(tmp_path):
    subject = subject_of("file", tmp_path)
    subject.calibrate(search=False)
    other = subject.calibrate(search=False, exclude="MatMul_0", output=tmp_path / "other.onnx")
    calls = (
        lambda: narrowgauge.extract(subject.model, ops="0", output=subject.output),
        lambda: narrowgauge.apply(subject.model, other.plan, subject.output),
    )
    for call in calls:
        refused(call, tmp_path, "by another command")
    assert narrowgauge.apply(subject.model, subject.plan, subject.output).output == subject.output


def test_another_models_report_needs_force(tmp_path):
    first, second = (subject_of("file", tmp_path, seed=seed).model for seed in (0, 1))
    for _ in range(2):
        narrowgauge.inspect(first, report=tmp_path / "r.md")
    refused(
        lambda: narrowgauge.inspect(second, report=tmp_path / "r.md"), tmp_path, "another model"
    )


def test_two_formats_of_one_name_each_keep_their_plan(tmp_path):
    needs.module("openvino")
    subject = subject_of("file", tmp_path)
    outputs = [subject.output, subject.output.with_suffix(".xml")] * 2
    plans = [subject.calibrate(search=False, output=output).plan for output in outputs]
    assert plans[:2] == plans[2:] == [subject.plan, tmp_path / f"{outputs[1].name}.plan.json"]
    assert [json.loads(plan.read_text())["format"] for plan in plans[:2]] == ["onnx", "openvino"]
    weights = outputs[1].with_suffix(".bin")
    refused(lambda: narrowgauge.benchmark(outputs[1], csv=weights, force=True), tmp_path, "input")
