"""The search's trials: Plans that are built, timed and scored on the search split."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from narrowgauge.calibration.budget import Budget
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.calibration.workbench.run_off import speedups_of
from narrowgauge.errors import DataError, ModelError, RuntimeLostError
from narrowgauge.execution.agreement import errors_agree
from narrowgauge.execution.client import WorkerSession
from narrowgauge.measure.checks import Check, room_for_error
from narrowgauge.measure.inference import Runnable
from narrowgauge.measure.output_error import mean_error
from narrowgauge.measure.paired import PairedSet, ResumableScores
from narrowgauge.measure.probes import Probes
from narrowgauge.measure.timing import Ratio
from narrowgauge.platforms.table import Precision
from narrowgauge.progress import Progress
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.planner import Planner
from narrowgauge.quantize.work import counted_cost, total_work, work_shares
from narrowgauge.runtimes.contract import Kernel
from narrowgauge.search.candidates import PROXY_SAMPLES, TIE, is_clearly_over
from narrowgauge.search.planning import Planning
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.trials import Assessment, Cost, LayerTimes, OutOfTimeError, TrialFailedError

_RUINED = 1.0
"""This error, with as much noise as signal, stands for a check in which the model does not run."""
_MOST_EXCESS, _EXCESS_OF_A_LOST_CLASS = 1e4, 4.0


class MeasuredTrials:
    """The Trials of a model file. It holds the search samples and no others."""

    def __init__(
        self,
        workbench: Workbench,
        planning: Planning,
        samples: PairedSet,
        limits: Sequence[float],
        probes: Probes,
        budget: Budget,
        progress: Progress,
        largest_batch: int,
    ) -> None:
        self._workbench = workbench
        self._planning = planning
        self._samples = samples
        self._limits = limits
        self._probes = probes
        self._budget = budget
        self._step_started, self._longest_step = time.monotonic(), 0.0
        self._has_failed_a_check = False
        self._may_store = False
        """Whether the last timings were quiet and clear enough for a later run to reuse."""
        self._progress = progress
        self._largest_batch = largest_batch
        self._scores: dict[str, ResumableScores] = {}
        self._failures: dict[str, TrialFailedError] = {}
        self._loaded: dict[str, WorkerSession] = {}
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
            speedup if isinstance(speedup, TrialFailedError) else self._cost(recipe, speedup)
            for recipe, speedup in zip(recipes, speedups, strict=True)
        ]

    def layer_times(self, recipe: Recipe | None) -> LayerTimes:
        if recipe not in self._times:
            if self._budget.left_to_search < self._longest_step:
                raise TrialFailedError("no time is left for a profile")
            workbench, plan = self._workbench, recipe and self._plan(recipe)
            cache = workbench.timing_cache(plan and plan.digest())
            if (kernels := cache.get("profile")) is None:
                with as_a_trial(workbench):
                    kernels = workbench.profile(workbench.build(plan) if plan else None)
                if not workbench.stopwatch.was_disturbed:
                    cache.put("profile", kernels)
            times = _layer_times(kernels, self._planning.planner)
            if recipe in self._speedup:
                # The machine's speed drifts between two profiles, and not in an interleaved timing.
                times = times.scaled_to(self.layer_times(None).total / self._speedup[recipe])
            self._times[recipe] = times
        return self._times[recipe]

    def error(self, recipe: Recipe, samples: int) -> float:
        plan = self._plan(recipe)
        error = mean_error(self._scored(plan, samples, lambda: None).errors[:samples])
        if not self._has_failed_a_check:
            return error
        # Once a check has failed, its error counts too, so that the layers at fault show up.
        return max([error, *(min(check.error, _RUINED) for check in self._checks(plan))])

    def assess(self, recipe: Recipe, is_clear: Callable[[Assessment], bool]) -> Assessment:
        total, plan, count = len(self._samples), self._plan(recipe), PROXY_SAMPLES
        with self._progress.step(f"Scoring candidate {self._assessed + 1}", total) as advance:
            while True:
                scores = self._scored(plan, count, advance)
                assessment = Assessment(scores.error, scores.estimates(), scores.count)
                is_late = self._assessed and self._budget.left_to_search < 0
                if scores.count == total or is_clear(assessment) or is_late:
                    break
                count = 2 * scores.count
            if not is_clearly_over(assessment, self._limits):
                assessment = self._with_checks(assessment, plan, scores)
        self._assessed += 1
        return assessment

    def release(self) -> None:
        """Free the memory of the last candidate that was scored."""
        self._loaded.clear()

    def _with_checks(
        self, assessment: Assessment, plan: Plan, scores: ResumableScores
    ) -> Assessment:
        """Add what the holdout would turn it down for, so that the search can avoid that."""
        drops = (estimate.value for estimate in assessment.estimates)
        room, checks = room_for_error(scores.metrics, drops, self._limits), self._checks(plan)
        excess = max((check.excess(room) for check in checks), default=0.0)
        if excess > 1:
            self._has_failed_a_check = True
            error = max(assessment.error, *(min(check.error, _RUINED) for check in checks))
            return replace(assessment, error=error, excess=min(excess, _MOST_EXCESS))
        if self._samples.gate.lost_class(scores, self._limits):
            return replace(assessment, excess=_EXCESS_OF_A_LOST_CLASS)
        return assessment

    def _checks(self, plan: Plan) -> list[Check]:
        workbench, digest = self._workbench, plan.digest()

        def run() -> list[Check]:
            return self._probes.checks(lambda: self._session(digest, plan, workbench.reference))

        with self._trial(digest):
            return workbench.cache.within(digest, self._probes.key).once("checks", run)

    def _plan(self, recipe: Recipe) -> Plan:
        self._check_time()
        if not self._planning.config(recipe).outline:
            return self._planning.plan(recipe)
        with as_a_trial(self._workbench):  # the changed model has to run, to be observed
            return self._planning.plan(recipe)

    def _cost(self, recipe: Recipe, speedup: Ratio | None) -> Cost | TrialFailedError:
        """Return the size, the measured time or, for another platform, the counted work."""
        workbench, planner = self._workbench, self._planning.planner
        compulsory = planner.platform.needs_integers
        try:
            size = self._size(recipe)
        except TrialFailedError as failure:
            return failure
        if size is not None:
            share = size / workbench.float_size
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
        """Return the size if that is the objective.

        Fail a model that the device has no room for.
        """
        is_wanted, excess = self._planning.objective == "size", self._planning.excess
        if not (is_wanted or excess):
            return None
        plan = self._plan(recipe)
        with self._trial(plan.digest()):
            if excess and (over := excess(plan)):
                raise TrialFailedError(f"It needs {over}.")
            return self._workbench.size(plan) if is_wanted else None

    def _speedups(self, recipes: Sequence[Recipe]) -> list[Ratio | TrialFailedError]:
        """Return each Recipe's speed-up over the quickest way to run the float model."""
        self._check_time()
        made = [(plan.digest(), plan) for plan in map(self._planning.plan, recipes)]
        cache = self._workbench.timing_cache([name for name, _ in made])
        ratios: dict[str, Ratio] = cache.get("timings") or {}
        if not ratios:
            ratios = self._timed(dict(made))
            # A failure may not happen again.
            if self._may_store and all(name in ratios for name, _ in made):
                cache.put("timings", ratios)
        return [self._failures.get(name) or ratios[name] for name, _ in made]

    def _timed(self, plans: Mapping[str, Plan]) -> dict[str, Ratio]:
        """Time these Plans together or, if that fails, one at a time."""
        self._loaded.clear()
        self._may_store = True
        with self._progress.step("Timing candidates", len(plans)) as advance:
            if len(plans) > 1:
                with suppress(ModelError, DataError):
                    return self._timed_together(plans, advance)
            # Timing them alone finds the one at fault, and takes less memory.
            ratios: dict[str, Ratio] = {}
            for name, plan in plans.items():
                with suppress(TrialFailedError), self._trial(name):
                    ratios |= self._speedups_of({name: self._workbench.load(plan)})
            return ratios

    def _timed_together(
        self, plans: Mapping[str, Plan], advance: Callable[[], None]
    ) -> dict[str, Ratio]:
        workbench, sessions = self._workbench, dict[str, WorkerSession]()
        try:
            for name in (plan for plan in plans if plan not in self._failures):
                if sessions and self._budget.left_to_search < 2 * workbench.seconds_to_build:
                    self._failures[name] = TrialFailedError("The time budget left no room for it.")
                    continue
                try:
                    sessions[name] = workbench.load(plans[name])
                    sessions[name].run(workbench.timed_inputs)
                except (ModelError, DataError) as cause:
                    if isinstance(cause, RuntimeLostError):
                        raise
                    sessions.pop(name, None)
                    self._failures[name] = TrialFailedError(str(cause))
                advance()
            return self._speedups_of(sessions)
        finally:
            for session in sessions.values():
                session.client.unload(session)

    def _speedups_of(self, sessions: Mapping[str, WorkerSession]) -> dict[str, Ratio]:
        most_seconds = max(min(self._budget.share(0.12), self._budget.left_to_search), 1.0)
        ratios, may_store = speedups_of(self._workbench, sessions, most_seconds)
        self._may_store &= may_store
        return ratios

    def _scored(self, plan: Plan, count: int, advance: Callable[[], None]) -> ResumableScores:
        """Score a Plan locally, or on the device if their errors differ for its kind."""
        workbench = self._workbench
        kind = plan.activation_type, frozenset(layer.precision for layer in plan.layers.values())
        if workbench.has_replica and kind not in self._differs:
            here, there = (
                mean_error(
                    self._scored_beside(beside_session, plan, PROXY_SAMPLES, lambda: None).errors
                )
                for beside_session in (workbench.reference, workbench.deployed)
            )
            self._differs[kind] = not errors_agree(here, there)
            workbench.scored_on_device |= self._differs[kind]
        beside = workbench.deployed if self._differs.get(kind) else workbench.reference
        return self._scored_beside(beside, plan, count, advance)

    def _scored_beside(
        self, beside: WorkerSession, plan: Plan, count: int, advance: Callable[[], None]
    ) -> ResumableScores:
        """Extend the Plan's scores to `count` samples, on the machine of this session."""
        workbench, digest = self._workbench, plan.digest()
        name = (
            digest if beside is workbench.reference else f"{digest} {workbench.deployed_cache.key}"
        )
        if name not in self._scores:
            # A scale that is found on each run spans the batch, so the largest is the worst.
            dynamic = any(layer.precision is Precision.DYNAMIC for layer in plan.layers.values())
            batch = self._largest_batch if dynamic else None
            self._scores[name] = self._samples.new_scores(name, batch)
        scores = self._scores[name]

        def session() -> Runnable:
            self._check_time()
            return workbench.for_samples(self._session(name, plan, beside))

        with self._trial(digest):
            self._samples.extend(scores, session, count, advance)
        return scores

    def _session(self, name: str, plan: Plan, beside: WorkerSession) -> WorkerSession:
        if name not in self._loaded:
            self._loaded.clear()
            # A plan with no integer layer probes a structural move, whose error alone is wanted.
            self._loaded[name] = self._workbench.load(plan, beside, in_f32=not plan.layers)
        return self._loaded[name]

    @contextmanager
    def _trial(self, digest: str) -> Iterator[None]:
        """Run a trial, and remember its failure so that a hang is not waited for twice."""
        if digest in self._failures:
            raise TrialFailedError(str(self._failures[digest]))
        try:
            with as_a_trial(self._workbench):
                yield
        except TrialFailedError as failure:
            self._failures[digest] = TrialFailedError(str(failure))  # holding no frames
            raise

    def _check_time(self) -> None:
        """Stop the search if a step as long as the longest so far would end too late."""
        now = time.monotonic()
        self._longest_step = max(0.8 * self._longest_step, now - self._step_started)
        self._step_started = now
        self._budget.seconds_to_deliver = seconds_to_deliver(self._workbench)
        # One candidate is always seen through, so that a budget leaves something.
        if self._assessed and self._budget.left_to_search < self._longest_step:
            raise OutOfTimeError


