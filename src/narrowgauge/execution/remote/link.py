"""The client's end of the link: the system's `ssh`, and the frames that pass through it."""

import json
import math
import os
import re
import select
import subprocess
import tempfile
import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

from narrowgauge.device import supervisor
from narrowgauge.device.supervisor import CHECKSUM, HEADER, HELLO, PULSE, read_exactly
from narrowgauge.errors import OptionError
from narrowgauge.execution.remote.address import Address
from narrowgauge.execution.remote.sending import program
from narrowgauge.execution.watchdog import TICK, Watchdog

OLDEST_PYTHON = 3, 9

_COMMAND_BEGINS = "narrowgauge logged in"
"""On stderr, this separates the output of the shell's start-up files from that of our command."""
# The command is always the same. The interpreter's name and the program follow as its input.
# A start-up file may have changed the working folder, so `~/` is resolved from $HOME.
_COMMAND = (
    f"sh -c 'echo {_COMMAND_BEGINS} >&2; read -r python && read -r start && "
    'case $python in "~/"*) python=$HOME${python#?};; esac && '
    'exec "$python" -c "$start"\''
)
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); import json, signal; signal.alarm(60); "
    "sys.stdout.write('narrowgauge on Python %d.%d\\n' % sys.version_info[:2]); "
    "sys.stdout.flush(); sent = json.loads(sys.stdin.readline()); "
    "exec(sent['narrowgauge.device.bootstrap']); start(sent)"
)
_GREETING = re.compile(rb"narrowgauge on Python (\d+)\.(\d+)$")
_SILENCE = supervisor.SILENCE + 10
"""By then the device has given up too, and its memory is free for the next connection."""
_SECONDS_FOR_CONTROL_MASTER = 20
"""A shared connection asks for no password, so one that takes this long to answer is dead."""
_NO_PYTHON, _SSH_FAILED = (126, 127), 255
_REFUSED = r"Permission denied \(|Host key verification failed|Too many authentication failures"
# After any of these, ssh goes on to say only that the connection was closed.
_CAUSES = re.compile(
    rf"{_REFUSED}|Received disconnect|open failed|connect to host|Could not resolve hostname"
    r"|Bad configuration option"
)


class LinkError(OptionError):
    """The device cannot be reached or used. No candidate is to blame."""


class UnreachableError(LinkError):
    """It may be reached later."""


class DroppedError(Exception):
    """The link has ended or fallen silent."""


class _NoAnswerError(UnreachableError):
    """The time for logging in has passed."""


