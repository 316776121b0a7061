"""The link works whatever the user's SSH config and the device's start-up files say."""

import os
import shutil
import subprocess
import tempfile
from contextlib import closing

import pytest

from narrowgauge.device import supervisor
from narrowgauge.execution.process import RuntimeLostError
from narrowgauge.execution.remote import link
from narrowgauge.execution.remote.address import Address
from narrowgauge.execution.remote.link import Link, LinkError
from narrowgauge.execution.remote.machine import RemoteMachine
from tests.remote.support import BOARD
from tests.support.device import BANNER, bare_python, free_port, script

EVERY_BYTE = bytes(range(256)) + b"\n~.\n"  # the end is ssh's escape sequence for hanging up


def connected(address=BOARD):
    return closing(RemoteMachine(Address.parse(address), 2**30))


def assert_link_works(address=BOARD):
    with connected(address) as machine:
        assert machine.call(bytes, EVERY_BYTE) == EVERY_BYTE
        assert machine.warnings == []


def failure_to_log_in(address=BOARD, seconds=60):
    with pytest.raises(LinkError) as caught:
        Link(Address.parse(address), seconds)
    return str(caught.value)


def ssh(*arguments):
    """Run the user's own ssh, and give its exit status."""
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.run(["ssh", *arguments], **quiet).returncode


@pytest.fixture
def control_master(device):
    """Switch connection sharing on, and give the lines of config that do so."""
    # A socket's path must be short, which that of pytest's folders is not.
    with tempfile.TemporaryDirectory() as folder:
        settings = f"ControlMaster auto\nControlPath {folder}/%p\nControlPersist 10m"
        device.set_ssh_config(settings)
        yield settings
        ssh("-O", "exit", "board")


@pytest.mark.parametrize(
    "setting",
    [
        "StdinNull yes",
        "SessionType none",
        "SessionType subsystem",
        "ForkAfterAuthentication yes",
        "RemoteCommand echo something else",
        "RequestTTY force\nEscapeChar ~",
        "PermitLocalCommand yes\nLocalCommand head -c 1",
        "ExitOnForwardFailure yes\nLocalForward 127.0.0.1:{taken} 127.0.0.1:{taken}",
        "ExitOnForwardFailure yes\nRemoteForward 127.0.0.1:{taken} 127.0.0.1:{taken}",
        "LogLevel DEBUG3",
        "IgnoreUnknown UseKeychain\nUseKeychain yes",
    ],
)
def test_a_setting_for_other_uses_of_ssh_does_no_harm(device, setting):
    device.set_ssh_config(setting.format(taken=device.port))
    assert_link_works()


def test_an_old_client_gets_only_the_options_that_it_knows(device, tmp_path, monkeypatch):
    old_client = f"""
        for name in stdinnull sessiontype forkafterauthentication remotecommand; do
            if echo "$*" | grep -qi "$name"; then
                echo "command-line: line 0: Bad configuration option: $name" >&2
                exit 255
            fi
        done
        exec {shutil.which("ssh")} "$@"
    """
    script(tmp_path / "old/ssh", old_client)
    monkeypatch.setenv("PATH", f"{tmp_path / 'old'}{os.pathsep}{os.environ['PATH']}")
    device.set_ssh_config("PermitLocalCommand yes\nLocalCommand head -c 1")
    assert_link_works()


@pytest.mark.usefixtures("control_master")
def test_commands_share_one_login_through_a_control_master(device):
    before = device.logins()
    assert_link_works()
    assert_link_works()
    assert ssh("board", "true") == 0
    assert device.logins() == before + 1


def test_no_other_session_depends_on_our_ssh_process(device, control_master):
    device.set_ssh_config(f"ControlPersist no\n{control_master}")
    with connected() as machine:
        assert machine.call(abs, -1) == 1
        assert ssh("-O", "check", "board") != 0


@pytest.mark.usefixtures("control_master")
@pytest.mark.parametrize("size", [1, 2**23], ids=["while reading", "while writing"])
def test_a_silent_control_master_is_given_up_on_and_left_running(device, monkeypatch, size):
    with connected() as machine:
        assert machine.call(abs, -1) == 1
        device.link.is_silent = True
        monkeypatch.setattr(link, "_SECONDS_FOR_CONTROL_MASTER", 1)
        monkeypatch.setattr(link, "_SILENCE", 1)
        log_in = Link.__init__

        def log_in_with_usual_patience(*arguments):
            link._SILENCE = 30
            log_in(*arguments)

        monkeypatch.setattr(Link, "__init__", log_in_with_usual_patience)
        assert machine.call(len, bytes(size)) == size
        assert ["dropped" in warning for warning in machine.warnings] == [True]
    assert ssh("-O", "check", "board") == 0
    device.link.cut()


