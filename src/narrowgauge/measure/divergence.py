"""Measures how far a generative model strays from its float original, passage by passage.

Logits are reduced where they are made, a few rows at a time, so that memory never grows with
vocabulary × samples. The functions that take Generators are run by the worker.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from narrowgauge.data.passages import Passage
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.generation import ENCODER, Generator, batch_of, source_of
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.outputs import log_softmax

LONGEST_TRANSCRIPT = 448
_SKETCHED = 64
_LEAST_LOG = -80.0
"""A token that is ruled out would give NaN in a difference, and denormal numbers are slow."""


class Divergence(NamedTuple):
    """How a model's distributions differ from float's, summed over a reply's tokens, in nats."""

    tokens: int
    float_surprise: float
    surprise: float
    kl: float
    distance: float
    """The total variation, which is about the chance that the best token changes."""
    agreed: int
    heard: tuple[int, ...] = ()
    """A clip's transcript, by real generation."""


class Sketch(NamedTuple):
    """A priority sample (Duffield et al., 2007) of the float model's distribution at each token.

    The likely tokens are all in it and a few stand for the rest, so sums over it are unbiased.
    """

    ids: Array
    logs: Array
    weights: Array
    best: Array
    surprise: float


def _log_rows(logits: Array) -> Iterator[Array]:
    for row in logits:
        with np.errstate(invalid="ignore"):
            yield np.maximum(log_softmax(row.astype(np.float32, copy=False)), _LEAST_LOG)


def exact(expected: Array, actual: Array, reply: Sequence[int]) -> Divergence:
    """Compare both models' full logits for one reply."""
    sums = np.zeros(4)
    for before, after, token in zip(_log_rows(expected), _log_rows(actual), reply):
        shares = np.exp(before)
        kl, distance = np.sum(shares * (before - after)), np.abs(shares - np.exp(after)).sum() / 2
        sums += -before[token], -after[token], np.maximum(kl, 0), distance
    agreed = int(np.sum(expected.argmax(axis=1) == actual.argmax(axis=1)))
    float_surprise, surprise, kl, distance = map(float, sums)
    return Divergence(len(reply), float_surprise, surprise, kl, distance, agreed)


def sketches(models: Sequence[Generator], passages: Sequence[Passage]) -> list[Sketch]:
    """Sketch the first model's distributions on each passage."""
    return [_sketch(models[0].logits(passage), passage.reply or ()) for passage in passages]


def _sketch(logits: Array, reply: Sequence[int]) -> Sketch:
    count, rows, surprise = min(_SKETCHED, logits.shape[1] - 1), [], 0.0
    luck = np.random.default_rng(list(reply)).exponential(size=2 * logits.shape[1]).astype("f")
    for position, (logs, token) in enumerate(zip(_log_rows(logits), reply)):
        priorities = logs + luck[position % len(logs) :][: len(logs)]
        next_best, *_ = chosen = np.argpartition(priorities, -count - 1)[-count - 1 :]
        ids = chosen[1:].astype(np.int32)
        rows.append((ids, logs[ids], np.exp(np.maximum(logs[ids], priorities[next_best]))))
        surprise -= float(logs[token])
    ids, logs, weights = map(np.stack, zip(*rows))
    return Sketch(ids, logs, weights, logits.argmax(axis=1), surprise)


def against_sketches(
    models: Sequence[Generator], pairs: Sequence[tuple[Passage, Sketch]]
) -> list[Divergence]:
    """Score the first model against float's sketches. `kl` and `distance` are then estimates."""
    scored = zip(unheard(models, pairs), pairs)
    return [own._replace(heard=_heard(models[0], passage)) for own, (passage, _) in scored]


def unheard(
    models: Sequence[Generator], pairs: Sequence[tuple[Passage, Sketch]]
) -> list[Divergence]:
    """Score as `against_sketches` does, but transcribe no clip."""
    return [_against_sketch(models[0], passage, sketch) for passage, sketch in pairs]


def _against_sketch(model: Generator, passage: Passage, sketch: Sketch) -> Divergence:
    """Score one passage. Its logits are freed on return, before those of the next are made."""
    logits, reply = model.logits(passage), passage.reply or ()
    rows = zip(_log_rows(logits), sketch.ids, reply)
    logs = np.array([row[np.append(ids, token)] for row, ids, token in rows], np.float64)
    gaps = logs[:, :-1] - sketch.logs
    kl = float(np.sum(sketch.weights * (np.expm1(gaps) - gaps)))
    distance = float(np.sum(sketch.weights * np.abs(np.expm1(gaps)))) / 2
    agreed, surprise = int(np.sum(logits.argmax(axis=1) == sketch.best)), -float(logs[:, -1].sum())
    return Divergence(len(reply), sketch.surprise, surprise, kl, distance, agreed)


