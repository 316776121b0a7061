import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.generative.support import prose, write_clips
from tests.support import needs

OPTIMUM = Path(__file__).resolve().parents[2] / ".cache" / "optimum-packages"


@pytest.fixture(scope="session")
def optimum(tmp_path_factory):
    """Calls a function of `in_optimum.py`."""
    needs.module("torch")
    if not (OPTIMUM / "optimum").is_dir():
        needs.lacking("Optimum is not installed; `make test-exports` installs it")
    command = [sys.executable, Path(__file__).with_name("in_optimum.py")]
    environment = {**os.environ, "PYTHONPATH": str(OPTIMUM), "HF_HUB_OFFLINE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    place = tmp_path_factory.mktemp("optimum")
    with subprocess.Popen(command, env=environment, cwd=place, text=True, **pipes) as process:

        def call(name, *arguments, **options):
            line = json.dumps([name, arguments, options], default=str)
            print(line, file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["result"]

        yield call


@pytest.fixture(scope="session")
def exported(optimum, tmp_path_factory):
    """The folder of a tiny model with random weights. Tests only read it."""

    @cache
    def export(kind, format="onnx", cache=True):
        needs.module({"onnx": "onnxruntime"}.get(format, format))
        folder = tmp_path_factory.mktemp("exports") / kind
        optimum("export", kind, format, folder, prose(), cache)
        return folder

    return export


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text(prose())
    return file


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"), 24)
