"""A device's end of the link. It passes frames between the client and its worker processes.

It runs no model itself, so it can always tell the client of a worker's death, stop one that hangs,
and end them all when the client leaves or falls silent.
"""

import ctypes
import json
import math
import os
import platform
import select
import shutil
import signal
import socket
import struct
import sys
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

HEADER = struct.Struct("!BBdQ")
"""A frame's kind, its worker, the seconds that this may be silent, and the bytes to follow."""
PULSE, REQUEST, REPLY, ALIVE, ENDED, HELLO = range(6)
CHECKSUM = struct.Struct("!I")
"""The payload's CRC-32 ends each frame to the client, since other programs share that output."""

SECONDS_BETWEEN_PULSES = 2
SILENCE = 20
"""The client is taken to be gone after this many seconds of silence."""
PIECE = 2**20

_PR_SET_PDEATHSIG = 1


class _ClientGoneError(Exception):
    pass


def read_exactly(read: Callable[[int], bytes], count: int, advance: Callable[[], object]) -> bytes:
    """Read this many bytes, or raise EOFError."""
    pieces = []
    while count:
        pieces.append(read(min(count, PIECE)))
        if not pieces[-1]:
            raise EOFError
        count -= len(pieces[-1])
        advance()
    return b"".join(pieces)


class _Worker:
    """A forked worker process, with the socket to it."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        self.patience = self.deadline = math.inf
        self.is_busy = False
        self._scratch = None
        with suppress(OSError):  # a full disk is reported by whatever needs it
            self._scratch = tempfile.mkdtemp(prefix="narrowgauge-")
        self._process = os.fork()
        if not self._process:
            self._serve(theirs)
        theirs.close()

    def _serve(self, own: socket.socket) -> None:
        try:
            self.socket.close()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(2, 1)  # whatever a runtime prints must not mix with the frames
            for number in (signal.SIGALRM, signal.SIGHUP, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                with suppress(OSError):  # if memory runs out, this goes and sshd stays
                    Path("/proc/self/oom_score_adj").write_text("1000")
            tempfile.tempdir = self._scratch
            os.environ["OPENBLAS_NUM_THREADS"] = "1"  # it does no algebra in NumPy
            import_module("narrowgauge.device.agent").serve(own)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def expect_answer(self, patience: float) -> None:
        self.is_busy, self.patience = True, patience
        self.deadline = time.monotonic() + patience

    def fileno(self) -> int:
        return self.socket.fileno()

    def end(self) -> int:
        """Kill it, and return its exit status, or minus the signal that ended it."""
        os.kill(self._process, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self._process, 0)[1])
        self.socket.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
        return status


class _Supervisor:
    def __init__(self) -> None:
        self.workers: dict[int, _Worker] = {}
        self._last_pulse = 0.0

    def run(self) -> None:
        self._send(HELLO, 0, json.dumps(_system()).encode())
        while True:
            busy = {number: process for number, process in self.workers.items() if process.is_busy}
            ready = select.select([sys.stdin, *busy.values()], [], [], 1)[0]
            for number, worker in busy.items():
                if worker in ready:
                    self._from_worker(number, worker)
                elif time.monotonic() > worker.deadline:
                    self._report_end(number, "hung")
            if sys.stdin in ready:
                self._from_client()

    def _from_client(self) -> None:
        header = read_exactly(_read_input, HEADER.size, self._heard)
        kind, number, patience, size = HEADER.unpack(header)
        payload = read_exactly(_read_input, size, self._heard)
        if kind == ENDED and number in self.workers:
            self.workers.pop(number).end()
        elif kind in (REQUEST, REPLY):
            worker = self.workers[number] = self.workers.get(number) or _Worker()
            if select.select([worker], [], [], 0)[0]:  # only its end of file can be waiting
                return self._report_end(number, "idle")
            worker.expect_answer(patience)
            with suppress(OSError):  # its death is seen when its answer is read
                worker.socket.sendall(header)
                worker.socket.sendall(payload)
        return None

    def _from_worker(self, number: int, worker: _Worker) -> None:
        try:
            kind, _, _, size = HEADER.unpack(read_exactly(worker.socket.recv, HEADER.size, int))
            payload = read_exactly(worker.socket.recv, size, int)
        except (EOFError, OSError):
            return self._report_end(number, "crashed")
        if kind == ALIVE:
            return worker.expect_answer(worker.patience)
        worker.is_busy = False
        return self._send(kind, number, payload)

    def _report_end(self, number: int, how: str) -> None:
        self._send(ENDED, number, json.dumps([how, self.workers.pop(number).end()]).encode())

    def _heard(self) -> None:
        signal.alarm(SILENCE)
        if time.monotonic() - self._last_pulse > SECONDS_BETWEEN_PULSES / 2:
            self._last_pulse = time.monotonic()
            self._send(PULSE, 0, b"")

    def _send(self, kind: int, number: int, payload: bytes) -> None:
        header = HEADER.pack(kind, number, 0, len(payload))
        pieces = [header, payload, CHECKSUM.pack(zlib.crc32(payload))]
        if len(payload) <= PIECE // 8:  # in one write, another program cannot print in between
            pieces = [b"".join(pieces)]
        for piece in pieces:
            data = memoryview(piece)
            while data:
                data = data[os.write(1, data[: PIECE // 8]) :]
                if len(payload) > PIECE // 8:  # pulses wait while a long answer is being taken
                    signal.alarm(SILENCE)


def _read_input(count: int) -> bytes:
    return os.read(0, count)


def _system() -> dict[str, str]:
    return {
        "hostname": platform.node(),
        "architecture": platform.machine(),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()}",
        "cores": str(os.cpu_count() or 1),
        "lacks": "" if find_spec("numpy") else "numpy",
    }


def supervise() -> None:
    """Serve the client until the link ends, in whatever way."""

    def leave(*_: object) -> None:
        raise _ClientGoneError

    endings = (signal.SIGALRM, signal.SIGHUP, signal.SIGTERM)
    for number in endings:
        signal.signal(number, leave)
    supervisor = _Supervisor()
    try:
        with suppress(_ClientGoneError, EOFError, BrokenPipeError, ConnectionError):
            supervisor.run()
    finally:
        for number in endings:
            signal.signal(number, signal.SIG_IGN)
        for worker in supervisor.workers.values():
            worker.end()
