"""Runs a generative model beside its float original: to score it, time it, or generate."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from narrowgauge.data.passages import Passage
from narrowgauge.errors import DataError
from narrowgauge.execution.generators import WorkerGenerator, generate
from narrowgauge.execution.run_folder import Cache
from narrowgauge.generation.checkpoint import Checkpoint
from narrowgauge.measure import divergence
from narrowgauge.measure.divergence import Divergence
from narrowgauge.measure.generation import TimedRequest, time_requests
from narrowgauge.measure.language import LanguageGate
from narrowgauge.measure.timing import TimingMethod, Timings
from narrowgauge.progress import Progress
from narrowgauge.report.generation import Reply

T = TypeVar("T")
Models: TypeAlias = Callable[[], Sequence[WorkerGenerator]]
"""A function that loads the models.

It is called only if the run folder lacks the answer, since a candidate must first be written.
"""

_OWN_REPLY = 48
"""The most tokens of the float model's reply to a prompt that comes with none."""
_SHOWN, _SHOWN_TOKENS = 3, 24


@dataclass
class PassageRunner:
    """Runs work on passages in a worker, and saves it. Each `cache` must be that of its models."""

    model: Checkpoint
    progress: Progress
    chunk: int = 8
    """The passages that go to the worker at a time, and between two looks at the clock."""

    def for_each(
        self,
        title: str,
        work: Callable[..., list[T]],
        models: Models,
        cache: Cache,
        items: Sequence[Any],
        *arguments: object,
        stop: Callable[[int], bool] = lambda done: False,
    ) -> list[T]:
        """Return `work`'s result for each item, or for as many as were done when `stop` said so."""
        results: list[T] = []
        with self.progress.step(title, len(items)) as advance:
            while len(results) < len(items) and not stop(len(results)):
                chunk = items[len(results) : len(results) + self.chunk]
                results += self.once(work, models, cache, chunk, *arguments)
                for _ in chunk:
                    advance()
        return results

    def with_replies(
        self,
        passages: Sequence[Passage],
        reference: Models,
        cache: Cache,
        stop: Callable[[int], bool] = lambda done: False,
    ) -> list[Passage]:
        """Give passages without a reply the float model's, or drop them once `stop` says so."""
        if not (wanting := [passage for passage in passages if passage.reply is None]):
            return list(passages)
        most = self.model.options.reply_length or _OWN_REPLY
        most = divergence.LONGEST_TRANSCRIPT if self.model.is_speech else most
        title = "Generating the float model's replies"
        replies = self.for_each(
            title, divergence.replies, reference, cache, wanting, most, stop=stop
        )
        answered = {
            passage: replace(passage, prompt=tuple(prompt), reply=tuple(reply))
            for passage, (prompt, reply) in zip(wanting, replies, strict=False)
        }
        return [
            answered.get(passage, passage)
            for passage in passages
            if passage.reply is not None or passage in answered
        ]

    def gate_for(self, passages: Sequence[Passage], threshold: float | None) -> LanguageGate:
        """Build the Gate, without transcripts that the float model gets nearly all wrong."""
        labelled = all(passage.transcript is not None for passage in passages)
        gate = self.model.gate(passages, labelled, threshold)
        pairs = gate.scores(passages, as_float(passages)).pairs()
        if labelled and (doubt := next(filter(None, (m.doubt(was) for m, was, _ in pairs)), None)):
            problem = doubt.partition(" Check")[0]
            if self.model.options.labels:
                raise DataError(f"{problem} Check the transcripts, or give --labels none.")
            logging.getLogger(__name__).warning(
                "%s So the float model's own text takes the transcripts' place.", problem
            )
            return self.model.gate(passages, False, threshold)
        return gate

    def replies(
        self,
        pair: Models,
        cache: Cache,
        passages: Sequence[Passage],
        divergences: Sequence[Divergence],
    ) -> list[Reply]:
        """Return a few replies of both models, to show side by side."""
        decode = self.model.tokenizer.decode
        if self.model.is_speech:
            heard = [
                Reply(
                    prompt=passage.name,
                    float_text=decode(passage.reply or ()),
                    text=decode(own.heard),
                )
                for passage, own in zip(passages, divergences, strict=False)
            ]
            return sorted(heard, key=lambda reply: reply.text == reply.float_text)[:_SHOWN]
        asked = [
            replace(passage, prompt=passage.tokens[:_SHOWN_TOKENS])
            if len(passage.prompt) == 1 and not passage.source
            else passage
            for passage in passages[:_SHOWN]
        ]
        answers = self.once(divergence.replies_of_each, pair, cache, asked, _SHOWN_TOKENS)
        return [
            Reply(
                prompt=decode(
                    question.source if isinstance(question.source, tuple) else question.prompt
                ),
                float_text=decode(before),
                text=decode(after),
            )
            for question, (_, before), (_, after) in zip(asked, *answers, strict=True)
        ]

    def once(self, work: Callable[..., T], models: Models, cache: Cache, *arguments: object) -> T:
        """Do `work` on the models, unless the run folder has its answer."""
        own = cache.within(work.__name__, arguments)
        return own.once("scores", lambda: generate(work, models(), *arguments))


def as_float(passages: Sequence[Passage]) -> list[Divergence]:
    """Return the float model's own divergences, whose transcripts are the passages' replies."""
    return [Divergence(1, 0.0, 0.0, 0.0, 0.0, 1, passage.reply or ()) for passage in passages]


def time_generators(
    generators: Mapping[str, WorkerGenerator], request: TimedRequest, method: TimingMethod
) -> Timings:
    """Time the same request on each, in turns."""
    names, requests = list(generators), [request] * len(generators)
    models = list(generators.values())
    return generate(time_requests, models, names, requests, method, more=math.inf)
