"""Stops a process that has been silent for too long."""

import math
import threading
from collections.abc import Callable

TICK = 0.25
"""The seconds between two looks."""


class Watchdog:
    """Calls `stop` on a thread of its own once the allowed time is up.

    It counts ticks instead of reading a clock, so a job that was suspended has not timed out.
    """

    def __init__(self, stop: Callable[[], object], seconds: float = math.inf) -> None:
        self.has_fired = False
        self.closed = threading.Event()
        self._stop, self._seconds_left = stop, seconds
        threading.Thread(target=self._watch, name="narrowgauge-watch", daemon=True).start()

    def allow(self, seconds: float) -> None:
        """Start counting again from this many seconds. Infinity lets it rest."""
        self._seconds_left = seconds

    def _watch(self) -> None:
        while not self.closed.wait(TICK):
            self._seconds_left -= TICK
            if self._seconds_left < 0:
                self.has_fired = True
                self._stop()
