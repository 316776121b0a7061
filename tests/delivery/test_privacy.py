"""Users' samples and other files stay out of all that they may publish or share."""

import json
import os
import stat

import pytest

import narrowgauge
from narrowgauge import ModelError
from tests.support import toy_decoder
from tests.support.kinds import contents, subject_of

MODEL = {"model.onnx", "config.json", "tokenizer.json"}


@pytest.fixture
def folder(tmp_path):
    return subject_of("folder", tmp_path)


def test_only_listed_files_are_copied(folder, tmp_path):
    kept = {"LICENSE", "merges.txt", "1_Pooling/config.json", "tokenization_toy.py"}
    kept |= {"LICENSE-APACHE", "2_Dense/model.safetensors", "helpers.py"}
    for name in (*kept, "chats.txt", "train.csv", "eval.json", "logs/run.json", "train.py", ".env"):
        (folder.model / name).parent.mkdir(exist_ok=True)
        (folder.model / name).write_text("{}")
    (folder.model / "tokenization_toy.py").write_text("from .helpers import split")
    data = folder.data.rename(folder.model / "vocab.txt")
    result = folder.calibrate(search=False, data=data)
    assert contents(result.output).keys() == MODEL | kept
    data.unlink()
    again = narrowgauge.apply(folder.model, result.plan, tmp_path / "again")
    assert contents(again.output) == contents(result.output)


def test_a_link_is_followed_only_to_the_models_own_files(folder, tmp_path, caplog):
    (tmp_path / "base").mkdir()
    for name in ("secret", "README.md", "merges.txt"):
        (tmp_path / "base" / name).write_text("private")
    (folder.model / "chats.txt").write_text("private")
    tokenizer = (folder.model / "tokenizer.json").rename(tmp_path / "base" / "tokenizer.json")
    links = {
        "tokenizer.json": tokenizer,
        "vocab.txt": tmp_path / "base" / "secret",
        "README.md": tmp_path / "base" / "README.md",
        "merges.txt": tmp_path / "base" / "merges.txt",
        "NOTICE": folder.model / "chats.txt",
    }
    for name, target in links.items():
        (folder.model / name).symlink_to(target)
    assert contents(folder.calibrate(search=False).output).keys() == MODEL
    assert "vocab.txt" in caplog.text


def test_a_snapshot_of_the_hub_cache_is_copied_whole(folder, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(folder.model.iterdir())):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    output = folder.calibrate(search=False).output
    assert {file.name for file in output.iterdir() if not file.is_symlink()} == MODEL


def test_a_config_from_elsewhere_is_refused_before_any_work(folder, tmp_path):
    config = folder.model / "config.json"
    config.symlink_to(config.rename(tmp_path / "config.json"))
    with pytest.raises(ModelError, match="Put the file itself"):
        folder.calibrate(search=False)


@pytest.mark.parametrize("command", ["calibrate", "compare"])
@pytest.mark.parametrize("flags", [[], ["--no-samples"], ["--samples"]])
def test_prompts_are_shown_only_with_samples_and_never_in_markdown(folder, cli, command, flags):
    prompts = [toy_decoder.prose(10, seed) for seed in range(30)]
    rows = (json.dumps({"prompt": text, "completion": toy_decoder.prose(12)}) for text in prompts)
    (data := folder.data.with_suffix(".jsonl")).write_text("\n".join(rows))
    words = [command, folder.model, "--data", data, "--reply-length", 2, "--threshold", 30, *flags]
    words += (
        [folder.model]
        if command == "compare"
        else ["--objective", "size", "-ic", 1, "--no-isolation", "--verbose"]
    )
    shown = {
        "terminal": " ".join(cli(*words, "--report", "page.html").out.split()),
        "json": cli(*words, "--report", "page.md", "--json").out,
        "html": data.with_name("page.html").read_text(),
        "markdown": data.with_name("page.md").read_text(),
    }
    leaking = {view for view, text in shown.items() if any(prompt in text for prompt in prompts)}
    assert leaking == ({"terminal", "json", "html"} if flags == ["--samples"] else set())


def test_samples_given_in_python_stay_out_of_the_reports_command(folder, tmp_path):
    texts = [toy_decoder.prose(40, seed) for seed in range(4)]
    narrowgauge.evaluate(folder.model, texts, report=tmp_path / "page.md")
    assert "data=..." in (tmp_path / "page.md").read_text().replace(", ...", ", data=...")
    assert texts[0] not in (tmp_path / "page.md").read_text()


def open_to_others(folder):
    return {path.name for path in (folder, *folder.iterdir()) if path.stat().st_mode & 0o077}


def test_the_run_folder_is_private_even_if_it_was_there_before(subject, tmp_path):
    runs, old_umask = tmp_path / "cache" / "runs", os.umask(0o022)
    try:
        subject.calibrate(objective="size", timing_iterations=1, run_dir=runs)
        assert len(list(runs.iterdir())) > 3
        assert not open_to_others(runs)
        for path in (runs, *runs.iterdir()):
            path.chmod(0o755)
        subject.calibrate(search=False, run_dir=runs)
        assert not open_to_others(runs)
    finally:
        os.umask(old_umask)


def test_a_run_folder_with_other_uses_keeps_its_permissions(subject, tmp_path):
    tmp_path.chmod(0o755)
    subject.calibrate(search=False, run_dir=tmp_path)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("*.entry")} == {0o600}
