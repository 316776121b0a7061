"""Calibrating a model file: its samples, statistics, search and finalists."""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from narrowgauge.calibration import cache_keys, notes
from narrowgauge.calibration.contract import Decision, Description, Job, SpotCheck
from narrowgauge.calibration.destination import Destination
from narrowgauge.calibration.file import microcontroller, spot_check, state
from narrowgauge.calibration.file.description import FileDescriber
from narrowgauge.calibration.file.emulation import SHARE_OF_BUDGET, Emulation
from narrowgauge.calibration.file.evidence import evidence_of
from narrowgauge.calibration.file.figures import paths_of
from narrowgauge.calibration.file.finalist import TIMING_SHARE, FileChecks, FileFinalist
from narrowgauge.calibration.holdout_record import HoldoutRecord, hashes_of_samples
from narrowgauge.calibration.moves import cascade, catalogue
from narrowgauge.calibration.moves.cascade import Cascade
from narrowgauge.calibration.moves.exit_early import ExitEarly
from narrowgauge.calibration.moves.resize import ResizeInput
from narrowgauge.calibration.moves.restructurer import Restructurer
from narrowgauge.calibration.moves.steering import counts_answers
from narrowgauge.calibration.moves.structural import StructuralMove
from narrowgauge.calibration.stopwatch import Stopwatch
from narrowgauge.calibration.workbench.building import SECONDS_EACH, Workbench
from narrowgauge.calibration.workbench.exits import StageRunner
from narrowgauge.calibration.workbench.trials import MeasuredTrials, as_a_trial
from narrowgauge.calibration.workbench.workload import Workload
from narrowgauge.comparison.sides import Side
from narrowgauge.data.dataset import Dataset
from narrowgauge.data.samples import spread_positions
from narrowgauge.data.streams import refuse_blank_state
from narrowgauge.errors import RuntimeLostError
from narrowgauge.measure import probes
from narrowgauge.measure.gate import TensorGate
from narrowgauge.measure.inference import infer
from narrowgauge.measure.metric import Preview
from narrowgauge.measure.open_axes import Batching, longest_sample, timed_batch
from narrowgauge.measure.output_error import OutputError
from narrowgauge.measure.paired import PairedSet
from narrowgauge.measure.probes import Probes
from narrowgauge.measure.timing import FEWEST_ROUNDS
from narrowgauge.options.metrics import PREVIEW
from narrowgauge.platforms.table import Platform
from narrowgauge.quantize.exclusions import excluded_layers
from narrowgauge.quantize.work import stored_bytes_saved
from narrowgauge.report.calibration import CalibrationResult
from narrowgauge.report.layers import Evidence
from narrowgauge.report.writing import Report
from narrowgauge.search.candidates import budget_used
from narrowgauge.search.fallback import Fallback, safeguarded
from narrowgauge.search.planning import ConfigMove, Planning
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.recovery import Recovery
from narrowgauge.search.search import Search, SearchSettings
from narrowgauge.search.trials import TrialFailedError

MOVES: list[type[ConfigMove]] = [Recovery, Fallback]

_ROOM = 0.5
"""A model that uses no more of its limits than this could do less work."""
_TRUSTED_IF_EMULATED = 0.01
"""A gain in speed that nobody can measure is not worth a risk. At the default threshold, an SQNR
under 20 dB then needs proof.
"""
_WORTH_SUGGESTING = 1.15
_COST_OF_OBSERVING = 4
"""Gathering a sample's statistics takes about this many runs of the float model."""
_RUNS_FOR_EACH_PROBE = 8
_FEWEST_SEARCHED = 4
_MOST_TO_STEER_A_CASCADE = 2000
"""With more unlabelled samples, the scale that the labels give is what stays in doubt."""


