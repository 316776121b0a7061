"""The search's trials: Plans that are built, timed and scored on the search split."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from narrowgauge.calibration.agreement import errors_agree
from narrowgauge.calibration.runner import TrialRunner, speedups_of
from narrowgauge.errors import DataError, ModelError
from narrowgauge.execution.client import WorkerSession
from narrowgauge.execution.process import RuntimeLostError
from narrowgauge.measure.inference import Runnable
from narrowgauge.measure.output_error import mean_error
from narrowgauge.measure.paired import PairedSet, Scores
from narrowgauge.measure.timing import Ratio
from narrowgauge.platforms.table import Precision
from narrowgauge.progress import Progress
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.planner import Outline, Planner
from narrowgauge.quantize.work import counted_cost, total_work, work_shares
from narrowgauge.runtimes.contract import Kernel
from narrowgauge.search.candidates import PROXY_SAMPLES, TIE, Candidate
from narrowgauge.search.moves import Planning
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.trials import Assessment, Cost, LayerTimes, OutOfTimeError, TrialFailedError


class MeasuredTrials:
    """Holds the search samples and no others. Plans go by their digests."""

    def __init__(
        self,
        runner: TrialRunner,
        planning: Planning,
        samples: PairedSet,
        deadline: float,
        progress: Progress,
        largest_batch: int,
    ) -> None:
        self._runner = runner
        self._planning = planning
        self._samples = samples
        self._deadline = deadline
        self._progress = progress
        self._largest_batch = largest_batch
        self._scores: dict[str, Scores] = {}
        self._failures: dict[str, TrialFailedError] = {}
        self._loaded: dict[str, Runnable] = {}
        self._times: dict[Recipe | None, LayerTimes] = {}
        self._speedup: dict[Recipe, float] = {}
        self._assessed = 0
        self._differs: dict[object, bool] = {}
        """For each kind of Plan, whether a probe showed that it must be scored on the device."""
        self.note = progress.note

    def costs(self, recipes: Sequence[Recipe]) -> list[Cost | TrialFailedError]:
        is_timed = self._planning.planner.platform.is_this_machine
        speedups = self._speedups(recipes) if is_timed else [None] * len(recipes)
        return [
            each if isinstance(each, TrialFailedError) else self._cost(recipe, each)
            for recipe, each in zip(recipes, speedups, strict=True)
        ]

    def layer_times(self, recipe: Recipe | None) -> LayerTimes:
        if recipe not in self._times:
            if time.monotonic() > self._deadline:
                raise TrialFailedError("no time is left for a profile")
            runner, plan = self._runner, recipe and self._plan(recipe)
            with as_a_trial(runner):
                kernels = runner.timing_cache(plan and plan.digest()).once(
                    "profile", lambda: runner.profile(runner.build(plan) if plan else None)
                )
            times = _layer_times(kernels, self._planning.planner)
            if recipe in self._speedup and not runner.has_default_precision:
                # The machine's speed drifts between two profiles, and not in an interleaved timing.
                times = times.scaled_to(self.layer_times(None).total / self._speedup[recipe])
            self._times[recipe] = times
        return self._times[recipe]

    def error(self, recipe: Recipe, samples: int) -> float:
        scores = self._scored(self._plan(recipe), samples, lambda: None)
        return mean_error(scores.errors[:samples])

    def assess(self, recipe: Recipe, is_clear: Callable[[Assessment], bool]) -> Assessment:
        total, plan, count = len(self._samples), self._plan(recipe), PROXY_SAMPLES
        with self._progress.step(f"Scoring candidate {self._assessed + 1}", total) as advance:
            while True:
                scores = self._scored(plan, count, advance)
                found = Assessment(scores.error, scores.estimates(), scores.count)
                if scores.count == total or is_clear(found):
                    self._assessed += 1
                    return found
                count = 2 * scores.count

    def clearing_before(self, finalists: Iterable[Candidate]) -> Iterator[Candidate]:
        """The finalists, each with the search's last session out of memory."""
        for finalist in finalists:
            self._loaded.clear()
            yield finalist

    def _plan(self, recipe: Recipe) -> Plan:
        if self._planning.config(recipe).outline == Outline():
            return self._planning.plan(recipe)
        self._check_time()
        with as_a_trial(self._runner):  # the changed model has to run, to be observed
            return self._planning.plan(recipe)

    def _cost(self, recipe: Recipe, speedup: Ratio | None) -> Cost | TrialFailedError:
        runner, planner = self._runner, self._planning.planner
        compulsory = planner.platform.needs_integers
        try:
            size = self._size(recipe)
        except TrialFailedError as failure:
            return failure
        if size is not None:
            share = size / runner.float_size
            return Cost(share, compulsory or share * TIE < 1, speedup, size)
        if speedup is not None:
            self._speedup[recipe] = speedup.value
            return Cost(1 / speedup.value, compulsory or speedup.faster, speedup)
        own = self._planning.planner_for(recipe)
        share = counted_cost(own.network, own.place(self._planning.config(recipe)), own.statistics)
        share *= total_work(own.network, own.statistics) / total_work(
            planner.network, planner.statistics
        )
        return Cost(share, compulsory or share * TIE < 1)

    def _size(self, recipe: Recipe) -> int | None:
        """Under the size objective. A model that the device has no room for fails."""
        is_wanted, excess = self._planning.objective == "size", self._planning.excess
        if not (is_wanted or excess):
            return None
        plan = self._plan(recipe)
        with self._trial(plan.digest()):
            if excess and (over := excess(plan)):
                raise TrialFailedError(f"It needs {over}.")
            return self._runner.size(plan) if is_wanted else None

    def _speedups(self, recipes: Sequence[Recipe]) -> list[Ratio | TrialFailedError]:
        """Against the quickest way to run the float model."""
        self._check_time()
        made = [(plan.digest(), plan) for plan in map(self._planning.plan, recipes)]
        cache = self._runner.timing_cache([name for name, _ in made])
        ratios: dict[str, Ratio] = cache.get("timings") or {}
        if not ratios:
            ratios = self._timed(dict(made))
            if all(name in ratios for name, _ in made):  # a failure may not happen again
                cache.put("timings", ratios)
        return [self._failures.get(name) or ratios[name] for name, _ in made]

    def _timed(self, plans: Mapping[str, Plan]) -> dict[str, Ratio]:
        self._loaded.clear()
        with self._progress.step("Timing candidates", len(plans)) as advance:
            if len(plans) > 1:
                with suppress(ModelError, DataError):
                    return self._timed_together(plans, advance)
            # Alone, to find the one at fault, or because together they take too much memory.
            ratios: dict[str, Ratio] = {}
            for name, plan in plans.items():
                with suppress(TrialFailedError), self._trial(name):
                    ratios |= speedups_of(self._runner, {name: self._runner.load(plan)})
            return ratios

    def _timed_together(
        self, plans: Mapping[str, Plan], advance: Callable[[], None]
    ) -> dict[str, Ratio]:
        runner, sessions = self._runner, dict[str, WorkerSession]()
        try:
            for name in (each for each in plans if each not in self._failures):
                try:
                    sessions[name] = runner.load(plans[name])
                    sessions[name].run(runner.timed_inputs)
                except (ModelError, DataError) as cause:
                    if isinstance(cause, RuntimeLostError):
                        raise
                    sessions.pop(name, None)
                    self._failures[name] = TrialFailedError(str(cause))
                advance()
            return speedups_of(runner, sessions)
        finally:
            for session in sessions.values():
                session.client.unload(session)

    def _scored(self, plan: Plan, count: int, advance: Callable[[], None]) -> Scores:
        runner = self._runner
        kind = plan.activation_type, frozenset(each.precision for each in plan.layers.values())
        if runner.has_twin and kind not in self._differs:
            here, there = (
                mean_error(self._scored_beside(each, plan, PROXY_SAMPLES, lambda: None).errors)
                for each in (runner.reference, runner.deployed)
            )
            self._differs[kind] = not errors_agree(here, there)
            runner.scored_on_device |= self._differs[kind]
        beside = runner.deployed if self._differs.get(kind) else runner.reference
        return self._scored_beside(beside, plan, count, advance)

    def _scored_beside(
        self, beside: WorkerSession, plan: Plan, count: int, advance: Callable[[], None]
    ) -> Scores:
        runner, digest = self._runner, plan.digest()
        name = digest if beside is runner.reference else f"{digest} {runner.deployed_cache.key}"
        if name not in self._scores:
            # A scale that is found on each run spans the batch, so the largest is the worst.
            dynamic = any(each.precision is Precision.DYNAMIC for each in plan.layers.values())
            batch = self._largest_batch if dynamic else None
            self._scores[name] = self._samples.new_scores(name, batch)
        scores = self._scores[name]
        with self._trial(digest):
            self._samples.extend(scores, lambda: self._session(name, plan, beside), count, advance)
        return scores

    def _session(self, name: str, plan: Plan, beside: WorkerSession) -> Runnable:
        self._check_time()
        if name not in self._loaded:
            self._loaded.clear()
            self._loaded[name] = self._runner.for_samples(self._runner.load(plan, beside))
        return self._loaded[name]

    @contextmanager
    def _trial(self, digest: str) -> Iterator[None]:
        """A Plan that has failed is not tried again: a hang is slow to find."""
        if digest in self._failures:
            raise TrialFailedError(str(self._failures[digest]))
        try:
            with as_a_trial(self._runner):
                yield
        except TrialFailedError as failure:
            self._failures[digest] = TrialFailedError(str(failure))  # holding no frames
            raise

    def _check_time(self) -> None:
        # One candidate is always seen through, so that a budget leaves something.
        if self._assessed and time.monotonic() > self._deadline:
            raise OutOfTimeError


