"""Ranking each block's neurons or heads, finding what their loss costs, and refitting the rest."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from narrowgauge.calibration.moves.parts import Batch, Held, Parts
from narrowgauge.data.samples import Sample
from narrowgauge.data.spool import Spool
from narrowgauge.errors import ModelError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.output_error import OutputError, mean_error
from narrowgauge.measure.outputs import attention_mask
from narrowgauge.passes.blocks import Block
from narrowgauge.passes.pruning import Pruning, channels_of
from narrowgauge.progress import Progress
from narrowgauge.quantize.regression import Moments, correction, removal_order

_LEVELS = 16
_ROUND_SIZES = (64, 16, 4, 1)
"""Kernels work on tiles of such widths, and a remainder costs a whole one."""


class Ranking(NamedTuple):
    order: Array
    """The units, from the most to the least needed."""
    errors: dict[int, float]
    """In the block's own result, by the count of units kept. With half of them it is 1."""
    halved: Held
    """The `channels` that are then kept, with their `weights` and `bias`."""


class Refitter:
    def __init__(
        self,
        parts: Parts,
        blocks: Sequence[Block],
        samples: Iterable[Sample],
        progress: Progress,
        check_time: Callable[[], None],
    ) -> None:
        self._parts, self._blocks, self._progress = parts, blocks, progress
        self._check_time = check_time
        self._spool = Spool()
        self._floats = [parts.batches(samples, self._spool)]
        """What goes into each part, in the whole model."""
        self.rankings: dict[str, Ranking] = {}
        with progress.step("Ranking neurons and heads", len(blocks)) as advance:
            for position in range(len(blocks)):
                self._survey(position)
                advance()

    def probe(
        self, names: Collection[str], samples: Iterable[Sample], error: OutputError
    ) -> dict[str, float]:
        """The output error with each of these blocks halved, and all the others whole."""
        title, spools = "Finding the blocks that matter least", [Spool()]
        with closing(spools[0]), self._progress.step(title, len(self._blocks)) as advance:
            streams = {"": self._parts.batches(samples, spools[0])}
            for position, block in enumerate(self._blocks):
                spools.append(Spool())
                streams = self._advanced(position, streams, block.name in names, spools[-1])
                if position:
                    spools.pop(1).close()
                advance()
            with closing(spools[1]):
                ends = self._parts.run(
                    len(self._blocks), [batch for s in streams.values() for batch in s]
                )
                batches = streams.pop("")
                whole = [next(ends) for _ in batches]
                return {
                    name: mean_error(
                        [
                            error.measure(*row)[0]
                            for batch, expected in zip(batches, whole, strict=True)
                            for row in self._by_sample(batch, next(ends), expected)
                        ]
                    )
                    for name in streams
                }

    def refit(self, counts: Mapping[str, int]) -> dict[str, Pruning]:
        """In order, so that each layer also makes up for the errors of those before it."""
        places = [position for position, block in enumerate(self._blocks) if block.name in counts]
        found, batches = dict[str, Pruning](), self._floats[places[0]]
        steps = range(places[0], places[-1] + 1)
        with closing(Spool()) as spool, self._progress.step("Refitting", len(steps)) as advance:
            for index in steps:
                block = self._blocks[index]
                batches, pruning = self._step(index, batches, counts.get(block.name), spool)
                found |= {block.name: pruning} if pruning else {}
                advance()
        return found

    def _survey(self, at: int) -> None:
        block, after = self._blocks[at], []
        weights, bias = _weights_of(block)
        moments = Moments(block.last.bias is not None)
        for batch, inputs, stream in self._run(at, self._floats[at]):
            moments.add(_rows(batch, inputs))
            result = {block.last.outputs[0]: _times(inputs, weights) + bias}
            after.append(batch.carrying(self._spool, result | stream))
        self._floats.append(after)
        covariance, counts = moments.covariances()[0], _counts(block)
        if not counts or not np.isfinite(covariance).all():
            return
        with suppress(np.linalg.LinAlgError, ModelError):
            order, errors = removal_order(covariance, weights, block.width, counts)
            half = min(counts, key=lambda count: abs(count - block.units / 2))
            kept, dropped = (channels_of(np.sort(e), block.width) for e in np.split(order, [half]))
            cross = covariance[np.ix_(kept, dropped)] @ weights[:, dropped].T
            mean = np.append(moments.mean[kept], weights[:, dropped] @ moments.mean[dropped])
            pruning = _solved(block, kept, covariance[np.ix_(kept, kept)], cross, mean)
            weights, bias = _refitted(block, pruning)
            shares = np.divide(errors, errors[counts.index(half)] or 1.0).tolist()
            halved = Held(self._spool, {"channels": kept, "weights": weights, "bias": bias})
            self.rankings[block.name] = Ranking(
                order, dict(zip(counts, shares, strict=True)), halved
            )

    def _advanced(
        self, at: int, streams: Mapping[str, list[Batch]], halves: bool, spool: Spool
    ) -> dict[str, list[Batch]]:
        """Streams go by the block that was halved in them, and one more may branch off here."""
        block, found = self._blocks[at], {name: list[Batch]() for name in streams}
        (weights, bias), result = _weights_of(block), block.last.outputs[0]
        half = self.rankings[block.name].halved.read() if halves else None
        names = (name for name, batches in streams.items() for _ in batches)
        ends = self._run(at, [each for batches in streams.values() for each in batches])
        for name, (batch, inputs, stream) in zip(names, ends, strict=True):
            values = _times(inputs, weights) + bias
            found[name].append(batch.carrying(spool, {result: values} | stream))
            if half and not name:
                values = _times(inputs.take(half["channels"], -1), half["weights"]) + half["bias"]
                halved = batch.carrying(spool, {result: values} | stream)
                found.setdefault(block.name, []).append(halved)
        return found

    def _step(
        self, at: int, batches: list[Batch], count: int | None, spool: Spool
    ) -> tuple[list[Batch], Pruning | None]:
        block, pruning = self._blocks[at], None
        order = np.arange(block.units) if count is None else self.rankings[block.name].order[:count]
        kept, result = channels_of(np.sort(order), block.width), block.last.outputs[0]
        weights, bias = _weights_of(block)
        weights, moments, held = weights[:, kept], Moments(block.last.bias is not None), []
        for (batch, whole, stream), goal in zip(
            self._run(at, batches), self._floats[at + 1], strict=True
        ):
            inputs = whole.take(kept, axis=-1)
            held.append((batch, spool.put(inputs), Held(spool, stream)))
            if count is not None and goal.carried:
                wanted = goal.carried.read()
                lacking = wanted[result] - _times(inputs, weights) - bias
                for name in stream if _joins_directly(block, lacking, stream) else ():
                    lacking += wanted[name] - stream[name]
                moments.add(_rows(batch, inputs), _rows(batch, lacking))
        if count is not None:
            pruning = _solved(block, kept, *moments.covariances(), moments.mean)
            weights, bias = _refitted(block, pruning)
        after = [
            batch.carrying(spool, {result: _times(spool.get(slot), weights) + bias} | stream.read())
            for batch, slot, stream in held
        ]
        return after, pruning

    def _run(
        self, at: int, batches: Sequence[Batch]
    ) -> Iterator[tuple[Batch, Array, dict[str, Array]]]:
        """Each with the inputs of the block's last layer, and the stream, if it joins one."""
        self._check_time()
        block = self._blocks[at]
        for batch, found in zip(batches, self._parts.run(at, batches), strict=True):
            stream = {block.stream: found[block.stream]} if block.stream else {}
            yield batch, found[block.last.inputs[0]], stream

    def _by_sample(
        self, batch: Batch, found: Mapping[str, Array], expected: Mapping[str, Array]
    ) -> Iterator[tuple[Sample, dict[str, Array], dict[str, Array]]]:
        ports = self._parts.outputs.items()
        sides = [batch.inputs.read(), *({p: e[t] for p, t in ports} for e in (found, expected))]
        counts = {each.shape[:1] for side in sides for each in side.values()}
        (count,) = counts.pop() if len(counts) == 1 and () not in counts else (1,)
        for row in range(count):
            given, one, other = (
                {name: e[row : row + 1] if count > 1 else e for name, e in side.items()}
                for side in sides
            )
            yield Sample("probed", given), one, other


