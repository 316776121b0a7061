"""What may have disturbed a timing on a device: other work, heat, or a weak power supply."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SYSTEM = Path("/sys")

_BUSY_CORES = 0.3
_SHORTEST = 0.25
"""Seconds. The kernel counts work in hundredths of one."""
_RASPBERRY_PI = {1: "its supply's voltage is too low", 2: "its clock is capped", 12: "it is hot"}
"""By the bits of get_throttled that tell of the present."""


@dataclass(frozen=True)
class Reading:
    seconds: float
    others: float
    """The CPU seconds of other processes, on the cores that this one may use."""
    throttlings: int

    @staticmethod
    def now() -> "Reading":
        others = 0.0
        with suppress(OSError):
            rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
            cores = {f"cpu{each}" for each in os.sched_getaffinity(0)}
            ticks = sum(int(each) for row in rows if row[0] in cores for each in row[1:4])
            others = ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
        counts = SYSTEM.glob("devices/system/cpu/cpu0/thermal_throttle/*_throttle_count")
        return Reading(time.monotonic(), others, sum(int(_text(each) or 0) for each in counts))


def disturbances(before: Reading) -> list[tuple[str, str]]:
    """Since `before`. Each is `busy` or `throttled`, with what shows it."""
    after, found = Reading.now(), []
    seconds = after.seconds - before.seconds
    if seconds > _SHORTEST and (cores := (after.others - before.others) / seconds) > _BUSY_CORES:
        found.append(("busy", f"other work took {cores:.1f} of its cores"))
    flags = _firmware_flags()
    reasons = [reason for bits, reason in _RASPBERRY_PI.items() if flags & bits]
    if after.throttlings > before.throttlings or _is_cooled_by_its_clock():
        reasons.append("it is hot")
    return found + [("throttled", " and ".join(dict.fromkeys(reasons)))] * bool(reasons)


def _firmware_flags() -> int:
    text = _text(SYSTEM / "devices/platform/soc/soc:firmware/get_throttled")
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        command = ["vcgencmd", "get_throttled"]  # newer Raspberry Pis have only this
        text = text or subprocess.run(command, capture_output=True, text=True, timeout=5).stdout
        return int(text.rpartition("=")[2], 16)
    return 0


def _is_cooled_by_its_clock() -> bool:
    return any(
        any(word in _text(each / "type").lower() for word in ("cpu", "processor"))
        and _text(each / "cur_state") not in ("", "0")
        for each in SYSTEM.glob("class/thermal/cooling_device*")
    )


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return ""