def seconds_to_deliver(workbench: Workbench) -> float:
    """Estimate the time to profile the winner and write it, which both take about a build's."""
    return 3 * workbench.seconds_to_build


@contextmanager
def as_a_trial(
    workbench: Workbench, blamed: tuple[type[Exception], ...] = (ModelError, DataError)
) -> Iterator[None]:
    """Blame any failure on the candidate, since the float model has run the same samples."""
    try:
        yield
    except blamed as cause:
        if isinstance(cause, RuntimeLostError):
            workbench.losses.append(str(cause))
            logging.getLogger(__name__).warning("A candidate is left out: %s", cause)
        raise TrialFailedError(str(cause)) from cause


def layers_of(kernel: Kernel, network: Network) -> list[str]:
    """List the layers whose work a kernel does."""
    return list(
        dict.fromkeys(network.owners[name] for name in kernel.layers if name in network.owners)
    )


def _layer_times(kernels: Sequence[Kernel], planner: Planner) -> LayerTimes:
    """Share each kernel's time among its layers. A kernel without a layer is a conversion."""
    network, work = planner.network, work_shares(planner.network, planner.statistics)
    times: dict[str, float] = defaultdict(float)
    conversions = 0.0
    inside: dict[str, dict[str, float]] = defaultdict(dict)
    for layer in network.layers:
        if layer.subgraph and work[layer.name]:
            inside[layer.subgraph.callers[0]][layer.name] = work[layer.name]
    for kernel in kernels:
        names = layers_of(kernel, network)
        heavy = [name for name in names if work[name]] or names
        # Names in subgraphs need not be distinct in the float file, so there the work decides.
        shares = next(
            (inside[caller] for caller in kernel.layers if caller in inside),
            dict.fromkeys(heavy, 1.0),
        )
        total = sum(shares.values())
        for name, share in shares.items():
            times[name] += kernel.milliseconds * share / total
        conversions += 0 if kernel.layers else kernel.milliseconds
    return LayerTimes(times, conversions)
