"""A Worker in a child process, where a crash or a hang becomes an error.

The child is a fresh interpreter that imports nothing of the user's, and only arrays pass to it.
"""

import math
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from narrowgauge.device.worker import ALIVE, FAILED, send
from narrowgauge.errors import RuntimeLostError
from narrowgauge.execution.watchdog import Watchdog

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "  # the parent decides on Ctrl-C
    "from narrowgauge.device.worker import serve; serve(sys.argv[1])"
)


def hung(runtime: str, patience: float) -> RuntimeLostError:
    """Return the error for a runtime that gave no answer."""
    return RuntimeLostError(
        f"{runtime} gave no answer for {patience:.0f} s and was stopped. "
        "If it was only slow, raise --candidate-timeout."
    )


def crashed(runtime: str, status: int, last_words: str = "") -> RuntimeLostError:
    """Return the error for a crash. `status` is the exit status, or minus the signal."""
    is_known = -status in signal.valid_signals()
    how = signal.strsignal(-status) if is_known else last_words or f"exit status {status}"
    memory = ", perhaps for want of memory" if status == -9 else ""
    return RuntimeLostError(f"{runtime} crashed ({how}){memory}.")


class WorkerProcess:
    def __init__(self, runtime: str) -> None:
        self._runtime = runtime
        self._child = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, runtime, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # it does no algebra in NumPy
            process_group=0 if os.name == "posix" else None,  # out of reach of Ctrl-C
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # and so on Windows
        )
        self._widen_pipes()
        self._watchdog = Watchdog(self._child.kill)

    @property
    def is_closed(self) -> bool:
        return self._watchdog.closed.is_set()

    def call(self, method: str, arguments: tuple[Any, ...], patience: float) -> Any:
        """Call a method of the Worker. `patience` is the seconds that may pass in silence."""
        assert self._child.stdout is not None
        try:
            status = ALIVE
            self._watchdog.allow(patience)
            send(self._child.stdin, (method, arguments))
            while status == ALIVE:
                status, answer = pickle.load(self._child.stdout)
                self._watchdog.allow(patience)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise self._lost(patience) from None
        except BaseException:  # after Ctrl-C, half a message may be in either pipe
            self.close()
            raise
        finally:
            self._watchdog.allow(math.inf)
        if status == FAILED:
            raise answer
        return answer

    def close(self) -> None:
        self._watchdog.closed.set()
        self._child.kill()
        self._child.wait()
        for pipe in filter(None, (self._child.stdin, self._child.stdout)):
            with suppress(OSError):
                pipe.close()

    def _lost(self, patience: float) -> RuntimeLostError:
        has_hung = self._watchdog.has_fired
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(5)  # for its own exit status
        self.close()
        if has_hung:
            return hung(self._runtime, patience)
        return crashed(self._runtime, self._child.returncode)

    def _widen_pipes(self) -> None:
        """Enlarge the pipes, so that an image passes in one write."""
        if sys.platform == "linux":
            import fcntl

            for pipe in filter(None, (self._child.stdin, self._child.stdout)):
                with suppress(OSError):
                    fcntl.fcntl(pipe.fileno(), fcntl.F_SETPIPE_SZ, 2**20)
