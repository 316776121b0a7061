"""Calibrates a generative model's folder: its passages, fitting, search and finalists."""

import math
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

from narrowgauge.calibration import notes, split
from narrowgauge.calibration.contract import Decision, Description, Job, SampleUse, SpotCheck
from narrowgauge.calibration.destination import Destination
from narrowgauge.calibration.generative.description import FolderDescriber, recipe_in_words
from narrowgauge.calibration.generative.finalist import TIMING_SHARE, FolderChecks, FolderFinalist
from narrowgauge.calibration.generative.fitting import Fitting
from narrowgauge.calibration.generative.offers import Sites
from narrowgauge.calibration.generative.trials import FolderTrials
from narrowgauge.calibration.generative.trim_audio import TrimAudio, allows_trimming
from narrowgauge.calibration.generative.workbench import BuiltFolder, FolderWorkbench
from narrowgauge.calibration.holdout_record import HoldoutRecord, hashes_of_passages
from narrowgauge.calibration.moves.encodings import COST_RESOLUTION, MIXED, Encodings
from narrowgauge.calibration.stopwatch import CANDIDATE, FLOAT
from narrowgauge.data.corpus import Corpus
from narrowgauge.data.passages import Passage, originals
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.execution.client import Client
from narrowgauge.files import bytes_in_folder
from narrowgauge.formats.folder_source import Site
from narrowgauge.measure import divergence
from narrowgauge.measure.generation import Phases
from narrowgauge.measure.language import KL_ALLOWANCE, mean_kl
from narrowgauge.measure.timing import Timings
from narrowgauge.options.calibrate import CalibrateOptions
from narrowgauge.platforms import encodings
from narrowgauge.report.calibration import CalibrationResult
from narrowgauge.report.layers import Evidence
from narrowgauge.report.writing import Report
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.search import Search, SearchSettings
from narrowgauge.search.trials import TrialFailedError

_CALIBRATION, _SEARCH, _SPOT_CHECKED = 48, 40, 8
_HOLDOUT, _LARGE_HOLDOUT = 112, 512
"""The passages that are held out.

Speech and --strict take the larger number, because an error rate moves in steps and --strict goes
by the bound alone.
"""
_FEWEST, _FEWEST_WHEN_LATE = 8, 2
_SECTIONS = 200
"""A document that is longer than one part in this many of the text is divided into sections."""
_PASSAGES_FOR_CHECKS = 60
"""The checks of a finalist take about as long as the float model does for this many passages."""
_STEPS_IN_A_WALK = 4
"""Each trial writes and loads a whole folder, and more of them seldom find a better mixture."""
_EMBEDDING_TYPES, _MATMUL_TYPES = ("gather", "embedding"), ("matmul", "gemm", "fullyconnected")