class FileCalibrator:
    """The Calibrator of a model file. The stack closes what it opens."""

    gate: TensorGate
    limits: tuple[float, ...]

    def __init__(
        self,
        job: Job,
        name: str,
        platform: Platform,
        workbench: Workbench,
        workload: Workload,
        allowed_moves: Sequence[type[StructuralMove]],
        destination: Destination,
        stack: ExitStack,
    ) -> None:
        self._job, self._platform, self._stack = job, platform, stack
        self.workbench, self.workload = workbench, workload
        self.name, self.destination, self._allowed_moves = name, destination, allowed_moves
        self._has_cascade = catalogue.allows_cascade(job.options.allowed_names)
        self._moves = catalogue.moves_to_set_up(job.options.allowed_names)
        self._has_gates = self._has_cascade or ExitEarly in allowed_moves
        self.needs_integers = platform.needs_integers
        self.runs_only_integers = platform.integers_only
        self.holdout_record: HoldoutRecord | None = None
        first = workload.calibration.load(0)
        state.check_stream(first.stream, workbench, job.options)
        some = list(workload.calibration.read(spread_positions(len(workload.calibration), 4)))
        self._state = None if workload.resets_state else state.uncarried_state(workbench, some)
        self._excluded = excluded_layers(
            workbench.source.network,
            job.options.excluded_names,
            job.options.excluded_types,
            workbench.original,
        )
        self._seconds_per_sample = 0.0
        self._search: Search | None = None
        self._memory = microcontroller.MemoryLimits(workbench, job.options)
        self._never_fits = False
        self._failures: dict[str, str] = {}
        self._emulation: Emulation | None = None

    @property
    def stopwatch(self) -> Stopwatch:
        return self.workbench.stopwatch

    @property
    def holdout_size(self) -> int:
        return len(self.samples.holdout)

    def split(self) -> None:
        options, workload, ports = self._job.options, self.workload, self.workbench.reference.inputs
        wishes = (m.samples_wanted(self.workbench, workload.calibration) for m in self._moves)
        wanted = max(wishes, default=0)
        if self._has_gates and workload.calibration is not workload.checking:
            wanted += _MOST_TO_STEER_A_CASCADE
        self._longest = longest_sample(ports, workload.checking) if options.search else None
        self.samples = workload.divide(options.search, options.seed, wanted, self._longest)

    def observe(self) -> None:
        if not self._job.options.search:
            self._preview = self._previewed(self.workload.calibration, self.samples.calibration)
            self._planning = self._planning_from_statistics(None)
            return
        preview = self._previewed(self.workload.checking, self.samples.search)
        self.gate = self.workload.gate_for(preview)
        self.limits = self.gate.limits(self._job.options.threshold)
        self._search_set, self._holdout = (
            self._stack.enter_context(closing(paired)) for paired in self._paired_sets(preview)
        )
        self._prepare_checks(preview)
        self.holdout_record = self._holdout_record(preview)
        del preview
        self._score_float()
        self._reserve_time()
        self._planning = self._planning_from_statistics(self.gate.error)

    def first_recipe(self) -> Recipe | None:
        schemes = self._planning.planner.schemes(self._job.options.objective)
        return safeguarded(self._planning, Recipe(schemes[0])) if schemes else None

    def spot_check(self, recipe: Recipe) -> SpotCheck:
        plan = self._planning.plan(recipe)
        workbench, preview, error_for = self.workbench, self._preview, self.workload.error_for
        outcome = spot_check.of_file(workbench, plan, preview, error_for, self._state)
        if emulation := self._emulating(preview, error_for, probes.USUAL_TOLERANCE):
            check = emulation.check(plan, lambda: workbench.load(plan))
            return outcome._replace(checks=[*outcome.checks, check])
        return outcome

    def search(self) -> Search:
        job, planning = self._job, self._planning
        batch = max(self._batching.sizes, default=job.options.batch_size or 1)
        self._trials = MeasuredTrials(
            self.workbench,
            planning,
            self._search_set,
            self.limits,
            self._probes,
            job.budget,
            job.progress,
            batch,
        )
        plain = [Recipe(scheme) for scheme in planning.planner.schemes(job.options.objective)]
        if (job.options.ram_bytes or job.options.flash_bytes) and plain:
            # Where even 8 bits do not fit, the result is to say what the threshold would need.
            self._never_fits = bool(self._memory.excess(planning.plan(plain[0])))
            planning.excess = None if self._never_fits else self._memory.excess
        starts = [*plain, *(safeguarded(planning, recipe) for recipe in plain)]
        settings = SearchSettings(
            self.limits, job.options.strict, math.inf if self.needs_integers else 1
        )
        if self._platform.emulator:
            leniency = max(1, self.limits[0] / self.gate.metrics[0].default_threshold)
            settings = replace(settings, trusted_error=_TRUSTED_IF_EMULATED * leniency**2)
        self._search = Search(starts, planning.moves, self._trials, settings)
        return self._search

    def limits_for(self, recipe: Recipe) -> tuple[float, ...]:
        return self.limits

    def does_less_work(self, recipe: Recipe) -> bool:
        return self._planning.does_less_work(recipe)

    @contextmanager
    def finalist(self, recipe: Recipe) -> Iterator[FileFinalist]:
        self._trials.release()
        plan = self._planning.plan(recipe)
        if (digest := plan.digest()) in self._failures:  # a hang is slow to find a second time
            raise TrialFailedError(self._failures[digest])
        try:
            with as_a_trial(self.workbench, (RuntimeLostError,)):
                yield FileFinalist(self._examination, plan)
        except TrialFailedError as failure:
            self._failures[digest] = str(failure)
            raise

    def describe(self, decision: Decision) -> Description:
        describer = FileDescriber(
            self._job,
            self.workbench,
            self._planning,
            self.workload,
            self.samples,
            self._observed,
            self._emulation.outcomes if self._emulation else {},
        )
        description = describer.description(decision)
        if self._search is None:
            return description
        if decision.chosen and decision.chosen.speed:
            chosen, runner = decision.chosen, self._examination.stage_runner
            paths = paths_of(self._planning, chosen.candidate.recipe, decision.chosen.speed, runner)
            description = description._replace(fields={**description.fields, **paths})
        all_notes = (*self._search_notes(decision, self._search), *description.notes)
        return description._replace(notes=all_notes, next_step=self._moves_worth_trying(decision))

    def in_words(self, recipe: Recipe) -> str:
        return self._planning.describe(recipe)

    def estimated_size(self, recipe: Recipe, cost: float, finalist: Recipe) -> int:
        """Interpolate between the float file and the finalist, by the weights in integers."""
        planning, float_size = self._planning, self.workbench.float_size
        if planning.objective == "size":
            return round(cost * float_size)

        def saved_by(recipe: Recipe) -> float:
            kept: dict[str, float] = {}
            for move in planning.moves_in(recipe):
                kept |= move.weights_kept(recipe.of(move.name))
            return stored_bytes_saved(planning.planner.network, planning.place(recipe), kept)

        known_saving = float_size - self.workbench.size(planning.plan(finalist))
        return max(
            round(float_size - known_saving * saved_by(recipe) / (saved_by(finalist) or 1)), 0
        )

    def evidence(self, result: CalibrationResult, decision: Decision, report: Report) -> Evidence:
        assert decision.chosen is not None
        plan = self._planning.plan(decision.chosen.candidate.recipe)
        original = Side(self.name, self.workbench.deployed.model, self.workbench.target)
        return evidence_of(
            original,
            result.output or self.workbench.build(plan),
            result,
            self.workload,
            self.samples.holdout,
            self.workbench.timed_inputs,
            report.shows_samples,
            self._job.progress,
        )

    def plan_json(self, recipe: Recipe) -> str:
        return self._planning.plan(recipe).model_dump_json()

    def write(self, recipe: Recipe, path: Path) -> None:
        plan = self._planning.plan(recipe)
        built = self.workbench.build(plan)
        files = list(built.parent.iterdir())
        if any(file.stem != built.stem for file in files):  # the model names its weights' file
            self.workbench.write(plan, path)
            return
        for file in files:
            shutil.copyfile(file, path if file == built else path.with_suffix(file.suffix))

    def _previewed(self, samples: Dataset, positions: Sequence[int]) -> Preview:
        """Run the float model on a first few samples, and take its pace."""
        workbench, budget = self.workbench, self._job.budget
        wanted = PREVIEW if self._job.options.search or samples.labelled else spot_check.SAMPLES
        preview, started = [], time.monotonic()
        for seen in infer(workbench.reference, samples.read(positions[:wanted])):
            preview.append(seen)
            if len(preview) > 1 and time.monotonic() - started > budget.share(0.05):
                break
        self._seconds_per_sample = (time.monotonic() - started) / len(preview)
        if not self._job.options.search and samples.labelled:  # they catch wrong preprocessing
            gate = self.workload.gate_for(preview)
            rows = [gate.row(sample, outputs, outputs).records for sample, outputs in preview]
            gate.check_plausible(list(zip(*rows, strict=True)))
        return preview

    def _paired_sets(self, preview: Preview) -> list[PairedSet]:
        """Return the search samples and the holdout."""
        workbench, samples, split = self.workbench, self.workload.checking, self.samples
        batch_size = self._job.options.batch_size or 1
        return [
            PairedSet(
                samples,
                indices,
                workbench.for_samples(reference),
                self.gate,
                cache_keys.score_caches(cache, samples, indices, self.gate, preview, batch_size),
                batch_size,
                keeps_outputs=groups is None,
                groups=groups,
            )
            for indices, groups, reference, cache in (
                (split.search, None, workbench.reference, workbench.cache),
                (split.holdout, split.holdout_groups, workbench.deployed, workbench.deployed_cache),
            )
        ]

    def _prepare_checks(self, preview: Preview) -> None:
        """Settle the batch sizes, lengths and state with which candidates are tried."""
        job, workbench, seen = self._job, self.workbench, [sample for sample, _ in preview]
        timed = timed_batch(workbench.timed_inputs)
        self._batching = Batching.of(workbench.reference, seen, job.options.batch_size, timed)
        seconds_each = _RUNS_FOR_EACH_PROBE * self._seconds_per_sample
        count = job.budget.count(0.05, seconds_each, probes.MOST_SAMPLES)
        longest = seen[0] if self._longest is None else self.workload.checking.load(self._longest)
        tolerance = probes.tolerance_of(self.gate, self.limits)
        self._probes = on_device = Probes(
            workbench.reference, seen[:count], self.gate.error, tolerance, longest, self._state
        )
        if self._state is not None and not self._probes.carries_state:
            refuse_blank_state(self._state, seen)
        if workbench.has_replica:
            on_device = replace(self._probes, reference=workbench.deployed)
        exit_samples = job.budget.count(0.03, self._seconds_per_sample / 2, len(self._holdout))
        self._examination = FileChecks(
            job,
            workbench,
            self._holdout,
            self._batching,
            on_device,
            self._platform.is_this_machine,
            self._probes.holds_for,
            StageRunner(workbench, self.workload.checking, self.samples.holdout[:exit_samples]),
            self._emulating(preview, lambda _: self.gate.error, tolerance),
        )

    def _emulating(
        self, preview: Preview, error_for: Callable[[Preview], OutputError], tolerance: float
    ) -> Emulation | None:
        """Set up the check on the platform's emulator, if it has one."""
        if self._platform.emulator:
            samples, positions = self.workload.calibration, self.samples.calibration
            if self._job.options.search:
                samples, positions = self.workload.checking, self.samples.search
            self._emulation = Emulation(
                self._job,
                self.workbench,
                self._platform,
                samples,
                positions,
                error_for(preview),
                tolerance,
            )
        return self._emulation

    def _holdout_record(self, preview: Preview) -> HoldoutRecord:
        """Open the record of earlier runs that used these held-out samples."""
        job, workbench = self._job, self.workbench
        prepared = [(sample.inputs, sample.details.get("geometry")) for sample, _ in preview[:2]]
        names = [metric.name for metric in self.gate.metrics]
        setting = job.machine.address, workbench.runtime.name, workbench.source.format
        question = job.options.question, self.limits, names, prepared, setting
        hashes = hashes_of_samples(self.workload.checking)
        return HoldoutRecord(job.run_folder, workbench.model_sha256, hashes, question)

    def _score_float(self) -> None:
        """Score the float model on the search samples, and refuse scores that make no sense."""
        samples, budget = self._search_set, self._job.budget
        # The first candidate is scored on as many, however late it is by then.
        most = budget.count(0.1, self._seconds_per_sample, len(samples), _FEWEST_SEARCHED)
        with self._job.progress.step("Running the float model", most) as advance:
            samples.score_reference(most, advance)
        samples.shorten(most)
        self.gate.check_plausible(samples.reference_records)
        if len(samples) >= PREVIEW:  # fewer may score low by chance; the holdout is checked too
            self.gate.check_missable(samples.reference_records, self.limits)

    def _reserve_time(self) -> None:
        """Keep back what the first finalist will need: its timing, and each pass of the holdout."""
        workbench, budget, seconds = self.workbench, self._job.budget, self._seconds_per_sample
        if workbench.has_replica and math.isfinite(budget.seconds):  # it goes at the device's pace
            few, started = self._probes.samples, time.monotonic()
            list(infer(workbench.deployed, few))
            seconds = (time.monotonic() - started) / len(few)
        models = 1 + len(self.stopwatch.rivals)
        timing = models * max(
            2 * SECONDS_EACH, (FEWEST_ROUNDS + 2) * len(workbench.feeds) * seconds
        )
        passes = max(1, len(self._batching.sizes)) + workbench.has_default_precision
        scoring = (1 + 0.7 * passes) * seconds * len(self._holdout)
        budget.seconds_to_check = min(timing, budget.share(TIMING_SHARE)) + scoring
        if self._platform.emulator and math.isfinite(budget.seconds):
            budget.seconds_to_check += 2 * budget.share(SHARE_OF_BUDGET)  # it compiles first

    def _planning_from_statistics(self, error: OutputError | None) -> Planning:
        """Collect the calibration statistics, and set up the planner and the moves."""
        job, options, split = self._job, self._job.options, self.samples
        seconds_each = _COST_OF_OBSERVING * self._seconds_per_sample
        if (count := job.budget.count(0.2, seconds_each, len(split.observed))) < len(
            split.observed
        ):
            split = replace(split, calibration=split.calibration[:count])
        restructurer = Restructurer(
            self.workbench,
            self.workload,
            split,
            self._platform,
            self._excluded,
            job.progress,
            error,
            job.budget,
        )
        self._obstacles: Mapping[str, str] = restructurer.obstacles
        self._observed, planner = restructurer.whole(
            self._platform.schemes[options.objective],
            options.search,
            lambda share, done: job.budget.has_spent(0.35 * share),
        )
        microcontroller.check_layers(self.workbench.source, self._platform, planner.statistics)
        structural = (partial(move, restructurer=restructurer) for move in self._moves)
        moves: list[Callable[[Planning], ConfigMove]] = [*MOVES, *structural]
        if self._has_gates:
            only_exits = not self._has_cascade
            moves.append(
                partial(Cascade, restructurer=restructurer, gate=self.gate, only_exits=only_exits)
            )
        planning = Planning(planner, moves, options.objective, options.percentiles, restructurer)
        for move in restructurer.moves.values():
            move.is_for_stages_only = type(move) not in self._allowed_moves
        return planning

    def _search_notes(self, decision: Decision, search: Search) -> Iterator[str]:
        """Yield what the search found besides its winner."""
        allow, chosen = [move.name for move in self._allowed_moves], decision.chosen
        allow += [Cascade.name] if self._has_cascade else []
        winner = chosen.candidate if chosen and chosen.verdict else None
        if self._never_fits:
            yield notes.NEVER_FITS
        elif decision.verdict == "missed" and self._memory.have_refused:
            yield notes.HELD_BACK
        if decision.interrupted:
            return
        if allow and not (winner and self.does_less_work(winner.recipe)):
            walk = None if search.ran_out_of_time else search.walk
            has_place = len(walk.proposals) > 1 if walk else None
            gated = {Cascade.name, *(() if self._has_cascade else [ExitEarly.name])}
            if self._has_gates and walk and gated.isdisjoint(self._obstacles):
                has_place = True
            yield notes.nothing_spent(allow, has_place, self._obstacles)
        for move in self._planning.moves:
            is_unused = not (
                winner and any(map(cascade.is_draft, cascade.stages_of(winner.recipe)))
            )
            if isinstance(move, Cascade) and move.about_draft and is_unused:
                yield f"The draft was not used. {move.about_draft}"

    def _moves_worth_trying(self, decision: Decision) -> str | None:
        """Suggest --allow for a model that uses little of its threshold."""
        chosen = decision.chosen
        if self._job.options.allowed_names or not (decision.delivers and chosen and chosen.scores):
            return None
        if budget_used(chosen.assessment, self.limits) > _ROOM:
            return None
        view, planner = self.workbench.source.view(), self._planning.planner
        moves, inputs = catalogue.STRUCTURAL_MOVES, self.workbench.timed_inputs
        names = [move.name for move in moves if move.suits(view, planner, inputs)]
        first, float_records, _ = next(chosen.scores.pairs())
        if names and counts_answers(first) and not self.needs_integers:
            speedup = cascade.likely_speedup(first.score(float_records), ResizeInput.name in names)
            if speedup > _WORTH_SUGGESTING and self._planning.objective == "latency":
                return notes.worth_a_cascade(speedup)
        return notes.worth_trying(names) if names and decision.verdict == "met" else None
