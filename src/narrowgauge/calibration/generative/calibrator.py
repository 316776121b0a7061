"""Calibrating a generative model's folder: its passages, fitting, search and finalists."""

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

from narrowgauge.calibration import split
from narrowgauge.calibration.agreement import errors_agree
from narrowgauge.calibration.contract import Decision, Description, Job, SpotCheck
from narrowgauge.calibration.generative.description import FolderDescriber, recipe_in_words
from narrowgauge.calibration.generative.finalist import TIMING_SHARE, Examination, FolderFinalist
from narrowgauge.calibration.generative.fitting import Fitting
from narrowgauge.calibration.generative.offers import ENCODINGS, Sites
from narrowgauge.calibration.generative.searcher import FolderSearcher, Tried
from narrowgauge.calibration.generative.trials import Candidate, FolderTrials
from narrowgauge.calibration.holdout_record import HoldoutRecord, hashes_of_passages
from narrowgauge.calibration.stopwatch import CANDIDATE, FLOAT
from narrowgauge.data.passages import Corpus, Passage, originals
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.execution.client import Client
from narrowgauge.formats.folder_source import Site
from narrowgauge.measure import divergence
from narrowgauge.measure.generation import Phases
from narrowgauge.measure.language import mean_kl, steadied_estimates
from narrowgauge.measure.metric import Estimate
from narrowgauge.measure.timing import Timings
from narrowgauge.options.request import Request
from narrowgauge.platforms import encodings
from narrowgauge.platforms.table import Scheme
from narrowgauge.search.mixed_precision import Mixture
from narrowgauge.search.recipes import Choice, Recipe
from narrowgauge.search.trials import OutOfTimeError, TrialFailedError

_CALIBRATION, _SEARCH, _SPOT_CHECKED = 48, 40, 8
_HOLDOUT, _LARGE_HOLDOUT = 112, 512
"""An error rate moves in steps, and --strict has only the bound to go by, so both take more."""
_FEWEST, _FEWEST_WHEN_LATE = 8, 2
_SECTIONS = 200
"""A document that is longer than one part in this many of the text is divided into sections."""
_PASSAGES_FOR_CHECKS = 60
"""The checks of a finalist take about as long as the float model does for this many passages."""
_MOST_MARGIN = 0.4
"""Of a limit. Few samples prove nothing in any case, so they do not force a slow model either."""
_EMBEDDING_TYPES, _MATMUL_TYPES = ("gather", "embedding"), ("matmul", "gemm", "fullyconnected")
_MOVE = "encodings"