def test_a_dead_control_master_is_named_if_no_other_login_works(
    device, control_master, monkeypatch
):
    assert ssh("board", "true") == 0
    device.link.is_silent = True
    device.set_ssh_config(f"PubkeyAuthentication no\n{control_master}")
    monkeypatch.setattr(link, "_SECONDS_FOR_CONTROL_MASTER", 1)
    message = failure_to_log_in()
    assert "Permission denied" in message
    assert "`ssh -O exit board`" in message


def test_the_home_folders_python_is_found_after_a_start_up_file_changes_folder(device, tmp_path):
    bare_python(device.folder / "home/my venv")
    device.set_start_up_file(f"cd {tmp_path}; printf 'Hello\\n\\377'; printf Warning >&2")
    assert_link_works(f"{BOARD}/~/my venv/python3")


def print_in_the_background(device, tmp_path):
    """Leave a job on the device that prints, once, what is written to the pipe that this gives."""
    os.mkfifo(pipe := tmp_path / "pipe")
    device.set_start_up_file(f"(cat {pipe}; echo >{tmp_path}/printed) &")
    os.mkfifo(tmp_path / "printed")

    def print_now(data):
        pipe.write_bytes(data)
        (tmp_path / "printed").read_bytes()

    return print_now


def test_what_a_background_job_prints_between_answers_is_skipped(device, tmp_path):
    print_now = print_in_the_background(device, tmp_path)
    with connected() as machine:
        assert machine.call(abs, -1) == 1
        print_now("\x1b[1m3 updates are available ✓\x1b[0m\n".encode())
        assert machine.call(abs, -2) == 2
        assert machine.warnings == []


def test_an_answer_with_other_output_in_it_is_not_believed(device, tmp_path):
    print_now = print_in_the_background(device, tmp_path)
    with connected() as machine:
        assert machine.call(abs, -1) == 1
        print_now(supervisor.HEADER.pack(supervisor.REPLY, 0, 0, 4) + b"3 updates\n")
        with pytest.raises(LinkError, match="printed into the middle of an answer"):
            machine.call(abs, -2)


@pytest.mark.parametrize(
    ("start_up", "python", "cause"),
    [
        ("", "exit 7", "cannot start Python (exit status 7)"),
        ("", "echo No libpython >&2; exit 1", "cannot start Python (No libpython)"),
        ("exit 4", "", "runs no command: its shell ended with status 4"),
    ],
)
def test_a_failure_after_the_login_is_not_put_down_to_a_greeting(
    device, tmp_path, start_up, python, cause
):
    device.set_start_up_file(start_up or "echo Welcome; echo Welcome >&2")
    message = failure_to_log_in(f"{BOARD}{script(tmp_path / 'python', python)}")
    assert cause in message
    assert BANNER not in message
    assert "Welcome" not in message


def test_a_shell_that_refuses_commands_is_quoted(device):
    device.set_start_up_file("echo This account is locked.; exit 1")
    assert "after printing 'This account is locked'" in failure_to_log_in()


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_login_that_hangs_ends_at_its_limit(device, control_master, is_shared):
    device.set_ssh_config(control_master if is_shared else "")
    device.set_start_up_file("echo Welcome >&2; cat >/dev/null; exit")
    assert "ssh://board: it gave no answer for 2 s." in failure_to_log_in(seconds=2)


@pytest.mark.parametrize("level", ["QUIET", "DEBUG3"])
def test_the_cause_of_a_failed_login_is_given_at_any_log_level(device, level):
    device.set_ssh_config(f"LogLevel {level}")
    assert "Permission denied (publickey)" in failure_to_log_in("ssh://nobody@board")


def test_a_cause_is_given_although_ssh_says_more_after_it(device):
    device.set_ssh_config("Host behind\nProxyJump board\nHost *")
    assert "Connection refused" in failure_to_log_in(f"ssh://behind:{free_port()}")
    device.set_ssh_config("Misspelled yes")
    assert "Bad configuration option: misspelled" in failure_to_log_in()


def test_a_crash_is_not_put_down_to_a_greeting(device):
    device.set_start_up_file("echo Welcome >&2")
    with (
        connected() as machine,
        pytest.raises(RuntimeLostError, match=r"crashed \(exit status 5\)"),
    ):
        machine.call(os._exit, 5)
