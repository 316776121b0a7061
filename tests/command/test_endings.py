"""Whatever the streams and whatever goes wrong: no traceback, and 1 only for a failed gate."""

import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import narrowgauge
from narrowgauge.cli import main
from tests.jobs.support import write_job

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and devices")
linux = pytest.mark.skipif(
    sys.platform != "linux", reason="needs /dev/full, or any bytes as a name"
)

LATIN_1 = "caf\udce9"
SHARED = "--data data.npz --threads 1 --progress none"
WRITES = f"calibrate model.onnx {SHARED} --no-search"
REFUSES = f"{WRITES} --exclude *"
COMPARES = f"compare model.onnx model.onnx {SHARED} --layer-samples 1 --threshold 5"


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_job(tmp_path)


@pytest.fixture
def status(monkeypatch):
    def run(line, **streams):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["narrowgauge", *line.split()])
            for name, stream in streams.items():
                patch.setattr(sys, name, stream)
            with pytest.raises(SystemExit) as ending:
                main()
        return ending.value.code

    return run


def raising(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


@pytest.mark.parametrize(
    ("line", "encoding", "words"),
    [
        (WRITES, "cp1252", " -> "),
        (COMPARES, "ascii", "SQNR"),
        ("inspect model.onnx -v 1", "ascii", "Conv"),
        ("evaluate --help", "ascii", "hf://"),
    ],
)
def test_any_encoding_will_do(status, line, encoding, words):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    assert status(line, stdout=stream) == 0
    assert words.encode() in stream.buffer.getvalue()
    assert b"\\u" not in stream.buffer.getvalue()


@linux
def test_a_name_that_is_not_utf8_survives(status, capsys, tmp_path):
    shutil.copy("model.onnx", f"{LATIN_1}.onnx")
    assert status(f"extract {LATIN_1}.onnx --ops 0 -o {LATIN_1}2.onnx --json") == 0
    assert (tmp_path / json.loads(capsys.readouterr().out)["output"]).is_file()
    assert status(f"inspect {LATIN_1}.onnx --report {LATIN_1}.html") == 0
    assert "caf" in (tmp_path / f"{LATIN_1}.html").read_text("utf-8")
    assert status(f"benchmark {LATIN_1}.onnx") == 2
    assert "Rename it" in capsys.readouterr().err


@pytest.mark.parametrize(("line", "expected"), [(WRITES, 0), (REFUSES, 1), ("--help", 0), ("x", 2)])
def test_a_closed_pipe_changes_no_status(status, line, expected):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as stdout, os.fdopen(os.dup(writing), "w") as stderr:
        assert status(line.replace("none", "print"), stdout=stdout, stderr=stderr) == expected


@linux
@pytest.mark.parametrize(("line", "expected"), [(WRITES, 2), (REFUSES, 1)])
def test_a_result_lost_to_a_full_disk_is_no_success(status, capsys, line, expected):
    with os.fdopen(os.open("/dev/full", os.O_WRONLY), "w") as full:
        assert status(line, stdout=full) == expected
    assert "standard output: No space left" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "expected", "words"),
    [
        (MemoryError(), 2, "Out of memory"),
        (OSError(errno.ENOSPC, "No space left"), 2, "Free some space"),
        (KeyboardInterrupt(), 130, "Interrupted"),
        (KeyError("lost"), 3, "KeyError: 'lost'.\nThis is a fault in narrowgauge"),
        (narrowgauge.InternalError("Our copy is wrong."), 3, "Error: Our copy is wrong.\nThis"),
        (EOFError(), 3, "NARROWGAUGE_DEBUG=1"),
        (BrokenPipeError(errno.EPIPE, "Broken pipe"), 3, "BrokenPipeError"),
        (SystemExit(1), 3, "SystemExit"),
    ],
)
def test_each_failure_has_its_status(status, capsys, monkeypatch, error, expected, words):
    monkeypatch.setattr("narrowgauge.api.doctor.doctor", raising(error))
    assert status("doctor") == expected
    shown = capsys.readouterr().err
    assert words in shown
    assert "Traceback" not in shown
    monkeypatch.setenv("NARROWGAUGE_DEBUG", "1")
    assert status("doctor") == expected
    assert "Traceback" in capsys.readouterr().err


def test_a_users_metric_cannot_choose_the_status(status, capsys, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit(0)")
    assert status(f"{COMPARES} --metric own.py:score") == 2
    assert "own.py, line 1: SystemExit" in capsys.readouterr().err


INTERRUPTING = """
import signal, sys, time
class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
class Finder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            {how}
sys.meta_path.insert(0, Finder())
signal.signal(signal.SIGINT, signal.default_int_handler)
from narrowgauge.__main__ import main
main()
"""
CTRL_C = "signal.raise_signal(signal.SIGINT)"


@posix
@pytest.mark.parametrize(
    ("module", "how"),
    [
        ("narrowgauge.cli.program", CTRL_C),
        ("typer", CTRL_C),
        ("typer", "Finalized(); [time.sleep(0.01) for _ in range(6000)]"),
        ("numpy", f"try: {CTRL_C}\n            finally: raise ImportError('as C modules do')"),
    ],
)
def test_ctrl_c_during_imports(module, how):
    program = INTERRUPTING.format(module=module, how=how)
    command = [sys.executable, "-c", program, "inspect", "model.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 128 + signal.SIGINT
    assert done.stderr in ("", "Interrupted.\n")


@pytest.mark.parametrize(
    ("line", "step", "verdict", "expected"),
    [
        (WRITES, "calibration.file.evidence.study_layers", "unchecked", 3),
        (REFUSES, "report.writing.replace", "keep-float", 1),
        (COMPARES, "report.writing.replace", "met", 3),
    ],
)
def test_the_verdict_comes_before_the_report(
    status, capsys, monkeypatch, line, step, verdict, expected
):
    printed = []

    def fail(*arguments, **options):
        printed.append(capsys.readouterr().out)
        raise ZeroDivisionError

    monkeypatch.setattr(f"narrowgauge.{step}", fail)
    assert status(f"{line} --json --report page.md") == expected
    assert json.loads(printed[0])["verdict"] == verdict
    rest = capsys.readouterr()
    assert rest.out == ""
    assert "ZeroDivisionError" in rest.err


def test_python_gets_the_verdict_without_its_report(job, monkeypatch, caplog):
    monkeypatch.setattr("narrowgauge.calibration.file.evidence.study_layers", raising(MemoryError))
    result = narrowgauge.calibrate(job, "data.npz", search=False, report="page.md")
    assert result.output.is_file()
    assert "page.md was not written. MemoryError" in caplog.text