def paired(models: Sequence[Generator], passages: Sequence[Passage]) -> list[Divergence]:
    """Measure how far the second model strays from the first, or one model from itself."""
    return [_paired(models, passage) for passage in passages]


def _paired(models: Sequence[Generator], passage: Passage) -> Divergence:
    """Score one passage. Its logits are freed on return, before those of the next are made."""
    logits = [model.logits(passage) for model in models]
    heard = _heard(models[1], passage) if models[1:] else passage.reply or ()
    return exact(logits[0], logits[-1], passage.reply or ())._replace(heard=heard)


def _heard(model: Generator, passage: Passage) -> tuple[int, ...]:
    """Transcribe a clip by real generation. A passage of text gives nothing."""
    if passage.source is None or isinstance(passage.source, tuple):
        return ()
    unsettled = replace(passage, prompt=model.decoding.start)
    return tuple(model.answered(unsettled, LONGEST_TRANSCRIPT)[1])


def replies(
    models: Sequence[Generator], passages: Sequence[Passage], most: int
) -> list[tuple[list[int], list[int]]]:
    """Generate the first model's reply to each passage, and return it with its prompt."""
    return [models[0].answered(passage, most) for passage in passages]


def replies_of_each(
    models: Sequence[Generator], passages: Sequence[Passage], most: int
) -> list[list[tuple[list[int], list[int]]]]:
    """Generate every model's reply to each passage."""
    return [replies([model], passages, most) for model in models]


def through_cache(
    models: Sequence[Generator], passage: Passage, steps: int
) -> tuple[Divergence, Divergence]:
    """Compare two models on a reply's start, read at once, and on its end, through the KV cache."""
    reply = passage.reply or ()
    steps = min(steps, len(reply) - 1)
    cut, first = len(passage.tokens) - steps, len(reply) - steps
    start, scored = batch_of(passage.tokens[:cut]), slice(len(passage.prompt) - 1, None)
    before, after = (
        model.start(start, model.encode(source_of(passage)))[0, scored] for model in models
    )
    at_once = exact(before, after, reply[:first])
    # A row of logits keeps all of its run's alive, and with no KV cache a step gives all of them.
    # So these are freed, and each step's row is copied.
    stepped = np.empty((len(models), steps, before.shape[1]), before.dtype)
    del before, after
    for model, rows in zip(models, stepped):
        for row, token in zip(rows, passage.tokens[cut:]):
            row[:] = model.step(np.array([token], np.int64))[0]
    return at_once, exact(stepped[0], stepped[1], reply[first:])


def padded_batch(models: Sequence[Generator], passage: Passage) -> Array:
    """Return some log-probabilities for a padded batch of two, and for two further steps."""
    model, tokens, source = models[0], batch_of(passage.tokens[:12]), source_of(passage)
    context = model.encode(None if source is None else np.concatenate([source, source[..., ::-1]]))
    tokens, mask = np.concatenate([tokens, tokens[:, ::-1]]), np.ones((2, tokens.size), np.int64)
    if source is None:
        mask[1, : tokens.shape[1] // 2] = 0
    elif source.dtype.kind != "f":
        context["encoder_attention_mask"][1, source.shape[1] // 2 + 1 :] = 0
    rows = [model.start(tokens, context, mask)[mask == 1]]
    rows += [model.step(tokens[:, 0]) for _ in range(2)]
    return np.array([row[:2048] for row in _log_rows(np.concatenate(rows))])


def taps(models: Sequence[Generator], passage: Passage) -> Outputs:
    """Run the first model, and return the input of each of its sites."""
    models[0].logits(passage)
    return models[0].taps


def with_offsets(
    models: Sequence[Generator], passage: Passage, trials: Sequence[Mapping[str, Array]]
) -> list[float]:
    """Return the KL divergence, summed over tokens, that each set of offsets causes."""
    model, divergences = models[0], []
    context = model.encode(source_of(passage))
    expected = model.logits(passage, context).copy()  # to free the rows of the prompt
    in_encoder = {port.name for port in model.sessions[ENCODER].inputs} if context else set()
    for offsets in trials:
        model.offsets = dict(offsets)
        own_context = None if in_encoder & offsets.keys() else context
        divergences.append(
            exact(expected, model.logits(passage, own_context), passage.reply or ()).kl
        )
    return divergences
