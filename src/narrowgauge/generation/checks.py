"""The checks of a generative model: through its KV cache, on longer texts and in a padded batch."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, cycle, islice
from typing import NamedTuple

from narrowgauge.data.passages import Passage
from narrowgauge.errors import ModelError, RuntimeLostError
from narrowgauge.execution.run_folder import Cache
from narrowgauge.generation.passage_runner import Models, PassageRunner
from narrowgauge.measure import divergence
from narrowgauge.measure.checks import Check
from narrowgauge.measure.divergence import Divergence
from narrowgauge.measure.generation import Phases, TimedRequest
from narrowgauge.measure.language import KL_ALLOWANCE, mean_kl
from narrowgauge.measure.padded_batch import in_batch_and_alone
from narrowgauge.measure.timing import Timing
from narrowgauge.report.generation import Generation, Reply

USUAL_BATCH, _LARGEST_BATCH = 8, 32

_STEPPED_TOKENS, _STEPS, _LONG_TEXTS, _BATCHES = 192, 32, 2, 2
_FEWEST_STEPS = 2
_CHANCE_ON_OTHER_TOKENS = 2.0
"""A few hundred tokens measure a divergence to well within this factor."""
_CHANCE_ON_THE_SAME_TOKENS = 1.5


class GenerationChecks(NamedTuple):
    """KL divergences from the float model, in nats per token. None is for a check not made."""

    usual_kl: float
    """On the same passages, each read alone and in one pass."""
    cache_kl: float | None
    long_kl: float | None
    long_length: int | None
    batch_kl: float | None
    unbatched_kl: float | None
    """The KL divergence on the rows of the batch, run one at a time."""
    batch_size: int

    def as_checks(self, limits: Sequence[float]) -> list[Check]:
        """Return them in the form in which they are judged."""
        rows = (
            (
                "token by token through its cache",
                self.cache_kl,
                self.usual_kl,
                _CHANCE_ON_OTHER_TOKENS,
            ),
            (
                f"on texts of {self.long_length} tokens",
                self.long_kl,
                self.usual_kl,
                _CHANCE_ON_OTHER_TOKENS,
            ),
            (
                f"in a padded batch of {self.batch_size}",
                self.batch_kl,
                self.unbatched_kl,
                _CHANCE_ON_THE_SAME_TOKENS,
            ),
        )
        tolerable = KL_ALLOWANCE * min(limits) / 100
        return [
            Check(use, kl, usual or 0.0, tolerable, chance, is_kl=True)
            for use, kl, usual, chance in rows
            if kl is not None
        ]

    def holds_for(
        self, passages: Sequence[Passage], is_speech: bool, any_batch: bool
    ) -> tuple[str, str]:
        """Name what was checked. With `any_batch`, no scale of the model spans the batch."""
        longest = max(len(passage.text) for passage in passages)
        extent = "greedy transcripts" if is_speech else f"texts of up to {longest:,} tokens"
        if self.batch_kl is None:
            return extent, "batches of 1"
        return extent, "batches of any size" if any_batch else f"batches of 1 and {self.batch_size}"


def run_checks(
    runner: PassageRunner,
    pairs: Sequence[Models],
    cache: Cache,
    passages: Sequence[Passage],
    batch_size: int | None = None,
    effort: float = 1.0,
) -> GenerationChecks:
    """Run the checks. `pairs` are the float model and the other, in each form of its decoder.

    An `effort` below 1 runs them on fewer tokens.
    """
    steps = max(_FEWEST_STEPS, round(effort * _STEPS))
    stepped = _enough_to_step(passages, effort * _STEPPED_TOKENS)
    long_texts = _long_texts(runner, passages)[: math.ceil(effort * _LONG_TEXTS)]
    size = min(max(batch_size or USUAL_BATCH, 2), _LARGEST_BATCH, len(passages) + 1)
    with runner.progress.step("Generating through the cache, and in a padded batch"):
        controls = list(dict.fromkeys([*stepped, *passages[:_LONG_TEXTS]]))
        usual = runner.once(divergence.paired, pairs[0], cache, controls)
        far = [
            runner.once(divergence.through_cache, pairs[0], cache, text, steps)
            for text in long_texts
        ]
        rows = cycle(passages)
        batches = [list(islice(rows, size)) for _ in range(math.ceil(effort * _BATCHES))]
        batch_kl, unbatched_kl = _padded_kls(runner, pairs[0], cache, batches)
        by_route = [
            [
                runner.once(divergence.through_cache, pair, cache.within(route), passage, steps)
                for passage in stepped
            ]
            for route, pair in enumerate(pairs)
        ]
    return GenerationChecks(
        mean_kl(usual),
        max(map(_cache_kl, by_route)) if stepped else None,
        mean_kl(list(chain(*far))) if far else None,
        max((len(text.text) for text in long_texts), default=None),
        batch_kl,
        unbatched_kl,
        size,
    )


def _padded_kls(
    runner: PassageRunner, pair: Models, cache: Cache, batches: Sequence[Sequence[Passage]]
) -> tuple[float | None, float | None]:
    """Return the KL in the batches and of their rows alone, unless the float model takes none."""
    try:
        results = [runner.once(in_batch_and_alone, pair, cache, batch) for batch in batches]
    except RuntimeLostError:
        raise
    except ModelError:
        with suppress(ModelError):
            runner.once(
                in_batch_and_alone, lambda: [pair()[0]] * 2, cache.within("float"), batches[0]
            )
            return math.inf, 0.0
        return None, None
    in_batch, alone = (list(chain(*parts)) for parts in zip(*results, strict=True))
    return mean_kl(in_batch), mean_kl(alone)


def _long_texts(runner: PassageRunner, passages: Sequence[Passage]) -> list[Passage]:
    """Join passages to twice the length of the longest, as far as the model has room."""
    longest = max(len(passage.text) for passage in passages)
    length = min(2 * longest, runner.model.decoding.positions)
    if runner.model.is_speech or length <= longest:
        return []
    tokens = cycle(chain.from_iterable(passage.text for passage in passages))
    texts = []
    for passage in passages[:_LONG_TEXTS]:
        text = tuple(islice(tokens, length))
        if passage.source is not None:
            texts.append(replace(passage, source=text))
        else:
            texts.append(replace(passage, prompt=text[:1], reply=text[1:]))
    return texts


def _cache_kl(results: Sequence[tuple[Divergence, Divergence]]) -> float:
    """Return the KL of stepping through the KV cache, which a good first step cannot vouch for."""
    return max(mean_kl([stepped for _, stepped in results]), mean_kl(list(chain(*results))))


def _enough_to_step(passages: Sequence[Passage], wanted_tokens: float) -> list[Passage]:
    """Pick the first passages whose replies together have the wanted number of tokens."""
    chosen, count = [], 0
    for passage in passages:
        if count < wanted_tokens and (steps := min(_STEPS, len(passage.reply or ()) - 1)) > 0:
            chosen.append(passage)
            count += steps
    return chosen


def generation_of(
    request: TimedRequest,
    float_timing: Timing,
    timing: Timing,
    checks: GenerationChecks | None,
    replies: Sequence[Reply],
) -> Generation:
    """Return a result's figures on generation."""
    before, after = Phases(*float_timing.phases), Phases(*timing.phases)
    return Generation(
        prompt_length=request.prompt_length,
        reply_length=request.reply_length,
        first_token_ms=after.first_token,
        float_first_token_ms=before.first_token,
        tokens_per_second=after.tokens_per_second,
        float_tokens_per_second=before.tokens_per_second,
        cache_kl=checks and checks.cache_kl,
        long_kl=checks and checks.long_kl,
        long_length=checks and checks.long_length,
        batch_kl=checks and checks.batch_kl,
        replies=tuple(replies),
    )
