"""Ranks each block's neurons or heads, measures what losing them costs, and refits the rest."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from narrowgauge.calibration.moves.parts import Batch, Parts, Spooled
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
"""Kept counts are multiples of one of these, since kernels work on whole tiles of such widths."""


class Ranking(NamedTuple):
    """One block's neurons or heads by importance, and what removing them costs."""

    order: Array
    """The units, from the most to the least needed."""
    errors: dict[int, float]
    """The error in the block's own result, by the count of units kept, scaled to be 1 at half."""
    halved: Spooled
    """The block with half its units: the kept `channels`, with their `weights` and `bias`."""


class Refitter:
    """Prunes blocks, and refits each one's last layer by least squares to the float activations."""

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
        """The batches that go into each part of the unpruned model."""
        self.rankings: dict[str, Ranking] = {}
        with progress.step("Ranking neurons and heads", len(blocks)) as advance:
            for position in range(len(blocks)):
                self._survey(position)
                advance()

    def probe(
        self, names: Collection[str], samples: Iterable[Sample], error: OutputError
    ) -> dict[str, float]:
        """Return the output error with each of these blocks halved, and all the others whole."""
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
        """Prune blocks to these counts, in order, so that each refit also corrects the earlier
        ones.
        """
        places = [position for position, block in enumerate(self._blocks) if block.name in counts]
        prunings, batches = dict[str, Pruning](), self._floats[places[0]]
        steps = range(places[0], places[-1] + 1)
        with closing(Spool()) as spool, self._progress.step("Refitting", len(steps)) as advance:
            for index in steps:
                block = self._blocks[index]
                batches, pruning = self._step(index, batches, counts.get(block.name), spool)
                prunings |= {block.name: pruning} if pruning else {}
                advance()
        return prunings

    def _survey(self, position: int) -> None:
        """Run one block in float, keep its results, and rank its units."""
        block, after = self._blocks[position], []
        weights, bias = _weights_of(block)
        moments = Moments(block.last.bias is not None)
        for batch, inputs, stream in self._run(position, self._floats[position]):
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
            kept, dropped = (
                channels_of(np.sort(units), block.width) for units in np.split(order, [half])
            )
            cross = covariance[np.ix_(kept, dropped)] @ weights[:, dropped].T
            mean = np.append(moments.mean[kept], weights[:, dropped] @ moments.mean[dropped])
            pruning = _solved(block, kept, covariance[np.ix_(kept, kept)], cross, mean)
            weights, bias = _refitted(block, pruning)
            shares = np.divide(errors, errors[counts.index(half)] or 1.0).tolist()
            halved = Spooled(self._spool, {"channels": kept, "weights": weights, "bias": bias})
            self.rankings[block.name] = Ranking(
                order, dict(zip(counts, shares, strict=True)), halved
            )

    def _advanced(
        self, position: int, streams: Mapping[str, list[Batch]], halves: bool, spool: Spool
    ) -> dict[str, list[Batch]]:
        """Run every stream through one block. With `halves`, branch off one in which it is halved.

        A stream is named after the block that was halved in it, and "" is the unpruned model.
        """
        block, advanced = self._blocks[position], {name: list[Batch]() for name in streams}
        (weights, bias), result = _weights_of(block), block.last.outputs[0]
        half = self.rankings[block.name].halved.read() if halves else None
        names = (name for name, batches in streams.items() for _ in batches)
        ends = self._run(position, [entry for batches in streams.values() for entry in batches])
        for name, (batch, inputs, stream) in zip(names, ends, strict=True):
            values = _times(inputs, weights) + bias
            advanced[name].append(batch.carrying(spool, {result: values} | stream))
            if half and not name:
                values = _times(inputs.take(half["channels"], -1), half["weights"]) + half["bias"]
                halved = batch.carrying(spool, {result: values} | stream)
                advanced.setdefault(block.name, []).append(halved)
        return advanced

    def _step(
        self, position: int, batches: list[Batch], count: int | None, spool: Spool
    ) -> tuple[list[Batch], Pruning | None]:
        """Run one block with `count` units, or all for None. Return its results and any refit."""
        block, pruning = self._blocks[position], None
        order = np.arange(block.units) if count is None else self.rankings[block.name].order[:count]
        kept, result = channels_of(np.sort(order), block.width), block.last.outputs[0]
        weights, bias = _weights_of(block)
        weights, moments, held = weights[:, kept], Moments(block.last.bias is not None), []
        for (batch, whole, stream), goal in zip(
            self._run(position, batches), self._floats[position + 1], strict=True
        ):
            inputs = whole.take(kept, axis=-1)
            held.append((batch, spool.put(inputs), Spooled(spool, stream)))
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
        self, position: int, batches: Sequence[Batch]
    ) -> Iterator[tuple[Batch, Array, dict[str, Array]]]:
        """Yield each batch with the inputs of the block's last layer, and any residual stream."""
        self._check_time()
        block = self._blocks[position]
        for batch, tensors in zip(batches, self._parts.run(position, batches), strict=True):
            stream = {block.stream: tensors[block.stream]} if block.stream else {}
            yield batch, tensors[block.last.inputs[0]], stream

    def _by_sample(
        self, batch: Batch, actual: Mapping[str, Array], expected: Mapping[str, Array]
    ) -> Iterator[tuple[Sample, dict[str, Array], dict[str, Array]]]:
        """Split a batch into samples, each with the probed outputs and the expected ones."""
        ports = self._parts.outputs.items()
        sides = [
            batch.inputs.read(),
            *({p: tensors[t] for p, t in ports} for tensors in (actual, expected)),
        ]
        counts = {array.shape[:1] for side in sides for array in side.values()}
        (count,) = counts.pop() if len(counts) == 1 and () not in counts else (1,)
        for row in range(count):
            given, one, other = (
                {name: array[row : row + 1] if count > 1 else array for name, array in side.items()}
                for side in sides
            )
            yield Sample("probed", given), one, other


