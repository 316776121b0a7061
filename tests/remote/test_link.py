"""Addresses, logging in, and what may come back."""

import os
import pickle

import pytest

from narrowgauge import OptionError
from narrowgauge.device import wire
from narrowgauge.execution.remote.address import Address
from narrowgauge.execution.remote.callbacks import RECORDS, Callbacks
from tests.remote.support import BOARD
from tests.support.device import bare_python, free_port, script


@pytest.mark.parametrize(
    ("text", "arguments", "python"),
    [
        (" SSH://Pi-4.local/ ", "-- Pi-4.local", "python3"),
        ("ssh://me@corp@10.0.0.2:2222", "-l me@corp -p 2222 -- 10.0.0.2", "python3"),
        ("ssh://[fe80::1%eth0]:22/~/my venv/python", "-p 22 -- fe80::1%eth0", "~/my venv/python"),
    ],
)
def test_an_address_is_read_as_it_is_typed(text, arguments, python):
    address = Address.parse(text)
    assert (" ".join(address.ssh_arguments), address.python) == (arguments, python)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("pi@board", "Write ssh://pi@board"),
        ("ssh://pi:secret@board", "takes no password"),
        *((f"ssh://{e}", "Cannot read --on") for e in ("", "-oX=y", "a b", "$(x)@b", "b:0", "b;x")),
    ],
)
def test_anything_else_is_refused_before_ssh_starts(text, words):
    with pytest.raises(OptionError, match=words) as caught:
        Address.parse(text)
    assert "secret" not in str(caught.value)


def test_each_failure_to_log_in_names_its_cause(cli, device, tmp_path):
    old = script(tmp_path / "old", "echo narrowgauge on Python 3.8; cat >/dev/null")
    causes = {
        "ssh://stranger": "Host key verification failed",
        "ssh://nobody@board": "Permission denied",
        f"ssh://board:{free_port()}": "Connection refused",
        f"{BOARD}/$(touch {tmp_path}/made)": "cannot start Python",
        f"{BOARD}{old}": "has Python 3.8, and needs 3.9",
    }
    for address, cause in causes.items():
        assert cause in cli.refusal("doctor", "--on", address)
    assert not (tmp_path / "made").exists()


def test_without_ssh_it_says_so(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Install the OpenSSH client" in cli.refusal("doctor", "--on", BOARD)


@pytest.mark.usefixtures("device")
def test_a_greeting_and_a_checkout_in_the_home_folder_do_no_harm(cli, tmp_path):
    (tmp_path / "numpy").mkdir()
    (tmp_path / "numpy/__init__.py").write_text("raise ImportError")
    before = f"cd {tmp_path}; printf 'Welcome!\\n\\377 no line end'"
    python = bare_python(tmp_path / "python", ("numpy", "onnxruntime"), before)
    assert cli.json("doctor", "--on", f"{BOARD}{python}")["runtimes"][0]["installed"]


@pytest.mark.parametrize(
    "payload",
    [
        pickle.dumps(os.getcwd),
        b'{"arrays": [], "value": {"os:getcwd": []}}\n',
        b'{"arrays": [], "value": {"error": ["builtins:print", [], []]}}\n',
        b'{"arrays": [["O", [1]]], "value": {"array": 0}}\n12345678',
        b'{"arrays": [["<f4", [4]]], "value": {"array": 0}}\n1234',
    ],
)
def test_an_answer_is_data_and_names_nothing_else(payload):
    with pytest.raises((ValueError, LookupError)):
        wire.unpacked(payload, RECORDS.__getitem__)


def test_a_device_can_have_only_the_models_read_that_it_was_sent(model):
    for name, arguments in [
        ("read_graph", (str(model), None)),
        ("read_graph", (model, str(model))),
        ("narrowgauge.files:locate", (model, "model")),
    ]:
        with pytest.raises(LookupError):
            Callbacks(bytes).call(name, arguments)