class FolderCalibrator:
    """The Calibrator of a generative model's folder."""

    needs_integers = runs_only_integers = False

    def __init__(
        self,
        job: Job,
        workbench: FolderWorkbench,
        corpus: Corpus,
        validation: Corpus | None,
        local: Client | None,
        destination: Destination,
    ) -> None:
        """`local` is this machine's client, where the workbench's own is a device's."""
        self._job, self._workbench, self._local = job, workbench, local
        self.name, self.destination = workbench.model.name, destination
        self._corpus, self._validation = corpus, validation
        self._model, self._runner, self.stopwatch = (
            workbench.model,
            workbench.runner,
            workbench.stopwatch,
        )
        options = job.options
        self._excluded = _excluded(self._model.source.sites, options)
        self._encodings = encodings.for_matmuls(
            self._model.target.replica_runtime or self._model.target.runtime.name,
            options.standard_operators,
            (options.batch_size or 1) > 1,
            workbench.is_for_transformers_js,
        )
        self._settings = workbench.reference.settings
        self.holdout_record: HoldoutRecord | None = None
        self._trials: FolderTrials | None = None
        self._move: Encodings | None = None
        self._trimming = TrimAudio(workbench)
        self._may_trim = allows_trimming(options, self._model.is_speech)
        self._finalists: dict[Recipe, FolderFinalist] = {}

    def split(self) -> None:
        """Divide the passages, and give each a reply to score."""
        options, validation = self._job.options, self._validation
        own = _in_sections(self._corpus.passages)
        others = _in_sections(validation.passages) if validation else own
        pools = _pools(own, others if validation else ())
        if options.search and not validation:
            self._split = split.three_ways(pools[0], options.seed)
        else:
            self._split = split.calibration_only(len(own), options.seed, search=True)
            if options.search:
                self._split = split.with_validation(self._split, pools[0], pools[1], options.seed)
        most = _LARGE_HOLDOUT if options.strict or self._model.is_speech else _HOLDOUT
        held_out = [others[position] for position in self._split.holdout[:most]]
        if self._split.leaks:
            held_out = [replace(passage, document="") for passage in held_out]
        self.holdout_size = len(held_out)
        self._calibration = self._answered(
            [own[position] for position in self._split.calibration[:_CALIBRATION]], 0.05
        )
        self._searched = self._answered(
            [others[position] for position in self._split.search[:_SEARCH]], 0.1
        )
        self._holdout = self._answered(held_out, 0.25)
        scored = [*self._searched, *self._holdout] or self._calibration
        self.gate = self._search_gate = self._runner.gate_for(scored, options.threshold)
        self.limits = self._limits_when_trimmed = self.gate.limits(None)
        self._timed_request = self._model.timed_request(self._calibration, like=own)
        if options.search:
            self.holdout_record = self._holdout_record(others)

    def observe(self) -> None:
        """Score the float model, fuse what can be fused, and fit every site's encodings."""
        job, workbench = self._job, self._workbench
        if self._local:
            workbench.look_for_replica(self._local, self._calibration[0])
        if job.options.search:
            self._sketch_float_model()
        with job.progress.step("Trying fused operators"):
            self._fused = workbench.choose_rewrites(self._calibration[0], self._timed_request)
        if self._may_trim:
            self._choose_trim()
        wanted = self._encodings if job.options.search else self._encodings[:1]
        cache = workbench.cache.within(self._calibration, job.options.budget_seconds)
        fitting = Fitting(workbench, wanted, self._excluded, cache, self._trimming.setting)
        with closing(fitting):
            is_for_size = job.options.objective == "size"
            fitting.fit(
                self._calibration,
                is_for_size,
                self._stop_after(0.25),
                lambda: self._leaves_less_than(0.3),
            )
            self._calibration = self._calibration[: fitting.observed or None]
            self._sites = Sites(self._model.source.sites, fitting.choices)
            if job.options.search:
                self._errors = fitting.errors(self._searched, lambda _: self._leaves_less_than(0.2))

    def first_recipe(self) -> Recipe:
        """Return the Recipe without choices, which stands for the runtime's usual encoding."""
        return Recipe(MIXED)

    def spot_check(self, recipe: Recipe) -> SpotCheck:
        candidate, passages = self._written(recipe), self._calibration[:_SPOT_CHECKED]
        divergences = self._runner.for_each(
            "Comparing it with float",
            divergence.paired,
            lambda: [self._workbench.reference, candidate.load()],
            candidate.cache,
            passages,
            stop=self._stop_after(0.9),
        )
        candidate.unload()
        return SpotCheck(len(divergences), mean_kl(divergences), is_kl=True)

    def search(self) -> Search:
        has_a_choice = any(self._errors) or self._workbench.rewrites
        phases = self._phases(self._fused) if has_a_choice else (None, None)
        table = self._sites.table(self._errors, self._timed_request, *phases)
        self._move = move = Encodings(table, self._first_guess())
        self._trials = FolderTrials(
            self._job,
            self._workbench,
            self._sites,
            move,
            self._trimming,
            self._search_gate,
            self._sketched,
            len(self._holdout),
        )
        # The trials keep their own margin for --strict, and only a timing can show float to win.
        settings = SearchSettings(
            self._search_gate.limits(None),
            ceiling=math.inf,
            most_steps=_STEPS_IN_A_WALK,
            cost_resolution=COST_RESOLUTION,
        )
        starts = [self._trimming.applied_to(move.start)] if has_a_choice else []
        return Search(starts, [move, self._trimming], self._trials, settings)

    def limits_for(self, recipe: Recipe) -> tuple[float, ...]:
        return self._limits_when_trimmed if self.does_less_work(recipe) else self.limits

    def does_less_work(self, recipe: Recipe) -> bool:
        return self._trimming.of(recipe) is not None

    @contextmanager
    def finalist(self, recipe: Recipe) -> Iterator[FolderFinalist]:
        job, seconds = self._job, _PASSAGES_FOR_CHECKS * self._seconds_per_passage
        examination = FolderChecks(
            job,
            self._workbench,
            self.gate,
            self.limits_for(recipe),
            self._timed_request,
            self._searched,
            self._holdout,
            effort_on_checks=min(1.0, job.budget.share(0.08) / max(seconds, 1e-9)),
            made_up_clips=self._trimming.made_up,
        )
        finalist = self._finalists[recipe] = FolderFinalist(examination, self._written(recipe))
        try:
            yield finalist
        except ModelError as cause:  # the float model has run these passages
            raise TrialFailedError(str(cause)) from cause
        finalist.candidate.unload()

    def describe(self, decision: Decision) -> Description:
        recipe = decision.chosen.candidate.recipe if decision.chosen else None
        skipped = (*self._corpus.skipped, *(self._validation.skipped if self._validation else ()))
        describer = FolderDescriber(
            job=self._job,
            workbench=self._workbench,
            sites=self._sites,
            excluded=self._excluded,
            request=self._timed_request,
            settings=self._settings,
            samples=SampleUse(
                self._split,
                len(self._calibration),
                len(self._searched),
                [sample.name for sample in skipped],
            ),
            scored_on_device=bool(self._trials and self._trials.scored_on_device),
        )
        if recipe is None:
            description = describer.of_nothing()
        else:
            picks, files = self._picks(recipe), self._files(recipe)
            description = describer.of_model(
                decision, picks, files, self._finalists.get(recipe), self._trim_in_words(recipe)
            )
        has_window = self._model.is_speech and self._model.features.length
        could_trim = has_window and not self._may_trim and self._job.options.objective == "latency"
        return description._replace(
            notes=[*self._trim_notes(recipe), *description.notes],
            next_step=notes.WORTH_TRIMMING if could_trim else None,
        )

    def in_words(self, recipe: Recipe) -> str:
        words = recipe_in_words(self._sites.sites, self._picks(recipe), self._workbench.rewrites)
        return "; ".join([words, *self._trim_in_words(recipe).values()])

    def _trim_in_words(self, recipe: Recipe) -> dict[str, str]:
        setting = self._trimming.of(recipe)
        return {TrimAudio.name: self._trimming.in_words(setting)} if setting else {}

    def _trim_notes(self, recipe: Recipe | None) -> list[str]:
        if recipe and self._trimming.of(recipe):
            return [notes.TRIMMED]
        obstacles = {} if self._trimming.setting else {TrimAudio.name: self._trimming.obstacle}
        return [notes.nothing_spent([TrimAudio.name], True, obstacles)] if self._may_trim else []

    def estimated_size(self, recipe: Recipe, cost: float, finalist: Recipe) -> int:
        """Scale the size of the finalist's files as the weights are."""
        sizes = self._sites.sizes()
        own, known = (sizes[range(len(sizes)), self._picks(r)].sum() for r in (recipe, finalist))
        return round(bytes_in_folder(self._files(finalist)) * float(own / known))

    def evidence(self, result: CalibrationResult, decision: Decision, report: Report) -> Evidence:
        return Evidence()

    def plan_json(self, recipe: Recipe) -> str:
        return self._written(recipe).plan.model_dump_json()

    def write(self, recipe: Recipe, path: Path) -> None:
        """Copy the very files that were checked."""
        shutil.copytree(self._files(recipe), path, dirs_exist_ok=True)

    def _answered(self, passages: Sequence[Passage], share: float) -> list[Passage]:
        """Give each passage that lacks one the float model's reply, within part of the budget."""
        workbench = self._workbench
        return self._runner.with_replies(
            passages, lambda: [workbench.reference], workbench.cache, self._stop_after(share)
        )

    def _holdout_record(self, passages: Sequence[Passage]) -> HoldoutRecord:
        """Open the record of earlier runs that used these passages."""
        job, request = self._job, self._timed_request
        names = [metric.name for metric in self.gate.metrics]
        lengths = request.prompt_length, request.reply_length, self._model.options.max_length
        question = job.options.question, self.limits, names, lengths, job.machine.address
        hashes = hashes_of_passages(passages)
        return HoldoutRecord(job.run_folder, self._model.source.sha256, hashes, question)

    def _choose_trim(self) -> None:
        """Choose how to trim the audio. That may take as much `kl` as quantization does.

        So the default limit is doubled for a trimmed model, and one that the user gave is halved
        for the search.
        """
        limit = self.gate.kl_limit
        share = limit / 2 if self._job.options.metric else limit
        most_kl = (share if math.isfinite(share) else KL_ALLOWANCE) / 100
        self._trimming.choose(
            [*self._calibration, *self._searched], most_kl, lambda: self._leaves_less_than(0.5)
        )
        if self._trimming.setting:
            self._search_gate = self.gate.with_kl_limit(share)
            self._limits_when_trimmed = self.gate.with_kl_limit(2 * share).limits(None)

    def _sketch_float_model(self) -> None:
        """Keep the float model's distributions on the search passages, and reserve time for the
        holdout.
        """
        budget, started = self._job.budget, time.monotonic()
        sketches = self._runner.for_each(
            "Running the float model",
            divergence.sketches,
            lambda: [self._workbench.replica],
            self._workbench.cache,
            self._searched,
            stop=lambda done: (
                done >= _FEWEST_WHEN_LATE and time.monotonic() - started > budget.share(0.05)
            ),
        )
        if not all(math.isfinite(sketch.surprise) for sketch in sketches):
            raise ModelError("The float model gives NaN or infinity. Export it again.")
        self._sketched = list(zip(self._searched, sketches, strict=False))
        self._searched = self._searched[: len(sketches)]
        self._seconds_per_passage = (time.monotonic() - started) / len(sketches)
        # A clip is transcribed too, which takes about as long again.
        passes = len(self.stopwatch.rivals) * (3 if self._model.is_speech else 2)
        scoring = passes * len(self._holdout) * self._seconds_per_passage
        checks = min(_PASSAGES_FOR_CHECKS * self._seconds_per_passage, budget.share(0.08))
        budget.seconds_to_check = scoring + checks + budget.share(TIMING_SHARE)

    def _phases(self, fused: Timings | None) -> tuple[dict[str, Phases] | None, Phases | None]:
        """Time a model of each encoding, and return the original's phases on the same clock."""
        if self._job.options.objective != "latency":
            return None, None
        self._workbench.reference.unload()
        uniform = {encodings.FLOAT.name: self._built([0] * len(self._sites.sites))}
        with self._job.progress.step("Timing each kind of kernel"):
            for encoding in self._encodings:
                if len(uniform) > 1 and self._leaves_less_than(0.1):
                    break
                if self._runs(candidate := self._built(self._sites.uniform(encoding))):
                    uniform[encoding.name] = candidate
            # The name of the float encoding is also that of the original, so all get a prefix.
            named = {f"all {name}": candidate for name, candidate in uniform.items()}
            timings = self._workbench.timed_briefly((), named, self._timed_request)
        phases = {name: Phases(*timings[f"all {name}"].phases) for name in uniform}
        for candidate in uniform.values():
            candidate.discard()
        original = phases[encodings.FLOAT.name]
        if fused:
            rows = zip(original, fused[FLOAT].phases, fused[CANDIDATE].phases, strict=True)
            original = Phases(*(own * before / (after or 1) for own, before, after in rows))
        return phases, original

    def _runs(self, candidate: BuiltFolder) -> bool:
        """Say whether the runtime has its kernels, which an older one may lack."""
        try:
            work, passage = divergence.replies, self._calibration[:1]
            self._runner.once(work, lambda: [candidate.load()], candidate.cache, passage, 2)
        except ModelError:
            candidate.discard()
            return False
        return True

    def _first_guess(self) -> float:
        """Return the KL divergence that the limits might allow."""
        gate = self._search_gate
        return min(
            limit / 100 if metric.noise_exponent == 1 else 5 * (limit / 100) ** 2
            for metric, limit in zip(gate.metrics, gate.limits(None), strict=True)
        )

    def _picks(self, recipe: Recipe) -> Sequence[int]:
        return self._move.picks(recipe) if self._move else self._sites.uniform(self._encodings[0])

    def _built(self, picks: Sequence[int]) -> BuiltFolder:
        return self._workbench.built(self._sites.layers(picks), trim=self._trimming.setting)

    def _written(self, recipe: Recipe) -> BuiltFolder:
        """Return the candidate whose files are laid out as the delivered ones."""
        layers, trim = self._sites.layers(self._picks(recipe)), self._trimming.of(recipe)
        return self._workbench.built(layers, trim=trim, is_trial=False)

    def _files(self, recipe: Recipe) -> Path:
        return self._written(recipe).written(list(self._model.source.parts))

    def _leaves_less_than(self, share: float) -> bool:
        """Say whether the search has less than this share of the time budget left, and note it if
        so.
        """
        budget = self._job.budget
        is_late = math.isfinite(budget.seconds) and budget.left_to_search < share * budget.seconds
        budget.has_cut_work |= is_late
        return is_late

    def _stop_after(self, share: float) -> Callable[[int], bool]:
        """Return a rule that stops work on samples once this share of the budget is spent."""
        budget = self._job.budget

        def is_enough(done: int) -> bool:
            fewest = _FEWEST_WHEN_LATE if budget.has_spent(1.5 * share) else _FEWEST
            return done >= fewest and budget.has_spent(share)

        return is_enough