def _rows(batch: Batch, values: Array) -> Array:
    """Flatten the values to one row for each token, leaving out padding."""
    mask = attention_mask(batch.inputs.read()) if values.ndim == 3 else None
    if mask is not None and values.shape[:2] == mask.shape and mask.any():
        values = values[mask != 0]
    return values.reshape(int(np.prod(values.shape[:-1])), values.shape[-1])


def _refitted(block: Block, pruning: Pruning) -> tuple[Array, Array]:
    """Return the weights and the bias of the block's last layer after pruning."""
    weights, bias = _weights_of(block)
    weights = weights[:, :0] if pruning.weights is None else pruning.weights.astype(np.float32)
    return weights, bias if pruning.bias is None else pruning.bias


def _weights_of(block: Block) -> tuple[Array, Array]:
    assert block.last.weights is not None
    weights, bias = block.last.weights.matrix()[:, 0], block.last.bias
    return weights, np.zeros(len(weights), np.float32) if bias is None else bias


def _times(inputs: Array, weights: Array) -> Array:
    """Multiply by the weights in one MatMul, where NumPy would run one for each sample."""
    rows = inputs.reshape(int(np.prod(inputs.shape[:-1])), inputs.shape[-1])
    return np.asarray(rows @ weights.T).reshape(*inputs.shape[:-1], len(weights))


def _joins_directly(block: Block, result: Array, stream: Mapping[str, Array]) -> bool:
    """Say whether the result is added straight to the residual stream, so can correct it too."""
    is_direct = block.residual is not None and block.last.outputs[0] in block.residual.inputs
    return is_direct and all(values.shape == result.shape for values in stream.values())


def _solved(block: Block, kept: Array, covariance: Array, cross: Array, mean: Array) -> Pruning:
    """Solve the least-squares refit. `mean` holds the kept inputs' means, then the residual's."""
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
    """List the counts of units that the block may keep, from the most to the fewest."""
    step = 1
    if block.attention is None:
        size = next(tile for tile in _ROUND_SIZES if 4 * tile <= block.units or tile == 1)
        step = size * max(1, round(block.units / _LEVELS / size))
    counts = list(range(0 if block.residual else step, block.units, step))
    return counts[::-1]