@contextmanager
def as_a_trial(
    runner: TrialRunner, blamed: tuple[type[Exception], ...] = (ModelError, DataError)
) -> Iterator[None]:
    """The float model has run these samples, so a failure now is the candidate's."""
    try:
        yield
    except blamed as cause:
        if isinstance(cause, RuntimeLostError):
            runner.losses.append(str(cause))
            logging.getLogger(__name__).warning("A candidate is left out: %s", cause)
        raise TrialFailedError(str(cause)) from cause


def layers_of(kernel: Kernel, network: Network) -> list[str]:
    """The layers whose work a kernel does."""
    return list(
        dict.fromkeys(network.owners[name] for name in kernel.layers if name in network.owners)
    )


def _layer_times(kernels: Sequence[Kernel], planner: Planner) -> LayerTimes:
    network, work = planner.network, work_shares(planner.network, planner.statistics)
    times: dict[str, float] = defaultdict(float)
    conversions = 0.0
    inside: dict[str, dict[str, float]] = defaultdict(dict)
    for layer in network.layers:
        if layer.body and work[layer.name]:
            inside[layer.body.callers[0]][layer.name] = work[layer.name]
    for kernel in kernels:
        names = layers_of(kernel, network)
        heavy = [name for name in names if work[name]] or names
        # Names within bodies need not be distinct in the float file, so there the work decides.
        shares = next((inside[e] for e in kernel.layers if e in inside), dict.fromkeys(heavy, 1.0))
        total = sum(shares.values())
        for name, share in shares.items():
            times[name] += kernel.milliseconds * share / total
        conversions += 0 if kernel.layers else kernel.milliseconds
    return LayerTimes(times, conversions)