class Link:
    """Runs the supervisor on a device, and exchanges frames with it."""

    def __init__(self, address: Address, seconds: float) -> None:
        """Log in within `seconds`, and start the supervisor."""
        self._address, self._lock = address, threading.Lock()
        try:
            setup = address.ssh_setup(seconds)
            if setup.has_control_master:
                self._log_in_through_master(setup.options, seconds)
            else:
                self._log_in(setup.options, seconds)
        except subprocess.TimeoutExpired:
            raise self._no_answer(seconds) from None
        except OSError as cause:
            raise LinkError(
                f"--on needs the program ssh, which does not start ({cause.strerror}). "
                "Install the OpenSSH client."
            ) from cause
        threading.Thread(target=self._pulse, name="narrowgauge-pulse", daemon=True).start()

    def exchange(
        self, kind: int, worker: int, pieces: Sequence[memoryview], patience: float
    ) -> tuple[int, bytes]:
        """Send a frame, and give the kind and the payload of the answer."""
        try:
            self._heard()
            self._send(kind, worker, pieces, patience)
            return self._receive()
        except (OSError, EOFError):
            raise DroppedError from None
        finally:
            self._watchdog.allow(math.inf)

    def end_worker(self, worker: int) -> None:
        with suppress(OSError):
            self._send(supervisor.ENDED, worker)

    def last_words(self) -> str:
        """Give the last line that our command, or ssh after it, wrote to stderr."""
        return _last_line(self._errors().rpartition(_COMMAND_BEGINS)[2])

    def close(self, gently: bool = True) -> None:
        """End the link. If `gently`, wait for the device to end its processes first."""
        self._watchdog.closed.set()
        if gently and self._lock.acquire(timeout=1):
            with suppress(OSError, subprocess.TimeoutExpired):
                self._ssh.stdin.close()
                self._ssh.wait(5)
            self._lock.release()
        self._ssh.kill()
        self._ssh.wait()
        for file in (self._ssh.stdin, self._ssh.stdout, self._stderr):
            with suppress(OSError):
                file.close()

    def _log_in_through_master(self, options: Sequence[str], seconds: float) -> None:
        """Use the user's ControlMaster, or a connection of our own if that one is dead.

        A master whose network has gone away still accepts sessions, and never starts them. It may
        carry the user's other sessions and may yet recover, so it is left running.
        """
        patience = min(_SECONDS_FOR_CONTROL_MASTER, seconds / 2)
        with suppress(_NoAnswerError):
            self._log_in(options, patience)
            return
        try:
            self._log_in([*options, "-oControlPath=none"], seconds - patience)
        except LinkError as failure:
            raise type(failure)(
                f"{failure} Its shared connection (ControlMaster) does not answer: end that "
                f"with `{self._address.ssh_command('-O', 'exit')}`."
            ) from None

    def _log_in(self, options: Sequence[str], seconds: float) -> None:
        # ssh shares this file's position. By appending, it overwrites nothing while we read.
        self._stderr = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        try:
            # It stays in the terminal's process group, so that it can ask for a password.
            self._ssh: Any = subprocess.Popen(
                ["ssh", *options, *self._address.ssh_arguments, _COMMAND],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
            )
        except OSError:
            self._stderr.close()
            raise
        # A ControlMaster takes over both pipes, and keeps them open when our ssh is killed. So no
        # read or write may block. Windows has neither ControlMaster nor poll().
        if os.name == "posix":
            for pipe in filter(None, (self._ssh.stdin, self._ssh.stdout)):
                os.set_blocking(pipe.fileno(), False)
        self._watchdog, self._last_printed = Watchdog(self._ssh.kill, seconds), b""
        try:
            try:
                self.system = self._start_supervisor()
            except (OSError, EOFError, ValueError):
                raise self._why_not_started(seconds) from None
        except BaseException:
            self.close(gently=False)
            raise
        self._watchdog.allow(math.inf)

    def _start_supervisor(self) -> dict[str, str]:
        """Start Python, send it our modules, and give its description of the device."""
        with suppress(BrokenPipeError):  # what was printed may tell why the command is gone
            self._write(f"{self._address.python}\n{_START}\n".encode(errors="surrogateescape"))
        # A shell's start-up files may have printed something first.
        while not (greeting := _GREETING.search(line := self._read_line())):
            self._last_printed = line.strip() or self._last_printed
        if (version := (int(greeting[1]), int(greeting[2]))) < OLDEST_PYTHON:
            raise LinkError(
                f"{self._address} has Python {version[0]}.{version[1]}, and needs "
                f"{OLDEST_PYTHON[0]}.{OLDEST_PYTHON[1]} or later. {_NAME_A_PYTHON}"
            )
        self._write(program(), self._heard)
        kind, payload = self._receive()
        if kind != HELLO:
            raise EOFError
        return {str(key): str(value) for key, value in json.loads(payload).items()}

    def _why_not_started(self, seconds: float) -> LinkError:
        """Tell from ssh's exit status and from stderr which step failed."""
        if self._watchdog.has_fired:
            return self._no_answer(seconds)
        with suppress(subprocess.TimeoutExpired):
            self._ssh.wait(2)  # for its own exit status
        status, errors = self._ssh.returncode, self._errors()
        if status is None or status < 0 or status == _SSH_FAILED:
            cause = _cause_of_failed_login(errors.rpartition(_COMMAND_BEGINS)[2])
            kind = LinkError if re.search(_REFUSED, cause) else UnreachableError
            return kind(self._cannot_connect(cause))
        # A device that is starting or shutting down may fail like this too, and then recover.
        if _COMMAND_BEGINS not in errors:
            printed = _last_line(errors) or _last_line(self._last_printed.decode(errors="replace"))
            quotation = f", after printing {printed!r}" if printed else ""
            return UnreachableError(
                f"{self._address} accepts the login but runs no command: its shell ended with "
                f"status {status}{quotation}. Check its start-up files and any forced command, "
                f"until `{self._address.ssh_command()} echo ok` prints ok."
            )
        kind = LinkError if status in _NO_PYTHON else UnreachableError
        cause = self.last_words() or f"exit status {status}"
        return kind(f"{self._address} cannot start Python ({cause}). {_NAME_A_PYTHON}")

    def _no_answer(self, seconds: float) -> LinkError:
        return _NoAnswerError(self._cannot_connect(f"it gave no answer for {seconds:.0f} s"))

    def _cannot_connect(self, cause: str) -> str:
        return (
            f"Cannot connect to {self._address}: {cause}. "
            f"Check that `{self._address.ssh_command()}` logs in."
        )

    def _errors(self) -> str:
        """Give all that has been written to ssh's stderr, here or on the device."""
        self._stderr.seek(0)
        return self._stderr.read().decode(errors="replace")

    def _send(
        self, kind: int, worker: int, pieces: Sequence[memoryview] = (), patience: float = 0
    ) -> None:
        with self._lock:
            self._write(HEADER.pack(kind, worker, patience, sum(map(len, pieces))))
            for piece in pieces:
                self._write(piece, self._heard)

    def _receive(self) -> tuple[int, bytes]:
        """Give the kind and the payload of the next frame that is not a pulse."""
        while True:
            # A job that a start-up file left in the background may print at any time. Every kind
            # of frame is a control character that no text holds, so such output can be skipped.
            while (first_byte := read_exactly(self._read, 1, int))[0] > HELLO:
                self._check_time()
            header = first_byte + read_exactly(self._read, HEADER.size - 1, self._heard)
            kind, _, _, size = HEADER.unpack(header)
            payload = read_exactly(self._read, size, self._heard)
            (checksum,) = CHECKSUM.unpack(read_exactly(self._read, CHECKSUM.size, self._heard))
            if checksum != zlib.crc32(payload):
                raise LinkError(
                    f"Another program on {self._address} printed into the middle of an answer. "
                    "Redirect the output of any job that its shell's start-up files leave running."
                )
            if kind != PULSE:
                return kind, payload

    def _write(self, data: bytes | memoryview, advance: Callable[[], object] = int) -> None:
        left = memoryview(data)
        while left:
            while (count := self._ssh.stdin.write(left[: supervisor.PIECE // 8])) is None:
                self._wait_for(self._ssh.stdin, select.POLLOUT)
            left = left[count:]
            advance()

    def _read(self, most: int) -> bytes:
        """Wait for some bytes. There are none only at the end of the output."""
        while (data := self._ssh.stdout.read(most)) is None:
            self._wait_for(self._ssh.stdout, select.POLLIN)
        return bytes(data)

    def _read_line(self) -> bytes:
        """Read up to the end of a line or of the output. Raises EOFError if nothing is left."""
        line = bytearray()
        while not line.endswith(b"\n") and (character := self._read(1)):
            line += character
            self._check_time()
        if not line:
            raise EOFError
        return bytes(line)

    def _wait_for(self, pipe: IO[bytes], event: int) -> None:
        """Wait until the pipe is ready, or for one tick."""
        self._check_time()
        poller = select.poll()
        poller.register(pipe, event)
        poller.poll(1000 * TICK)

    def _check_time(self) -> None:
        if self._watchdog.has_fired:
            raise TimeoutError

    def _heard(self) -> None:
        self._watchdog.allow(_SILENCE)

    def _pulse(self) -> None:
        with suppress(OSError, ValueError):
            while not self._watchdog.closed.wait(supervisor.SECONDS_BETWEEN_PULSES):
                self._send(PULSE, 0)


def _cause_of_failed_login(errors: str) -> str:
    """Pick the line of ssh's errors that names the cause, which is not always the last."""
    causes = [line for line in errors.splitlines() if _CAUSES.search(line)]
    return _last_line(causes[-1] if causes else errors) or "the connection was closed"


def _last_line(text: str) -> str:
    lines = text[-4096:].strip().splitlines()
    return lines[-1].strip().rstrip(".") if lines else ""


_NAME_A_PYTHON = "Install one, or name it after the host, as in ssh://host/~/venv/bin/python."