def _in_sections(passages: Sequence[Passage]) -> list[Passage]:
    """Divide long documents, so that each has its share of calibration, search and holdout."""
    section_length, seen = max(1, len(passages) // _SECTIONS), Counter[str]()
    documents = len({passage.document for passage in passages})
    section_length = max(section_length, 4 * len(passages) // documents)
    divided = []
    for passage in passages:
        section = seen[passage.document] // section_length
        seen[passage.document] += 1
        divided.append(replace(passage, document=f"{passage.document}, section {section}"))
    return divided


def _pools(*sets: Sequence[Passage]) -> list[split.Pool]:
    """Describe each set of passages for the split: their fingerprints and their documents."""
    numbers = {passage.document: number for number, passage in enumerate(chain(*sets))}
    firsts, pools = originals(chain(*sets)), []
    for passages in sets:
        lengths = [len(passage.text) for passage in passages]
        # Windows are all of one length, but for the ends of documents.
        differ = len(set(lengths)) > 1 and lengths.count(max(lengths)) < len(lengths) / 2
        pools.append(
            split.Pool(
                [next(firsts).fingerprint for _ in passages],
                [numbers[passage.document] for passage in passages],
                longest=lengths.index(max(lengths)) if differ else None,
            )
        )
    return pools


def _excluded(sites: Sequence[Site], options: CalibrateOptions) -> set[Site]:
    """Return the sites that the user excluded.

    Matrices that share an input are excluded together.
    """
    excluded, names = set(), [matrix.name for site in sites for matrix in site.matrices]
    for pattern in options.excluded_names:
        matching = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not matching:
            nearest = get_close_matches(pattern, names, cutoff=0.3) or names[:3]
            raise OptionError(
                f"No layer matches {pattern!r}. Names look like {', '.join(map(repr, nearest))}, "
                "and * matches any text."
            )
        excluded |= {site for site in sites if matching & {matrix.name for matrix in site.matrices}}
    for kind in options.excluded_types:
        if kind.lower() not in (*_EMBEDDING_TYPES, *_MATMUL_TYPES):
            raise OptionError(f"In a folder only MatMul and Gather are quantized, not {kind}.")
        excluded |= {
            site for site in sites if site.is_embedding == (kind.lower() in _EMBEDDING_TYPES)
        }
    return excluded
