"""A generative model beside its float original: scored on passages, timed, and made to generate."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from typing import Any, NamedTuple, TypeAlias, TypeVar

from narrowgauge.data.passages import Passage
from narrowgauge.errors import DataError
from narrowgauge.execution.generators import WorkerGenerator, generate
from narrowgauge.execution.run_folder import Cache
from narrowgauge.measure import divergence
from narrowgauge.measure.divergence import Divergence
from narrowgauge.measure.generation import Phases, TimedRequest, time_requests
from narrowgauge.measure.language import LanguageGate, LanguageScores, mean_kl
from narrowgauge.measure.metric import Drop
from narrowgauge.measure.timing import Timings
from narrowgauge.options.folders import GenerativeModel
from narrowgauge.progress import Progress
from narrowgauge.report.generation import Generation, Reply
from narrowgauge.report.outcomes import MetricOutcome, outcome_of

T = TypeVar("T")
Models: TypeAlias = Callable[[], Sequence[WorkerGenerator]]
"""Called only where the run folder lacks the answer, since a candidate must first be written."""

FLOAT, OTHER = "float", "other"
_CHUNK = 8
_OWN_REPLY = 48
"""Tokens of the float model's reply to a prompt that comes with none."""
_STEPPED_TOKENS, _STEPS, _LONG_TEXTS, _SHOWN, _SHOWN_TOKENS = 192, 32, 2, 3, 24
_TIMED_SECONDS = 1.0
_STRAYS = 2.0
"""A few hundred tokens measure a divergence to well within this factor."""


class Timed(NamedTuple):
    timings: Timings
    phases: dict[str, Phases]


class Checks(NamedTuple):
    cache_kl: float | None
    long_kl: float | None
    long_length: int | None
    replies: Sequence[Reply]


@dataclass
class PassageRunner:
    """Each `cache` must be that of the models beside it."""

    model: GenerativeModel
    progress: Progress
    timing_iterations: int | None = None

    def each(
        self,
        title: str,
        work: Callable[..., list[T]],
        models: Models,
        cache: Cache,
        items: Sequence[Any],
        *arguments: object,
        stop: Callable[[int], bool] = lambda done: False,
    ) -> list[T]:
        """A result for each item, or for as many as were done when `stop` said so."""
        found: list[T] = []
        with self.progress.step(title, len(items)) as advance:
            while len(found) < len(items) and not stop(len(found)):
                chunk = items[len(found) : len(found) + _CHUNK]
                found += self.once(work, models, cache, chunk, *arguments)
                for _ in chunk:
                    advance()
        return found

    def with_replies(
        self,
        passages: Sequence[Passage],
        reference: Models,
        cache: Cache,
        stop: Callable[[int], bool] = lambda done: False,
    ) -> list[Passage]:
        """Those without one get the float model's, or are left out once `stop` says so."""
        if not (wanting := [each for each in passages if each.reply is None]):
            return list(passages)
        most = self.model.given.get("reply_length") or _OWN_REPLY
        most = divergence.LONGEST_TRANSCRIPT if self.model.is_speech else most
        title = "Generating the float model's replies"
        found = self.each(title, divergence.replies, reference, cache, wanting, most, stop=stop)
        answered = {
            each: replace(each, prompt=tuple(prompt), reply=tuple(reply))
            for each, (prompt, reply) in zip(wanting, found, strict=False)
        }
        return [answered.get(e, e) for e in passages if e.reply is not None or e in answered]

    def gate_for(self, passages: Sequence[Passage], threshold: float | None) -> LanguageGate:
        """Transcripts that the float model gets nearly all wrong could show no drop."""
        labelled = all(each.transcript is not None for each in passages)
        gate = self.model.gate(labelled, threshold)
        pairs = gate.scores(passages, as_float(passages)).pairs
        if labelled and (doubt := next(filter(None, (m.doubt(was) for m, was, _ in pairs)), None)):
            problem = doubt.partition(" Check")[0]
            if self.model.given.get("labels"):
                raise DataError(f"{problem} Check the transcripts, or give --labels none.")
            logging.getLogger(__name__).warning(
                "%s So the float model's own text takes the transcripts' place.", problem
            )
            return self.model.gate(False, threshold)
        return gate

    def timed(
        self, names: Sequence[str], models: Models, cache: Cache, request: TimedRequest
    ) -> Timed:
        def measure() -> tuple[dict[str, Any], dict[str, Phases]]:
            method = [request] * len(names), _TIMED_SECONDS * len(names), self.timing_iterations
            timings, phases = generate(time_requests, models(), names, *method, more=math.inf)
            return dict(timings), phases

        own = cache.within(names, request, self.timing_iterations)
        timings, phases = own.once("timings", measure)
        return Timed(Timings(timings), phases)

    def checks(
        self,
        pairs: Sequence[Models],
        cache: Cache,
        passages: Sequence[Passage],
        found: Sequence[Divergence],
    ) -> Checks:
        """`pairs` are the float model with the other, loaded in each way that it can be."""
        stepped, long_texts = _enough_to_step(passages), self._long_texts(passages)
        with self.progress.step("Generating through the cache"):
            by_route = [
                [
                    self.once(divergence.through_cache, pair, cache.within(at), each, _STEPS)
                    for each in stepped
                ]
                for at, pair in enumerate(pairs)
            ]
            far = [
                self.once(divergence.through_cache, pairs[0], cache, e, _STEPS) for e in long_texts
            ]
            replies = self._replies(pairs[0], cache, passages, found)
        return Checks(
            max(map(_cache_kl, by_route)) if stepped else None,
            mean_kl(list(chain(*far))) if far else None,
            max((len(each.text) for each in long_texts), default=None),
            replies,
        )

    def _long_texts(self, passages: Sequence[Passage]) -> list[Passage]:
        """Passages joined to twice the length of the longest, as far as the model has room."""
        longest = max(len(each.text) for each in passages)
        length = min(2 * longest, self.model.decoding.positions)
        if self.model.is_speech or length <= longest:
            return []
        tokens = cycle(chain.from_iterable(each.text for each in passages))
        found = []
        for each in passages[:_LONG_TEXTS]:
            text = tuple(islice(tokens, length))
            if each.source is not None:
                found.append(replace(each, source=text))
            else:
                found.append(replace(each, prompt=text[:1], reply=text[1:]))
        return found

    def _replies(
        self, pair: Models, cache: Cache, passages: Sequence[Passage], found: Sequence[Divergence]
    ) -> list[Reply]:
        decode = self.model.tokenizer.decode
        if self.model.is_speech:
            heard = [
                Reply(prompt=each.name, float_text=decode(each.reply or ()), text=decode(own.heard))
                for each, own in zip(passages, found, strict=False)
            ]
            return sorted(heard, key=lambda each: each.text == each.float_text)[:_SHOWN]
        asked = [
            replace(e, prompt=e.tokens[:_SHOWN_TOKENS])
            if len(e.prompt) == 1 and not e.source
            else e
            for e in passages[:_SHOWN]
        ]
        answers = self.once(divergence.replies_of_each, pair, cache, asked, _SHOWN_TOKENS)
        return [
            Reply(
                prompt=decode(each.source if isinstance(each.source, tuple) else each.prompt),
                float_text=decode(before),
                text=decode(after),
            )
            for each, (_, before), (_, after) in zip(asked, *answers, strict=True)
        ]

    def once(self, work: Callable[..., T], models: Models, cache: Cache, *arguments: object) -> T:
        """`work` on the models, unless the run folder has its answer."""
        own = cache.within(work.__name__, arguments)
        return own.once("scores", lambda: generate(work, models(), *arguments))


