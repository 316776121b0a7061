"""The course of a generative model's calibration, from its passages to a verdict."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import Literal

from narrowgauge.calibration import split
from narrowgauge.calibration.agreement import errors_agree
from narrowgauge.calibration.generative.fitting import Fitting
from narrowgauge.calibration.generative.offers import Sites
from narrowgauge.calibration.generative.trials import Candidate, FolderTrials
from narrowgauge.comparison.generation import FLOAT, OTHER, Checks, Timed, strays
from narrowgauge.data.passages import Corpus, Passage, originals
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.execution.client import Client
from narrowgauge.execution.generators import WorkerGenerator
from narrowgauge.formats.folder_source import Site
from narrowgauge.measure import divergence
from narrowgauge.measure.gate import badness, judge
from narrowgauge.measure.generation import Phases
from narrowgauge.measure.language import LanguageScores, kl_exponent, mean_kl
from narrowgauge.measure.metric import Drop, Estimate
from narrowgauge.options.request import Request
from narrowgauge.platforms import encodings
from narrowgauge.search.mixed_precision import ALPHAS, Mixture, MixtureSearch, mixtures
from narrowgauge.search.trials import OutOfTimeError

_CALIBRATION, _SEARCH = 48, 40
_HOLDOUT, _LARGE_HOLDOUT = 112, 512
"""An error rate moves in steps, and --strict has only the bound to go by, so both take more."""
_FEWEST = 8
_MOST_MARGIN = 0.4
"""Of a limit. Few samples prove nothing in any case, so they do not force a slow model either."""
_EMBEDDING_TYPES, _MATMUL_TYPES = ("gather", "embedding"), ("matmul", "gemm", "fullyconnected")


@dataclass(frozen=True)
class Tried:
    """A mixture, as the search samples saw it."""

    estimates: Sequence[Estimate] = ()
    kl: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Checked:
    mixture: Mixture
    candidate: Candidate
    timed: Timed | None = None
    scores: LanguageScores | None = None
    drops: Sequence[Drop] = ()
    checks: Checks | None = None
    verdict: Literal["met", "inconclusive"] | None = None
    objection: str | None = None
    """What generation showed, if that turned it down."""


class FolderCalibration:
    def __init__(
        self,
        trials: FolderTrials,
        request: Request,
        started: float,
        corpus: Corpus,
        validation: Corpus | None,
        local: Client | None,
    ) -> None:
        """`local` is this machine's client, where the trials' own is a device's."""
        self.trials, self.request, self.started = trials, request, started
        self.model, self._runner = trials.model, trials.runner
        self._progress, self._reference = trials.runner.progress, lambda: [trials.reference]
        self.excluded = _excluded(self.model.source.sites, request)
        self.encodings = encodings.for_matmuls(
            self.model.runtime.name, request.standard_operators, (request.batch_size or 1) > 1
        )
        self.tried: dict[Mixture, Tried] = {}
        self.search: MixtureSearch | None = None
        self.settings = trials.reference.settings
        self.scored_on_device = False
        self._probed: dict[frozenset[int], Client] = {}
        self._divide(corpus, validation)
        if local:
            trials.look_for_twin(local, self.calibration[0])

    def _divide(self, corpus: Corpus, validation: Corpus | None) -> None:
        """Into calibration, search and held-out passages, each with a reply to score."""
        own, others, seed = corpus.passages, (validation or corpus).passages, self.request.seed
        pools = _pools(own, others if validation else ())
        if self.request.search and not validation:
            self.split = split.three_ways(pools[0], seed)
        else:
            self.split = split.calibration_only(len(own), seed, search=True)
            if self.request.search:
                self.split = split.with_validation(self.split, pools[0], pools[1], seed)
        most = _LARGE_HOLDOUT if self.request.strict or self.model.is_speech else _HOLDOUT
        held = [others[at] for at in self.split.holdout[:most]]
        parts = (
            [own[at] for at in self.split.calibration[:_CALIBRATION]],
            [others[at] for at in self.split.search[:_SEARCH]],
            [replace(each, document="") for each in held] if self.split.leaks else held,
        )
        self.calibration, self.searched, self.holdout = (
            self._runner.with_replies(each, self._reference, self.trials.cache, self._by(share))
            for each, share in zip(parts, (0.05, 0.1, 0.2), strict=True)
        )
        self.gate = self._runner.gate_for(
            [*self.searched, *self.holdout] or self.calibration, self.request.threshold
        )
        self.timed_request = self.model.timed_request(self.calibration)

    def unchecked(self) -> Checked:
        """The runtime's usual encoding throughout."""
        self.trials.choose_rewrites(self.calibration[0], self.timed_request)
        with closing(self._fit(self.encodings[:1])):
            picks = self.sites.uniform(self.encodings[0])
        return Checked(Mixture(picks, 0, 0, 0), self._candidate(picks, is_trial=False))

    def decided(self, note_use: Callable[[], None]) -> Checked | None:
        """The first finalist to pass, or else the one that came closest, without a verdict."""
        self._note_use = note_use
        sketches = self._runner.each(
            "Running the float model",
            divergence.sketches,
            lambda: [self.trials.twin],
            self.trials.cache,
            self.searched,
            stop=self._by(0.25),
        )
        self._sketched = list(zip(self.searched, sketches, strict=False))
        self.searched = self.searched[: len(sketches)]
        if not all(math.isfinite(each.surprise) for each in sketches):
            raise ModelError("The float model gives NaN or infinity. Export it again.")
        with self._progress.step("Trying fused operators"):
            fused = self.trials.choose_rewrites(self.calibration[0], self.timed_request)
        with closing(self._fit(self.encodings)) as fitting:
            errors = fitting.errors(self.searched, lambda _: self._has_spent(0.6))
        if not any(errors) and not self.trials.rewrites:
            return None
        offers = self.sites.offers(errors, self.timed_request, *self._phases(fused))
        known = [mixture for each in offers for mixture in mixtures(each)]
        self.search = MixtureSearch(known, self._load, self._first_guess())
        failed = []
        for mixture, alpha in zip(self.search.finalists(), ALPHAS, strict=False):
            if checked := self._checked(mixture, alpha):
                if checked.verdict:
                    return checked
                failed.append(checked)
                checked.candidate.unload()
            # A later finalist is slower still.
            if (checked and not checked.scores) or self._has_spent(1):
                break
        return min(failed, key=self._badness, default=None)

    def _fit(self, wanted: Sequence[encodings.Encoding]) -> Fitting:
        cache = self.trials.cache.within(self.calibration, self.request.time_budget)
        fitting = Fitting(self.trials, wanted, self.excluded, cache)
        fitting.fit(self.calibration, self.request.objective == "size", self._by(0.35))
        self.calibration = self.calibration[: fitting.observed]
        self.sites = Sites(self.model.source.sites, fitting.choices)
        return fitting

    def _phases(self, fused: Timed | None) -> tuple[dict[str, Phases] | None, Phases | None]:
        """Of a model of each encoding, and of the original on the same clock."""
        if self.request.objective != "latency":
            return None, None
        self.trials.reference.unload()
        uniform = {encodings.FLOAT.name: self._candidate([0] * len(self.sites.sites))}
        with self._progress.step("Timing each kind of kernel"):
            for each in self.encodings:
                if self._runs(candidate := self._candidate(self.sites.uniform(each))):
                    uniform[each.name] = candidate
            phases = self.trials.timed(uniform, self.timed_request, briefly=True).phases
        for candidate in uniform.values():
            candidate.discard()
        original = phases[encodings.FLOAT.name]
        if fused:
            rows = zip(original, fused.phases[FLOAT], fused.phases[OTHER], strict=True)
            original = Phases(*(own * before / (after or 1) for own, before, after in rows))
        return phases, original

    def _runs(self, candidate: Candidate) -> bool:
        """An older runtime lacks some kernels."""
        try:
            work, passage = divergence.replies, self.calibration[:1]
            self._runner.once(work, lambda: [candidate.load()], candidate.cache, passage, 2)
        except ModelError:
            candidate.discard()
            return False
        return True

    def _first_guess(self) -> float:
        """The KL divergence that the limits might allow."""
        rows = zip(self.gate.metrics, self.gate.limits, strict=True)
        return min(
            limit / 100 if kl_exponent(m) == 1 else 5 * (limit / 100) ** 2 for m, limit in rows
        )

    def _load(self, mixture: Mixture) -> float:
        if self.tried and self._has_spent(0.7):
            raise OutOfTimeError
        candidate = self._candidate(mixture.picks)
        try:
            found = self._scored(candidate, self._scorer(mixture, candidate), self._sketched)
        except ModelError as failure:
            self.tried[mixture] = Tried(failure=str(failure))
            return math.inf
        finally:
            candidate.discard()
        scores = self.gate.scores(self.searched, found)
        self.tried[mixture] = Tried(estimates := scores.estimates(), scores.kl)
        # Room for the estimate's own error, and for the bound that the holdout will add.
        errors = 0.5 + 2.2 * math.sqrt(len(found) / len(self.holdout)) + self.request.strict
        loads = [0.0]
        for metric, limit, each in zip(self.gate.metrics, self.gate.limits, estimates, strict=True):
            margin = min(
                errors * each.standard_error, each.value * _MOST_MARGIN / (1 - _MOST_MARGIN)
            )
            if (wanted := each.value + max(margin, 0)) > 1e-6:
                loads.append((wanted / limit if limit else math.inf) ** kl_exponent(metric))
        return max(loads)

    def _scorer(self, mixture: Mixture, candidate: Candidate) -> Client:
        """This machine's, unless a probe shows that these encodings lose more or less there."""
        clients, kind = (self.trials.twin.client, self.trials.client), frozenset(mixture.picks)
        if clients[0] is not clients[1] and kind not in self._probed:
            kls = (mean_kl(self._scored(candidate, e, self._sketched[:_FEWEST])) for e in clients)
            differs = not errors_agree(*kls)
            self._probed[kind] = clients[differs]
            self.scored_on_device |= differs
        return self._probed.get(kind, clients[0])

    def _scored(
        self, candidate: Candidate, client: Client, sketched: Sequence[object]
    ) -> list[divergence.Divergence]:
        title, work = "Scoring a mixture of precisions", divergence.against_sketches
        cache = candidate.cache.within(client.is_remote)
        return self._runner.each(title, work, lambda: [candidate.load(0, client)], cache, sketched)

    def _checked(self, mixture: Mixture, alpha: float) -> Checked | None:
        try:
            return self._check(
                Checked(mixture, self._candidate(mixture.picks, is_trial=False)), alpha
            )
        except ModelError as failure:
            self.tried[mixture] = Tried(failure=str(failure))
            return None

    def _check(self, checked: Checked, alpha: float) -> Checked:
        candidate, gate = checked.candidate, self.gate
        rivals = dict.fromkeys(self.trials.rivals)
        with self._progress.step("Timing the finalist beside the float model"):
            timed = self.trials.timed(rivals | {OTHER: candidate}, self.timed_request)
        checked = replace(checked, timed=timed)
        is_better = all(timed.timings.ratio(OTHER, each).faster for each in rivals)
        if not (is_better if self.request.objective == "latency" else any(checked.mixture.picks)):
            return checked
        self._note_use()

        def pair(route: int) -> list[WorkerGenerator]:
            return [self.trials.reference, candidate.load(route)]

        pairs = [partial(pair, at) for at in range(len(self.model.source.layout.routes))]
        title, late = "Checking on held-out samples", self._by(1, fewest=24)
        found = self._runner.each(
            title, divergence.paired, pairs[0], candidate.cache, self.holdout, stop=late
        )
        scores = gate.scores(self.holdout, found)
        scores.require_missable(gate.limits)
        drops = scores.drops(alpha)
        checked = replace(checked, scores=scores, drops=drops)
        if verdict := judge(drops, gate.limits, self.request.strict):
            checks = self._runner.checks(pairs, candidate.cache, self.holdout, found)
            objection = strays(checks, scores, gate)
            checked = replace(checked, checks=checks, objection=objection)
            return checked if objection else replace(checked, verdict=verdict)
        return checked

    def _badness(self, checked: Checked) -> tuple[float, float]:
        if not checked.drops:
            return math.inf, math.inf
        return badness(checked.drops, self.gate.limits, self.request.strict)

    def _candidate(self, picks: Sequence[int], is_trial: bool = True) -> Candidate:
        return self.trials.candidate(self.sites.layers(picks), is_trial=is_trial)

    def _has_spent(self, share: float) -> bool:
        return time.monotonic() - self.started > share * (self.request.time_budget or math.inf)

    def _by(self, share: float, fewest: int = _FEWEST) -> Callable[[int], bool]:
        """The clock, unlike the scores, may cut samples short without biasing the bound."""
        return lambda done: done >= fewest and self._has_spent(share)


def _pools(*sets: Sequence[Passage]) -> list[split.Pool]:
    numbers = {each.document: at for at, each in enumerate(chain(*sets))}
    firsts = originals(chain(*sets))
    return [
        split.Pool([next(firsts).fingerprint for _ in own], [numbers[e.document] for e in own])
        for own in sets
    ]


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