class FolderCalibrator:
    """The Calibrator of a generative model's folder."""

    needs_integers = runs_only_integers = False

    def __init__(
        self,
        job: Job,
        trials: FolderTrials,
        corpus: Corpus,
        validation: Corpus | None,
        local: Client | None,
    ) -> None:
        """`local` is this machine's client, where the trials' own is a device's."""
        self._job, self._trials, self._local = job, trials, local
        self._corpus, self._validation = corpus, validation
        self._model, self._runner, self.stopwatch = trials.model, trials.runner, trials.stopwatch
        request = job.request
        self._excluded = _excluded(self._model.source.sites, request)
        self._encodings = encodings.for_matmuls(
            self._model.runtime.name, request.standard_operators, (request.batch_size or 1) > 1
        )
        self._settings = trials.reference.settings
        self.holdout_record: HoldoutRecord | None = None
        self._search: FolderSearcher | None = None
        self._scorers: dict[frozenset[int], Client] = {}
        self._finalists: dict[Recipe, FolderFinalist] = {}
        self._longest_trial = 0.0

    def split(self) -> None:
        """Divide the passages, and give each a reply to score."""
        request, validation = self._job.request, self._validation
        own = _in_sections(self._corpus.passages)
        others = _in_sections(validation.passages) if validation else own
        pools = _pools(own, others if validation else ())
        if request.search and not validation:
            self._split = split.three_ways(pools[0], request.seed)
        else:
            self._split = split.calibration_only(len(own), request.seed, search=True)
            if request.search:
                self._split = split.with_validation(self._split, pools[0], pools[1], request.seed)
        most = _LARGE_HOLDOUT if request.strict or self._model.is_speech else _HOLDOUT
        held_out = [others[at] for at in self._split.holdout[:most]]
        if self._split.leaks:
            held_out = [replace(passage, document="") for passage in held_out]
        self.holdout_size = len(held_out)
        self._calibration = self._answered(
            [own[at] for at in self._split.calibration[:_CALIBRATION]], 0.05
        )
        self._searched = self._answered([others[at] for at in self._split.search[:_SEARCH]], 0.1)
        self._holdout = self._answered(held_out, 0.25)
        scored = [*self._searched, *self._holdout] or self._calibration
        self.gate = self._runner.gate_for(scored, request.threshold)
        self.limits = self.gate.limits(None)
        self._timed_request = self._model.timed_request(self._calibration, like=own)
        if request.search:
            self.holdout_record = self._holdout_record(others)

    def observe(self) -> None:
        """Score the float model, fuse what can be fused, and fit every site's encodings."""
        job, trials = self._job, self._trials
        if self._local:
            trials.look_for_twin(self._local, self._calibration[0])
        if job.request.search:
            self._sketch_float_model()
        with job.progress.step("Trying fused operators"):
            self._fused = trials.choose_rewrites(self._calibration[0], self._timed_request)
        wanted = self._encodings if job.request.search else self._encodings[:1]
        cache = trials.cache.within(self._calibration, job.request.time_budget)
        with closing(Fitting(trials, wanted, self._excluded, cache)) as fitting:
            is_for_size = job.request.objective == "size"
            fitting.fit(
                self._calibration, is_for_size, self._by(0.25), lambda: self._leaves_less_than(0.3)
            )
            self._calibration = self._calibration[: fitting.observed or None]
            self._sites = Sites(self._model.source.sites, fitting.choices)
            if job.request.search:
                self._errors = fitting.errors(self._searched, lambda _: self._leaves_less_than(0.2))

    def first_recipe(self) -> Recipe:
        """Return the runtime's usual encoding throughout."""
        return self._recipe(self._sites.uniform(self._encodings[0]))

    def spot_check(self, recipe: Recipe) -> SpotCheck:
        candidate, passages = self._written(recipe), self._calibration[:_SPOT_CHECKED]
        divergences = self._runner.each(
            "Comparing it with float",
            divergence.paired,
            lambda: [self._trials.reference, candidate.load()],
            candidate.cache,
            passages,
            stop=self._by(0.9),
        )
        candidate.unload()
        return SpotCheck(len(divergences), mean_kl(divergences), is_kl=True)

    def search(self) -> FolderSearcher:
        offers = []
        if any(self._errors) or self._trials.rewrites:
            offers = self._sites.offers(
                self._errors, self._timed_request, *self._phases(self._fused)
            )
        self._search = FolderSearcher(
            offers,
            self._trial,
            lambda mixture: self._recipe(mixture.picks),
            self._first_guess(),
            needs_an_encoding=self._job.request.objective == "size",
        )
        return self._search

    def does_less_work(self, recipe: Recipe) -> bool:
        return False

    @contextmanager
    def finalist(self, recipe: Recipe) -> Iterator[FolderFinalist]:
        job, seconds = self._job, _PASSAGES_FOR_CHECKS * self._seconds_per_passage
        examination = Examination(
            job,
            self._trials,
            self.gate,
            self._timed_request,
            self._searched,
            self._holdout,
            effort_on_checks=min(1.0, job.budget.share(0.08) / max(seconds, 1e-9)),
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
            trials=self._trials,
            sites=self._sites,
            excluded=self._excluded,
            request=self._timed_request,
            settings=self._settings,
            split=self._split,
            counts=(len(self._calibration), len(self._searched)),
            skipped=tuple(sample.name for sample in skipped),
            scored_on_device=any(client.is_remote for client in self._scorers.values()),
            main_metric=self.gate.metrics[0],
            search=self._search,
        )
        if recipe is None:
            return describer.of_nothing(decision)
        return describer.of_model(
            decision, self._picks(recipe), self._files(recipe), self._finalists.get(recipe)
        )

    def plan_json(self, recipe: Recipe) -> str:
        return self._written(recipe).plan.model_dump_json()

    def write(self, recipe: Recipe, path: Path) -> None:
        """Copy the very files that were checked."""
        shutil.copytree(self._files(recipe), path, dirs_exist_ok=True)

    def _answered(self, passages: Sequence[Passage], share: float) -> list[Passage]:
        trials = self._trials
        return self._runner.with_replies(
            passages, lambda: [trials.reference], trials.cache, self._by(share)
        )

    def _holdout_record(self, passages: Sequence[Passage]) -> HoldoutRecord:
        job, request = self._job, self._timed_request
        names = [metric.name for metric in self.gate.metrics]
        lengths = request.prompt_length, request.reply_length, self._model.given.get("max_length")
        question = job.request.question, self.limits, names, lengths, job.machine.address
        hashes = hashes_of_passages(passages)
        return HoldoutRecord(job.run_folder, self._model.source.sha256, hashes, question)

    def _sketch_float_model(self) -> None:
        """Keep its distributions on the search passages, and time to check a finalist."""
        budget, started = self._job.budget, time.monotonic()
        sketches = self._runner.each(
            "Running the float model",
            divergence.sketches,
            lambda: [self._trials.twin],
            self._trials.cache,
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
        if self._job.request.objective != "latency":
            return None, None
        self._trials.reference.unload()
        uniform = {encodings.FLOAT.name: self._candidate([0] * len(self._sites.sites))}
        with self._job.progress.step("Timing each kind of kernel"):
            for encoding in self._encodings:
                if len(uniform) > 1 and self._leaves_less_than(0.1):
                    break
                if self._runs(candidate := self._candidate(self._sites.uniform(encoding))):
                    uniform[encoding.name] = candidate
            # The name of the float encoding is also that of the original, so all get a prefix.
            named = {f"all {name}": candidate for name, candidate in uniform.items()}
            timings = self._trials.timed_briefly((), named, self._timed_request)
        phases = {name: Phases(*timings[f"all {name}"].phases) for name in uniform}
        for candidate in uniform.values():
            candidate.discard()
        original = phases[encodings.FLOAT.name]
        if fused:
            rows = zip(original, fused[FLOAT].phases, fused[CANDIDATE].phases, strict=True)
            original = Phases(*(own * before / (after or 1) for own, before, after in rows))
        return phases, original

    def _runs(self, candidate: Candidate) -> bool:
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
        return min(
            limit / 100 if metric.noise_exponent == 1 else 5 * (limit / 100) ** 2
            for metric, limit in zip(self.gate.metrics, self.limits, strict=True)
        )

    def _trial(self, mixture: Mixture) -> Tried:
        """Score a mixture on the search passages."""
        budget, started = self._job.budget, time.monotonic()
        budget.seconds_to_deliver = 2 * self._trials.seconds_to_write
        if self._longest_trial and budget.left_to_search < self._longest_trial:
            raise OutOfTimeError
        candidate = self._candidate(mixture.picks)
        try:
            divergences = self._scored(candidate, self._scorer(mixture, candidate), self._sketched)
        except ModelError as failure:
            return Tried(failure=str(failure))
        finally:
            candidate.discard()
            self._longest_trial = max(self._longest_trial, time.monotonic() - started)
        estimates = steadied_estimates(self.gate.scores(self._searched, divergences), divergences)
        return Tried(estimates, mean_kl(divergences), budget_used=self._budget_used(estimates))

    def _budget_used(self, estimates: Sequence[Estimate]) -> float:
        """Return the share of the allowed KL that these drops take, with a margin."""
        # The margin is for the estimate's own error, and for the bound that the holdout will add.
        holdout_share = math.sqrt(len(self._searched) / len(self._holdout))
        standard_errors = 0.5 + 2.2 * holdout_share + self._job.request.strict
        shares = [0.0]
        for metric, limit, drop in zip(self.gate.metrics, self.limits, estimates, strict=True):
            most_margin = drop.value * _MOST_MARGIN / (1 - _MOST_MARGIN)
            margin = max(min(standard_errors * drop.standard_error, most_margin), 0)
            if (wanted := drop.value + margin) > 1e-6:
                shares.append((wanted / limit if limit else math.inf) ** metric.noise_exponent)
        return max(shares)

    def _scorer(self, mixture: Mixture, candidate: Candidate) -> Client:
        """Return this machine's client, unless these encodings lose more or less on the device."""
        here, there = self._trials.twin.client, self._trials.client
        kind, few = frozenset(mixture.picks), self._sketched[:_FEWEST]
        if here is not there and kind not in self._scorers:
            kls = (mean_kl(self._scored(candidate, client, few)) for client in (here, there))
            self._scorers[kind] = here if errors_agree(*kls) else there
        return self._scorers.get(kind, here)

    def _scored(
        self, candidate: Candidate, client: Client, sketched: Sequence[object]
    ) -> list[divergence.Divergence]:
        title, work = "Scoring a mixture of precisions", divergence.against_sketches
        cache = candidate.cache.within(client.is_remote)
        return self._runner.each(title, work, lambda: [candidate.load(0, client)], cache, sketched)

    def _recipe(self, picks: Sequence[int]) -> Recipe:
        name = recipe_in_words(self._sites.sites, picks, self._trials.rewrites)
        choices = (Choice(_MOVE, str(site), ENCODINGS[pick]) for site, pick in enumerate(picks))
        return Recipe(Scheme(name, {}), frozenset(choices))

    def _picks(self, recipe: Recipe) -> list[int]:
        chosen = recipe.of(_MOVE)
        return [ENCODINGS.index(chosen[str(site)]) for site in range(len(self._sites.sites))]

    def _candidate(self, picks: Sequence[int]) -> Candidate:
        return self._trials.candidate(self._sites.layers(picks))

    def _written(self, recipe: Recipe) -> Candidate:
        """Return the candidate whose files are laid out as the delivered ones."""
        return self._trials.candidate(self._sites.layers(self._picks(recipe)), is_trial=False)

    def _files(self, recipe: Recipe) -> Path:
        return self._written(recipe).written(list(self._model.source.parts))

    def _leaves_less_than(self, share: float) -> bool:
        budget = self._job.budget
        is_late = math.isfinite(budget.seconds) and budget.left_to_search < share * budget.seconds
        budget.has_cut_work |= is_late
        return is_late

    def _by(self, share: float) -> Callable[[int], bool]:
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


def _excluded(sites: Sequence[Site], request: Request) -> set[Site]:
    """A matrix takes those that share its input with it."""
    found, names = set(), [each.name for site in sites for each in site.matrices]
    for pattern in request.exclude:
        matching = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not matching:
            nearest = get_close_matches(pattern, names, cutoff=0.3) or names[:3]
            raise OptionError(
                f"No layer matches {pattern!r}. Names look like {', '.join(map(repr, nearest))}, "
                "and * matches any text."
            )
        found |= {site for site in sites if matching & {each.name for each in site.matrices}}
    for kind in request.exclude_types:
        if kind.lower() not in (*_EMBEDDING_TYPES, *_MATMUL_TYPES):
            raise OptionError(f"In a folder only MatMul and Gather are quantized, not {kind}.")
        found |= {e for e in sites if e.is_embedding == (kind.lower() in _EMBEDDING_TYPES)}
    return found
