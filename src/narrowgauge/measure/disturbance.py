"""Detects what may have disturbed a timing: other work, heat, or a weak power supply.

Only Linux tells. Elsewhere a disturbance shows as a wide interval, if at all.
"""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SYSTEM = Path("/sys")
BUSY, THROTTLED = "busy", "throttled"
OWN_HELPERS: set[int] = set()
"""The processes that run models for this one, so that their work is not other work."""

_SHORTEST_SECONDS = 0.1
"""The kernel counts work in hundredths of a second, so a shorter span shows nothing."""
_FEWEST_BUSY_CORES = 0.3
_BUSY_SHARE_OF_CORES = 0.25
_BUSY_WAITING = 0.1
"""Less other work counts too, if it kept our threads waiting for this share of their own time."""
_HOT = "it is hot"
_RASPBERRY_PI_FLAGS = {1: "its supply's voltage is too low", 2: "its clock is capped", 8: _HOT}
_RASPBERRY_PI_THROTTLED = 4
"""The firmware sets this flag for low voltage as well as for heat."""


class Disturbance(NamedTuple):
    """One thing that slowed the machine during a timing."""

    kind: str
    """BUSY or THROTTLED."""
    evidence: str


class LoadReading(NamedTuple):
    """The machine's counters at one moment. All but `throttlings` are in seconds."""

    clock: float
    own_work: float
    other_work: float
    """The work of other processes and virtual machines, on the cores that this process may use."""
    waiting: float
    """The time that this process's threads waited for a free core."""
    throttlings: int


def read_load() -> LoadReading:
    """Read the machine's counters."""
    own_work, other_work = time.process_time(), 0.0
    with suppress(OSError):
        # After the program's name, the twelfth and thirteenth fields are user and system time.
        helpers = (_text(Path(f"/proc/{pid}/stat")).rpartition(")")[2] for pid in OWN_HELPERS)
        if helper_ticks := sum(int(n) for line in helpers for n in line.split()[11:13]):
            own_work += helper_ticks / os.sysconf("SC_CLK_TCK")
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
        cores = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        # The columns are user, nice, system and steal.
        ticks = sum(int(n) for row in rows if row[0] in cores for n in (*row[1:4], *row[8:9]))
        other_work = ticks / os.sysconf("SC_CLK_TCK") - own_work
    schedules = (_text(file).split() for file in Path("/proc/self/task").glob("*/schedstat"))
    waiting = sum(int(fields[1]) for fields in schedules if fields) / 1e9
    counters = SYSTEM.glob("devices/system/cpu/cpu0/thermal_throttle/*_throttle_count")
    throttlings = sum(int(_text(file) or 0) for file in counters)
    return LoadReading(time.monotonic(), own_work, other_work, waiting, throttlings)


def disturbances_since(before: LoadReading) -> tuple[Disturbance, ...]:
    """List what has slowed the machine since an earlier reading."""
    change = LoadReading._make(now - then for now, then in zip(read_load(), before))
    disturbances = []
    if _was_busy(change):
        cores = change.other_work / change.clock
        disturbances.append(Disturbance(BUSY, f"other work took {cores:.1f} of its cores"))
    if causes := _causes_of_throttling(change.throttlings):
        disturbances.append(Disturbance(THROTTLED, " and ".join(causes)))
    return tuple(disturbances)


def _was_busy(change: LoadReading) -> bool:
    if change.clock < _SHORTEST_SECONDS or change.other_work < _FEWEST_BUSY_CORES * change.clock:
        return False
    share_of_cores = change.other_work / change.clock / len(os.sched_getaffinity(0))
    return share_of_cores > _BUSY_SHARE_OF_CORES or change.waiting > _BUSY_WAITING * change.own_work


def _causes_of_throttling(new_throttlings: int) -> list[str]:
    flags = _firmware_flags()
    causes = [cause for flag, cause in _RASPBERRY_PI_FLAGS.items() if flags & flag]
    if _HOT not in causes and (new_throttlings > 0 or _is_cooled_by_its_clock()):
        causes.append(_HOT)
    if flags & _RASPBERRY_PI_THROTTLED and not causes:
        causes.append("its firmware slows it down")
    return causes


def _firmware_flags() -> int:
    """Return a Raspberry Pi's `get_throttled` flags, or 0 on any other machine."""
    text = _text(SYSTEM / "devices/platform/soc/soc:firmware/get_throttled")
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        command = ["vcgencmd", "get_throttled"]  # newer Raspberry Pis have only this
        text = text or subprocess.run(command, capture_output=True, text=True, timeout=5).stdout
        return int(text.rpartition("=")[2], 16)
    return 0


def _is_cooled_by_its_clock() -> bool:
    return any(
        any(word in _text(device / "type").lower() for word in ("cpu", "processor"))
        and _text(device / "cur_state") not in ("", "0")
        for device in SYSTEM.glob("class/thermal/cooling_device*")
    )


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return ""
