"""The course of one calibration, from an opened model and its samples to a verdict."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial

from narrowgauge.calibration import cache_keys, device, figures, messages
from narrowgauge.calibration.destination import Destination
from narrowgauge.calibration.frontier import frontier
from narrowgauge.calibration.holdout import Checked, HoldoutValidator
from narrowgauge.calibration.observing import GROUP
from narrowgauge.calibration.outcome import Outcome
from narrowgauge.calibration.restructuring import prune
from narrowgauge.calibration.restructuring.merge_tokens import MergeTokens
from narrowgauge.calibration.restructuring.resize import Resize
from narrowgauge.calibration.restructuring.restructurer import Restructurer, StructuralMove
from narrowgauge.calibration.runner import TrialRunner
from narrowgauge.calibration.trials import MeasuredTrials
from narrowgauge.calibration.workload import Workload
from narrowgauge.data.samples import Stream
from narrowgauge.errors import OptionError
from narrowgauge.measure.gate import Gate
from narrowgauge.measure.inference import infer
from narrowgauge.measure.metric import Preview
from narrowgauge.measure.open_axes import Coverage, timed_batch
from narrowgauge.measure.output_error import OutputError
from narrowgauge.measure.paired import PairedSet
from narrowgauge.options.metrics import PREVIEW
from narrowgauge.options.request import Request
from narrowgauge.platforms.table import Platform
from narrowgauge.progress import Progress
from narrowgauge.quantize.exclusions import excluded_layers
from narrowgauge.report.calibration import CalibrationResult, Verdict
from narrowgauge.search.candidates import Candidate, load
from narrowgauge.search.fallback import Fallback, safeguarded
from narrowgauge.search.moves import Move, Planning
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.recovery import Recovery
from narrowgauge.search.search import FIRST_ALPHA, Search, Settings

MOVES: list[type[Move]] = [Recovery, Fallback]
ON_REQUEST: list[type[StructuralMove]] = [prune.Prune, MergeTokens, Resize]
"""Those that --allow names."""

_ROOM = 0.5
"""With no more of its limits spent, a model could do less work."""
_PACED = 4


class Calibration:
    def __init__(
        self,
        name: str,
        request: Request,
        platform: Platform,
        runner: TrialRunner,
        workload: Workload,
        destination: Destination,
        progress: Progress,
        started: float,
    ) -> None:
        self._request = request
        self._platform = platform
        self._runner = runner
        self._workload = workload
        self._destination = destination
        self._progress = progress
        self._started = started
        self._budget = request.time_budget or math.inf
        _check_stream(workload.calibration.load(0).stream, runner, request)
        self._excluded = excluded_layers(
            runner.source.network, request.exclude, request.exclude_types, runner.original
        )
        wanted = (
            prune.samples_wanted(runner, workload.calibration) if "prune" in request.allow else 0
        )
        self._split = workload.divide(request.search, request.seed, wanted)
        self.outcome = Outcome(name, request, runner, workload, self._split, destination, started)

    def unchecked(self) -> CalibrationResult:
        """The platform's first Plan, as it comes."""
        samples = self._workload.calibration
        if samples.labelled:  # labels cost little here, and catch wrong preprocessing
            seen = list(
                infer(self._runner.reference, samples.read(self._split.calibration[:PREVIEW]))
            )
            gate = self._workload.gate_for(seen)
            gate.check_plausible(
                [[m.observe(e, out, out) for e, out in seen] for m in gate.metrics]
            )
            del seen
        planning = self._planning()
        if not (schemes := planning.planner.schemes(self._request.objective)):
            return self.outcome.result("keep-float", planning, None)
        first = Checked(Candidate(safeguarded(planning, Recipe(schemes[0]))))
        return self.outcome.result("unchecked", planning, first)

    def searched(self) -> CalibrationResult:
        request, runner, samples = self._request, self._runner, self._workload.checking
        with ExitStack() as stack:
            start = time.monotonic()
            preview = list(infer(runner.reference, samples.read(self._split.search[:PREVIEW])))
            seconds_each = (time.monotonic() - start) / len(preview)
            if runner.has_twin and request.time_budget:  # the holdout goes at the device's pace
                few, start = [each for each, _ in preview[:_PACED]], time.monotonic()
                list(infer(runner.deployed, few))
                seconds_each = (time.monotonic() - start) / len(few)
            gate = self._workload.gate_for(preview)
            search_split, holdout = (
                stack.enter_context(closing(each)) for each in self._paired(gate, preview)
            )
            timed = timed_batch(runner.timed_inputs)
            coverage = Coverage.of(
                runner.reference, [s for s, _ in preview], request.batch_size, timed
            )
            del preview
            limits = gate.limits(request.threshold)
            self.outcome.remarks += [*gate.notes, *[messages.LEAKS] * self._split.leaks]
            ceiling = math.inf if self._platform.needs_integers else 1.0
            settings = Settings(limits, request.strict, ceiling)
            options = request.as_recorded(), limits, [metric.name for metric in gate.metrics]
            asked = *options, *filter(None, [runner.machine.address])
            record = self.outcome.holdout = cache_keys.HoldoutRecord(
                runner.cache.folder, runner.model_sha256, cache_keys.identities(samples), asked
            )
            self._score_float(search_split, limits)
            deadline = self._started + self._budget
            # Kept back: both models on the holdout and the final timing, but never most of it.
            reserve = min(1.8 * seconds_each * len(holdout) + 5, self._budget / 2)
            planning = self._planning(gate.error, deadline - reserve)
            batch = max(coverage.batches, default=request.batch_size or 1)
            trials = MeasuredTrials(
                runner, planning, search_split, deadline - reserve, self._progress, batch
            )
            plain = [Recipe(each) for each in planning.planner.schemes(request.objective)]
            starts = [*plain, *(safeguarded(planning, each) for each in plain)]
            self._heed_limits(planning, plain)
            search = Search(starts, planning.moves, trials, settings)
            validator = HoldoutValidator(
                runner,
                planning,
                holdout,
                coverage,
                settings,
                deadline,
                self._progress,
                record.note_use,
                search.candidates.note_failure,
            )
            try:
                return self._decided(search, trials, validator)
            except KeyboardInterrupt:
                best = search.best_so_far(validator.rejected)
                if best is None:
                    raise
                unchecked = Checked(best)
                return self.outcome.result(
                    "unchecked", planning, unchecked, search, interrupted=True
                )

    def _heed_limits(self, planning: Planning, plain: Sequence[Recipe]) -> None:
        """Where even 8 bits do not fit, the result is to say what the threshold would need."""
        request, self._limits = self._request, device.Limits(self._runner, self._request)
        if (request.ram_limit or request.flash_limit) and plain:
            fits = not self._limits.excess(planning.plan(plain[0]))
            planning.excess = self._limits.excess if fits else None
            self.outcome.remarks += [messages.NEVER_FITS] * (not fits)

    def _decided(
        self, search: Search, trials: MeasuredTrials, validator: HoldoutValidator
    ) -> CalibrationResult:
        planning = validator.planning
        finalists: Iterable[Candidate] = trials.clearing_before(search.finalists())
        exported = []
        if folder := self._request.export_finalists:
            finalists = list(finalists)
            for number, finalist in enumerate(finalists, start=1):
                destination = self._destination.marked(f"finalist{number}", folder)
                plan = planning.plan(finalist.recipe)
                destination.write(self._runner.source_for(plan.structure), plan)
                exported.append(destination.model)
        checked = validator.first_to_pass(finalists, search.alphas)
        if checked is None and (closest := search.closest()):
            # The search's estimate errs high for some models, so the holdout has the last word.
            # So has the last timing, where the first one left a lead in doubt.
            is_timed = planning.objective == "latency" and closest.cost.speedup
            may_win = closest.cost.beats_float or is_timed
            checked = validator.check(closest, FIRST_ALPHA if may_win else None)
        if checked and checked.candidate.failure:
            checked = None
        failed: Verdict = "missed" if self._platform.integers_only and checked else "keep-float"
        verdict = (checked and checked.verdict) or failed
        accuracy = figures.accuracy(checked, validator.settings.limits) if checked else {}
        if verdict == "missed" and planning.excess and self._limits.have_refused:
            self.outcome.remarks.append(messages.HELD_BACK)
        if checked and checked.scores:
            self.outcome.remarks[:0] = checked.notes
            self.outcome.holds_for = checked.holds_for
            self.outcome.holdout_groups = len(
                set(self._split.holdout_groups[: checked.scores.count])
            )
        if checked and checked.verdict and not self._request.allow:
            self.outcome.remarks += self._worth_trying(planning, checked, validator.settings.limits)
        is_whole = not (checked and checked.verdict and planning.spends(checked.candidate.recipe))
        if self._request.allow and is_whole:
            walk = None if search.ran_out_of_time else search.walk
            has_place = len(walk.proposals) > 1 if walk else None
            said = messages.nothing_spent(self._request.allow, has_place, self._obstacles)
            self.outcome.remarks.append(said)
        known = {"finalists": exported, "frontier": frontier(search, validator) if checked else ()}
        return self.outcome.result(verdict, planning, checked, search, **known, **accuracy)

    def _worth_trying(
        self, planning: Planning, checked: Checked, limits: Sequence[float]
    ) -> list[str]:
        """A line on the moves that were not allowed, where there is room and a place for them."""
        if load(checked.candidate.assessment, limits) > _ROOM:
            return []
        view, example = self._runner.source.view(), self._runner.timed_inputs
        names = [each.name for each in ON_REQUEST if each.suits(view, planning.planner, example)]
        return [messages.worth_trying(names)] if names else []

    def _paired(self, gate: Gate, preview: Preview) -> list[PairedSet]:
        """The search samples and the holdout."""
        runner, samples, split = self._runner, self._workload.checking, self._split
        batch_size = self._request.batch_size or 1
        return [
            PairedSet(
                samples,
                indices,
                runner.for_samples(reference),
                gate,
                cache_keys.score_caches(cache, samples, indices, gate, preview, batch_size),
                batch_size,
                keeps_outputs=groups is None,
                groups=groups,
            )
            for indices, groups, reference, cache in (
                (split.search, None, runner.reference, runner.cache),
                (split.holdout, split.holdout_groups, runner.deployed, runner.deployed_cache),
            )
        ]

    def _score_float(self, samples: PairedSet, limits: Sequence[float]) -> None:
        with self._progress.step("Running the float model", len(samples)) as advance:
            samples.score_reference(len(samples), advance, lambda done: self._has_spent(0.15, done))
        samples.shorten(samples.references_known)
        samples.gate.check_plausible(samples.reference_records)
        if len(samples) >= PREVIEW:  # fewer may score low by chance; the holdout is checked too
            samples.gate.check_missable(samples.reference_records, limits)

    def _planning(self, error: OutputError | None = None, deadline: float = math.inf) -> Planning:
        request = self._request
        restructurer = Restructurer(
            self._runner,
            self._workload,
            self._split,
            self._platform,
            self._excluded,
            self._progress,
            error,
            deadline,
        )
        self._obstacles = restructurer.obstacles
        self.outcome.calibrated, planner = restructurer.whole(
            self._platform.schemes[request.objective],
            request.search,
            lambda share, done: self._has_spent(0.35 * share, done),
        )
        device.check_layers(self._runner.source, self._platform, planner.statistics)
        allowed = (
            partial(e, restructurer=restructurer) for e in ON_REQUEST if e.name in request.allow
        )
        moves: list[Callable[[Planning], Move]] = [*MOVES, *allowed]
        return Planning(planner, moves, request.objective, request.percentiles, restructurer)

    def _has_spent(self, share: float, samples: int) -> bool:
        return samples >= GROUP and time.monotonic() - self._started > share * self._budget


def _check_stream(stream: Stream | None, runner: TrialRunner, request: Request) -> None:
    """Refuse where the verdict would seem to vouch for what no sample did."""
    if stream and not (stream.state or runner.source.network.has_state):
        raise OptionError(
            "--stream found no state to carry: the model has no variables, and no ports that are "
            "named as state. Name them with --state INPUT=OUTPUT, or give each step as a sample."
        )
    if stream and (request.batch_size or 1) > 1:
        raise OptionError("Streams are checked one at a time, so leave out --batch-size.")