def _rows(batch: Batch, values: Array) -> Array:
    """One for each token that is no padding."""
    mask = attention_mask(batch.inputs.read()) if values.ndim == 3 else None
    if mask is not None and values.shape[:2] == mask.shape and mask.any():
        values = values[mask != 0]
    return values.reshape(int(np.prod(values.shape[:-1])), values.shape[-1])


def _refitted(block: Block, pruning: Pruning) -> tuple[Array, Array]:
    weights, bias = _weights_of(block)
    weights = weights[:, :0] if pruning.weights is None else pruning.weights.astype(np.float32)
    return weights, bias if pruning.bias is None else pruning.bias


def _weights_of(block: Block) -> tuple[Array, Array]:
    assert block.last.weights is not None
    weights, bias = block.last.weights.matrix()[:, 0], block.last.bias
    return weights, np.zeros(len(weights), np.float32) if bias is None else bias


def _times(inputs: Array, weights: Array) -> Array:
    """As one product, where NumPy would make one for each sample."""
    rows = inputs.reshape(int(np.prod(inputs.shape[:-1])), inputs.shape[-1])
    return np.asarray(rows @ weights.T).reshape(*inputs.shape[:-1], len(weights))


def _joins_directly(block: Block, result: Array, stream: Mapping[str, Array]) -> bool:
    is_direct = block.residual is not None and block.last.outputs[0] in block.residual.inputs
    return is_direct and all(each.shape == result.shape for each in stream.values())


def _solved(block: Block, kept: Array, covariance: Array, cross: Array, mean: Array) -> Pruning:
    """`mean` is that of the kept inputs, and then of what the result lacks."""
    weights, bias = _weights_of(block)
    weights = weights[:, kept]
    try:
        more = correction(covariance, cross) if len(kept) else weights
    except np.linalg.LinAlgError as cause:
        raise ModelError(f"The layer {block.name} cannot be refitted.") from cause
    with np.errstate(over="ignore"):
        stored = (weights + more).astype(np.float16)  # halves the Plan, and is finer than 8 bits
    bias = bias + mean[len(kept) :] - (stored - weights) @ mean[: len(kept)]
    if not (np.isfinite(stored).all() and np.isfinite(bias).all()):
        raise ModelError(f"The layer {block.name} cannot be refitted.")
    return Pruning(
        kept=tuple((kept[:: block.width] // block.width).tolist()),
        weights=np.ascontiguousarray(stored) if len(kept) else None,
        bias=None if block.last.bias is None else bias.astype(np.float32),
    )


def _counts(block: Block) -> list[int]:
    """Those of units that it may keep, falling."""
    step = 1
    if block.attention is None:
        size = next(each for each in _ROUND_SIZES if 4 * each <= block.units or each == 1)
        step = size * max(1, round(block.units / _LEVELS / size))
    counts = list(range(0 if block.residual else step, block.units, step))
    return counts[::-1]
