"""The client's end of the link: the system's `ssh`, and the frames that pass through it."""

import json
import math
import re
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from narrowgauge.errors import OptionError
from narrowgauge.execution.remote import supervisor
from narrowgauge.execution.remote.address import Address
from narrowgauge.execution.remote.supervisor import HEADER, HELLO, PULSE, read_exactly

OLDEST_PYTHON = 3, 9
SENT = """
    __init__ errors files graph/* tuning/hints platforms/cpu data/samples data/shapes data/decoding
    data/passages measure/timing measure/inference measure/outputs measure/generation
    measure/divergence measure/padded_batch
    runtimes/* runtimes/litert/* runtimes/openvino/*
    runtimes/onnxruntime/__init__ runtimes/onnxruntime/adapter runtimes/onnxruntime/providers
    execution/worker execution/generators execution/plain_data execution/timed_work
    execution/remote/agent measure/disturbance execution/remote/importer execution/remote/store
    execution/remote/supervisor execution/remote/wire benchmarking/cold_start
    benchmarking/generative
"""
"""The modules that run on a device. They import nothing there but NumPy and the runtime."""

# The command is always the same. The interpreter's name and the program follow as its input.
_COMMAND = """sh -c 'read -r python && read -r start && exec "$python" -c "$start"'"""
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); import json, signal; signal.alarm(60); "
    "sys.stdout.write('narrowgauge on Python %d.%d\\n' % sys.version_info[:2]); "
    "sys.stdout.flush(); sent = json.loads(sys.stdin.readline()); "
    "exec(sent['narrowgauge.execution.remote.importer']); start(sent)"
)
_GREETING = re.compile(rb"narrowgauge on Python (\d+)\.(\d+)$")
_OPTIONS = ("-T", "-x", "-a", "-o", "ClearAllForwardings=yes", "-o", "RemoteCommand=none")
_SILENCE = supervisor.SILENCE + 10
"""By then the device has given up too, and its memory is free for the next connection."""
_NO_PYTHON = (126, 127)
_REFUSED = "Permission denied|Host key verification failed"
_TICK = 0.25


class LinkError(OptionError):
    """The device cannot be reached or used. No candidate is to blame."""


class UnreachableError(LinkError):
    """It may be reached later."""


class DroppedError(Exception):
    """The link has ended or fallen silent."""


class Link:
    def __init__(self, address: Address, seconds: float) -> None:
        """`seconds` is the time for logging in."""
        self._address, self._lock = address, threading.Lock()
        self._said = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            # It stays in the terminal's process group, so that it can ask for a password.
            self._ssh: Any = subprocess.Popen(
                ["ssh", *_OPTIONS, *address.ssh_arguments, _COMMAND],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._said,
            )
        except OSError as cause:
            self._said.close()
            raise LinkError(
                f"--on needs the program ssh, which does not start ({cause.strerror}). "
                "Install the OpenSSH client."
            ) from cause
        self._closed, self._seconds_left = threading.Event(), seconds
        threading.Thread(target=self._watch, name="narrowgauge-watch", daemon=True).start()
        try:
            self.system = self._started()
        except (OSError, EOFError, ValueError):
            raise self._why_not_started() from None
        except BaseException:
            self.close(gently=False)
            raise
        self._seconds_left = math.inf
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
            self._seconds_left = math.inf

    def end_worker(self, worker: int) -> None:
        with suppress(OSError):
            self._send(supervisor.ENDED, worker)

    def last_words(self) -> str:
        """Of ssh, or of the program on the device."""
        self._said.seek(0)
        lines = self._said.read()[-4096:].decode(errors="replace").strip().splitlines()
        return lines[-1].strip().rstrip(".") if lines else ""

    def close(self, gently: bool = True) -> None:
        """Gently, it waits for the device to end its processes."""
        self._closed.set()
        if gently and self._lock.acquire(timeout=1):
            with suppress(OSError, subprocess.TimeoutExpired):
                self._ssh.stdin.close()
                self._ssh.wait(5)
            self._lock.release()
        self._ssh.kill()
        self._ssh.wait()
        for file in (self._ssh.stdin, self._ssh.stdout, self._said):
            with suppress(OSError):
                file.close()

    def _started(self) -> dict[str, str]:
        self._write(f"{self._address.python}\n{_START}\n".encode(errors="surrogateescape"))
        # A shell's start-up files may have printed something first.
        greetings = map(_GREETING.search, iter(self._ssh.stdout.readline, b""))
        if not (greeting := next(filter(None, greetings), None)):
            raise EOFError
        if (version := (int(greeting[1]), int(greeting[2]))) < OLDEST_PYTHON:
            raise LinkError(
                f"{self._address} has Python {version[0]}.{version[1]}, and needs "
                f"{OLDEST_PYTHON[0]}.{OLDEST_PYTHON[1]} or later. {_NAME_A_PYTHON}"
            )
        self._write(_program(), self._heard)
        kind, payload = self._receive()
        if kind != HELLO:
            raise EOFError
        return {str(key): str(value) for key, value in json.loads(payload).items()}

    def _why_not_started(self) -> LinkError:
        with suppress(subprocess.TimeoutExpired):
            self._ssh.wait(2)  # for its own exit status
        status, said = self._ssh.returncode, self.last_words() or "it gave no answer"
        self.close(gently=False)
        if status in _NO_PYTHON:
            return LinkError(f"{self._address} cannot start Python ({said}). {_NAME_A_PYTHON}")
        command = " ".join(("ssh", *filter("--".__ne__, self._address.ssh_arguments)))
        kind = LinkError if re.search(_REFUSED, said) else UnreachableError
        return kind(f"Cannot connect to {self._address}: {said}. Check that `{command}` logs in.")

    def _send(
        self, kind: int, worker: int, pieces: Sequence[memoryview] = (), patience: float = 0
    ) -> None:
        with self._lock:
            self._write(HEADER.pack(kind, worker, patience, sum(map(len, pieces))))
            for piece in pieces:
                self._write(piece, self._heard)

    def _write(self, data: bytes | memoryview, advance: Any = int) -> None:
        left = memoryview(data)
        while left:
            left = left[self._ssh.stdin.write(left[: supervisor.PIECE // 8]) :]
            advance()

    def _receive(self) -> tuple[int, bytes]:
        read, kind = self._ssh.stdout.read, PULSE
        while kind == PULSE:
            kind, _, _, size = HEADER.unpack(read_exactly(read, HEADER.size, self._heard))
        return kind, read_exactly(read, size, self._heard)

    def _heard(self) -> None:
        self._seconds_left = _SILENCE

    def _watch(self) -> None:
        # Ticks are counted instead of reading a clock, so that a suspended job has lost no link.
        while not self._closed.wait(_TICK):
            self._seconds_left -= _TICK
            if self._seconds_left < 0:
                self._ssh.kill()

    def _pulse(self) -> None:
        with suppress(OSError, ValueError):
            while not self._closed.wait(supervisor.SECONDS_BETWEEN_PULSES):
                self._send(PULSE, 0)


_NAME_A_PYTHON = "Install one, or name it after the host, as in ssh://host/~/venv/bin/python."


@cache
def sources() -> dict[str, str]:
    """Of the modules that are sent, by their names."""
    root = Path(__file__).parents[2]
    files = (file for pattern in SENT.split() for file in root.glob(f"{pattern}.py"))
    return {
        ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): (
            file.read_text("utf-8")
        )
        for file in files
    }


def _program() -> bytes:
    return json.dumps(sources()).encode() + b"\n"