def as_float(passages: Sequence[Passage]) -> list[Divergence]:
    """Enough to score the float model's transcripts, which are the passages' replies."""
    return [Divergence(1, 0.0, 0.0, 0.0, 0.0, 1, each.reply or ()) for each in passages]


def _cache_kl(found: Sequence[tuple[Divergence, Divergence]]) -> float:
    """The first step may have a file of its own, and must not hide a fault in the later ones."""
    return max(mean_kl([stepped for _, stepped in found]), mean_kl(list(chain(*found))))


def _enough_to_step(passages: Sequence[Passage]) -> list[Passage]:
    chosen, count = [], 0
    for each in passages:
        if count < _STEPPED_TOKENS and (steps := min(_STEPS, len(each.reply or ()) - 1)) > 0:
            chosen.append(each)
            count += steps
    return chosen


def strays(checks: Checks, scores: LanguageScores, gate: LanguageGate) -> str | None:
    """A sentence, where generation is far worse than both the scores and the threshold allow."""
    allowed = _STRAYS * max(scores.kl, min(gate.limits) / 100, 1e-6)
    places = {
        "token by token through its cache": checks.cache_kl,
        f"on texts of {checks.long_length} tokens": checks.long_kl,
    }
    for place, kl in places.items():
        if kl is not None and kl > allowed:
            return f"Run {place}, its kl is {kl:.3g}, against {scores.kl:.3g} on the samples."
    return None


def outcomes_of(
    scores: LanguageScores, drops: Sequence[Drop], gate: LanguageGate
) -> list[MetricOutcome]:
    """A metric that is only reported has a threshold that any model is within."""
    rows = zip(scores.pairs, drops, gate.limits, strict=True)
    return [
        outcome_of(*pair, drop, limit)
        if math.isfinite(limit)
        else outcome_of(*pair, drop, max(100.0, drop.bound)).model_copy(update={"guarded": False})
        for pair, drop, limit in rows
    ]


def generation_of(request: TimedRequest, timed: Timed, checks: Checks | None) -> Generation:
    """For a result."""
    before, after = timed.phases[FLOAT], timed.phases[OTHER]
    return Generation(
        prompt_length=request.prompt_length,
        reply_length=request.reply_length,
        first_token_ms=after.first_token,
        float_first_token_ms=before.first_token,
        tokens_per_second=after.tokens_per_second,
        float_tokens_per_second=before.tokens_per_second,
        **(checks._asdict() if checks else {}),
    )


def holds_for(
    model: GenerativeModel, passages: Sequence[Passage], any_batch: bool = False
) -> tuple[str, ...]:
    """What the scores were taken on."""
    longest = max(len(each.text) for each in passages)
    extent = "greedy transcripts" if model.is_speech else f"texts of up to {longest:,} tokens"
    return extent, "batches of any size" if any_batch else "batches of 1"
