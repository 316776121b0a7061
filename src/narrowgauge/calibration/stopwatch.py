"""Times candidates beside the float model until it is clear which are faster.

A wide interval is timed again at more length. Other work on the machine is worse than noise: it
stalls the threads of a model at every operator, so that one with many small operators loses even
if it is the faster one. On a busy machine the models are therefore compared on one thread, by the
time in which they really ran. That is evidence, but no proof of their speed on all threads.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from narrowgauge.execution.run_folder import Cache
from narrowgauge.measure.timing import FEWEST_ROUNDS, Ratio, TimingMethod, Timings

FLOAT, DEFAULT, CANDIDATE = "float", "default precision", "candidate"
"""The float model in f32, the same at the runtime's narrower default, and a lone candidate."""

Timer = Callable[[Sequence[str], TimingMethod], Timings]
"""Times the models of these names. For the CPU clock it loads them with one thread."""

_FURTHER_EFFORTS = (4, 12)


@dataclass(frozen=True)
class Speed:
    """One candidate's last timing beside the float model."""

    timings: Timings
    name: str = CANDIDATE

    @property
    def rival(self) -> str:
        """Return the name of the quickest way to run the float model."""
        rivals = (name for name in (FLOAT, DEFAULT) if name in self.timings)
        return min(rivals, key=lambda name: self.timings[name].median_ms)

    @property
    def ratio(self) -> Ratio:
        return self.timings.ratio(self.name, self.rival)

    @property
    def over_f32(self) -> Ratio:
        """Return the speed-up that a result gives, which is always over the f32 model."""
        return self.timings.ratio(self.name, FLOAT)

    @property
    def has_enough_rounds(self) -> bool:
        return len(self.timings[self.name].rounds) >= FEWEST_ROUNDS

    @property
    def is_proof(self) -> bool:
        """Say whether it settles that the candidate is faster, or that it is not."""
        return self.has_enough_rounds and not (self.timings.busy or self.ratio.in_doubt)


@dataclass
class Stopwatch:
    """Takes the timings of one calibration, and remembers whether any was disturbed."""

    rivals: Sequence[str]
    """The forms of the float model to beat: FLOAT, and DEFAULT where the runtime has a narrower
    one.
    """
    iterations: int | None
    is_on_cpu: bool
    """Whether the models run on the CPU. On another device, the CPU clock would miss their work."""
    was_disturbed: bool = False
    """Once set, nothing more is stored: a timing that looks quiet may be just too short to tell."""
    left_doubt: bool = False
    """Some candidate was neither shown to be faster than float, nor ruled out."""

    def speeds(
        self, timer: Timer, names: Sequence[str], seconds_each: float, most_seconds: float
    ) -> dict[str, Speed]:
        """Time the candidates beside the float model, and again those that stay in doubt."""
        deadline, speeds = time.monotonic() + most_seconds, dict[str, Speed]()
        for effort in (1, *(() if self.iterations else _FURTHER_EFFORTS)):
            started = time.monotonic()
            contestants = [*self.rivals, *names]
            timings = self.time(timer, contestants, effort * seconds_each, deadline - started)
            speeds |= {name: Speed(timings, name) for name in names}
            names = [name for name in names if speeds[name].ratio.in_doubt]
            if not names or 2 * time.monotonic() - started > deadline:
                break
        self.left_doubt |= not all(speed.is_proof for speed in speeds.values())
        return speeds

    def time(
        self, timer: Timer, names: Sequence[str], seconds_each: float, most_seconds: float
    ) -> Timings:
        """Time the models once, or a second time by the CPU clock if the machine was busy."""
        method = TimingMethod(seconds_each * len(names), self.iterations)
        deadline = time.monotonic() + most_seconds
        timings = timer(names, method._replace(most_seconds=most_seconds * 0.6))
        self.was_disturbed |= bool(timings.disturbances)
        if not (timings.busy and self.is_on_cpu):
            return timings
        left = max(deadline - time.monotonic(), 0)
        steadier = timer(names, method._replace(most_seconds=left, on_cpu_clock=True))
        disturbances = timings.disturbances
        return Timings({n: replace(t, disturbances=disturbances) for n, t in steadier.items()})

    def may_store(self, timings: Timings) -> bool:
        """Say whether a later run may take this timing for its own."""
        is_whole = all(len(timing.rounds) >= FEWEST_ROUNDS for timing in timings.values())
        return (is_whole or bool(self.iterations)) and not (self.was_disturbed or timings.noisy)

    def remembered(self, cache: Cache, measure: Callable[[], Timings]) -> Timings:
        """Return an earlier run's timing, or measure it now and store it if it was quiet."""
        if stored := cache.get("timings"):
            return Timings(stored)
        timings = measure()
        if self.may_store(timings):
            cache.put("timings", dict(timings))
        return timings

    def final_speed(
        self, cache: Cache, timer: Timer, seconds_each: float, most_seconds: float
    ) -> Speed:
        """Time a finalist. A busy machine gets a second chance, since the other work may end."""
        if stored := cache.get("timings"):
            return Speed(Timings(stored))
        started = time.monotonic()
        speed = self.speeds(timer, [CANDIDATE], seconds_each, most_seconds)[CANDIDATE]
        taken = time.monotonic() - started
        if speed.timings.busy and 1.5 * taken < most_seconds and not self.iterations:
            method = TimingMethod(seconds_each * (len(self.rivals) + 1), most_seconds=taken / 2)
            retry = Speed(timer([*self.rivals, CANDIDATE], method))
            speed = retry if retry.is_proof else speed
        if speed.is_proof and self.may_store(speed.timings):
            cache.put("timings", dict(speed.timings))
        return speed
