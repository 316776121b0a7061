"""Runs a model over samples, with one set of outputs for each sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Protocol

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.graph.tensor import Array, Port

Outputs = dict[str, Array]

SECOND = "#second"
"""This ends the keys of the outputs for a pair's second text."""


class Runnable(Protocol):
    """A loaded model, as far as running samples needs it."""

    @property
    def inputs(self) -> tuple[Port, ...]: ...

    @property
    def outputs(self) -> tuple[Port, ...]: ...

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]: ...


class Spread(ABC):
    """A Runnable that has a quicker way with many samples than one after another."""

    @abstractmethod
    def infer(
        self, samples: Iterable[Sample], batch_size: int
    ) -> Iterator[tuple[Sample, Outputs]]: ...


def infer(
    session: Runnable, samples: Iterable[Sample], batch_size: int = 1
) -> Iterator[tuple[Sample, Outputs]]:
    """Yield each sample with its outputs, in order.

    A model's fixed batch overrides `batch_size`.
    """
    if batch_size < 1:
        raise OptionError(f"The batch size is {batch_size}. It must be 1 or more.")
    if isinstance(session, Spread):
        yield from session.infer(samples, batch_size)
        return
    fixed = fixed_batch(session.inputs)
    for batch in batches_of(samples, fixed or batch_size):
        if batch[0].stream:
            yield from ((sample, _streamed(session, sample)) for sample in batch)
            continue
        results = _run(session, [sample.inputs for sample in batch], fixed)
        seconds = [sample.second.inputs for sample in batch if sample.second]
        if seconds:
            for outputs, more in zip(results, _run(session, seconds, fixed)):
                outputs.update({name + SECOND: value for name, value in more.items()})
        yield from zip(batch, results)


def resumed(session: Runnable) -> Callable[[Mapping[str, Array]], Outputs]:
    """Return the way to run the model from the state that its last run left in its variables."""
    return getattr(session, "resume", session.run)


def _streamed(session: Runnable, sample: Sample) -> Outputs:
    """Run a stream, feeding the model its own state.

    Return the other outputs as (1, steps, ...).
    """
    assert sample.stream is not None
    state, unscored = sample.stream.state, sample.stream.unscored
    steps = [real_outputs(session, sample.inputs)]
    for inputs in sample.stream.steps:
        carried = {port: steps[-1][output] for port, output in state.items()}
        steps[-1] = {name: steps[-1][name] for name in steps[-1] if name not in unscored}
        steps.append(real_outputs(session, {**inputs, **carried}, resumed(session)))
    stacked = {}
    for name in (output for output in steps[0] if output not in unscored):
        if len({step[name].shape for step in steps}) > 1:
            raise ModelError(
                f"The output {name!r} changes its shape from one step of {sample.name} to the "
                "next. If it is state, name it with --state INPUT=OUTPUT."
            )
        rows = np.stack([np.atleast_2d(step[name]) for step in steps])
        stacked[name] = rows.swapaxes(0, 1) if rows.shape[1] == 1 else rows[None]
    if stacked and not any(values.size for values in stacked.values()):
        raise ModelError(
            f"The model's outputs for {sample.name} are empty. Give the initial state's sizes "
            "with --shape."
        )
    return stacked


def real_outputs(
    session: Runnable,
    inputs: Mapping[str, Array],
    run: Callable[[Mapping[str, Array]], Outputs] | None = None,
) -> Outputs:
    """Run the model, and return its outputs as real numbers even if it gives them quantized."""
    outputs = (run or session.run)(inputs)
    for port in session.outputs:
        if port.quantization and port.quantization.scales and port.dtype.kind in "iu":
            stored = outputs[port.name].astype(np.float32) - port.quantization.zero_points[0]
            outputs[port.name] = stored * port.quantization.scales[0]
    return outputs


def fixed_batch(ports: Sequence[Port]) -> int | None:
    """Return the first axis of the first input that has a shape, or None where that is open."""
    return next((port.shape[0] for port in ports if port.shape), None)


def has_open_batch(ports: Sequence[Port]) -> bool:
    """Say whether samples can be stacked. A flag of shape [1], for one, holds for a whole run."""
    return all(port.shape[0] is None for port in ports if port.shape)


def batches_of(samples: Iterable[Sample], size: int) -> Iterator[list[Sample]]:
    """Yield runs of at most `size` samples whose shapes agree."""
    for _, alike in groupby(samples, _shapes):
        while batch := list(islice(alike, size)):
            yield batch


def _shapes(sample: Sample) -> list[tuple[int, ...]]:
    both = (sample.inputs, sample.second.inputs if sample.second else {})
    return [value.shape for inputs in both for value in inputs.values()]


def _run(session: Runnable, rows: list[Mapping[str, Array]], fixed: int | None) -> list[Outputs]:
    """Run samples as one batch if the model allows it, and otherwise one by one."""
    first = rows[0]
    size = fixed or len(rows)
    # A sample may fill the first axis by itself, where that axis is not a batch.
    is_whole = any(value.shape[:1] != (1,) for value in first.values() if value.ndim)
    if size == 1 or is_whole or not (fixed or has_open_batch(session.inputs)):
        return [real_outputs(session, row) for row in rows]
    padded = rows + [first] * (size - len(rows))
    outputs = real_outputs(
        session,
        {
            name: np.concatenate([row[name] for row in padded]) if value.ndim else value
            for name, value in first.items()
        },
    )
    for name, value in outputs.items():
        if value.shape[:1] != (size,):
            if fixed:
                raise ModelError(
                    f"The output {name!r} has shape {list(value.shape)}, which cannot be split "
                    f"among a batch of {size}. Export the model with a batch of 1."
                )
            return [real_outputs(session, row) for row in rows]
    return [
        {name: value[row : row + 1].copy() for name, value in outputs.items()}
        for row in range(len(rows))
    ]
