import gc
import importlib.util
import json
import logging
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

import narrowgauge  # noqa: F401  (switches telemetry off before any runtime is imported)
from narrowgauge.measure import timing
from tests.generative.support import prose
from tests.support import needs
from tests.support.command_line import CommandLine
from tests.support.device import SSHD, serving
from tests.support.kinds import subject_of

OPTIMUM = Path(__file__).resolve().parents[1] / ".cache" / "optimum-packages"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    """Mark as `exports` every test that uses PyTorch or Optimum through a fixture."""
    for item in items:
        if {"torch", "optimum", "yolo"} & set(item.fixturenames):
            item.add_marker(pytest.mark.exports)


@pytest.fixture(autouse=True, scope="session")
def _no_run_folder_between_tests(tmp_path_factory):
    """Fixtures of a wider scope calibrate too, and must leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NARROWGAUGE_RUN_DIR", "none")
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        # The other test workers keep the machine busy. Tests of that say so themselves.
        patch.setattr(timing, "disturbances_since", lambda before: ())
        # Only some CPUs have bf16. Tests of a narrower default ask for one themselves.
        if importlib.util.find_spec("openvino"):
            default = "narrowgauge.runtimes.openvino.adapter.OpenVino.default_precision"
            patch.setattr(default, lambda runtime, device: "float32")
        yield


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each full collection would walk PyTorch and all else that the suite has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def run_dir(tmp_path_factory, monkeypatch):
    """Each test has a run folder of its own."""
    folder = tmp_path_factory.mktemp("runs")
    monkeypatch.setenv("NARROWGAUGE_RUN_DIR", str(folder))
    return folder


@pytest.fixture(params=["file", "folder"])
def kind(request):
    return request.param


@pytest.fixture
def subject(kind, tmp_path):
    """A model of each kind, with its data."""
    return subject_of(kind, tmp_path)


@pytest.fixture
def cli(monkeypatch, capfd, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("narrowgauge"), "handlers", [])
    return CommandLine(monkeypatch, capfd)


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    if not SSHD:
        needs.lacking("the OpenSSH server is not installed")
    with serving(tmp_path_factory.mktemp("device")) as device:
        yield device


@pytest.fixture
def device(_server, monkeypatch):
    """`ssh://board`, with an empty cache. No process may be left on it."""
    monkeypatch.setenv("PATH", _server.environment["PATH"])
    _server.reset()
    yield _server
    _server.wait_until_idle()


@pytest.fixture(scope="session")
def optimum(tmp_path_factory):
    """Calls a function of `in_optimum.py`."""
    needs.module("torch")
    if not (OPTIMUM / "optimum").is_dir():
        needs.lacking("Optimum is not installed; `make test-exports` installs it")
    command = [sys.executable, Path(__file__).parent / "generative" / "in_optimum.py"]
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


@pytest.fixture
def vulkan():
    """The environment of a process that finds a software Vulkan driver."""
    prefix = Path(os.environ.get("NARROWGAUGE_TEST_VULKAN", ".cache/vulkan")).absolute()
    drivers = list(prefix.glob("share/vulkan/icd.d/lvp_icd.*.json"))
    if not drivers:
        needs.lacking("NARROWGAUGE_TEST_VULKAN does not name an installation of mesa-lavapipe")
    needs.module("onnxruntime_ep_webgpu")
    return os.environ | {
        "VK_DRIVER_FILES": str(drivers[0]),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
    }


@pytest.fixture(scope="module")
def browser():
    playwright = needs.module("playwright.sync_api")
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        needs.lacking("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def web(monkeypatch):
    """The folder of onnxruntime-web, which narrowgauge then finds."""
    packages = OPTIMUM.with_name("web") / "node_modules"
    if not (shutil.which("node") and packages.is_dir()):
        needs.lacking("onnxruntime-web is missing: npm install --prefix .cache/web onnxruntime-web")
    monkeypatch.setenv("NODE_PATH", str(packages))
    return packages / "onnxruntime-web"
