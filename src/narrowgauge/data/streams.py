"""Reads samples that are sequences, for a model that runs once per step and keeps state."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from narrowgauge.data.arrays import ArraySamples
from narrowgauge.data.dataset import Dataset
from narrowgauge.data.fitting import fit_all
from narrowgauge.data.samples import Sample, Stream
from narrowgauge.errors import DataError, OptionError
from narrowgauge.graph.tensor import Array, Port, shape_text
from narrowgauge.terminal import some

_WAY = r"in(put)?s?|out(put)?s?|init(ial)?|old|new|prev(ious)?|next|last|final|updated"
_STATE = re.compile(r"(rnn|lstm|gru)?(state|cache|memory|h|c)s?\d*")
_DECORATION = re.compile(rf"serving default|: ?\d+$|past key values|\b(past|present|{_WAY})\b")


def state_ports(
    inputs: Sequence[Port], outputs: Sequence[Port], samples: Sequence[Sample] = ()
) -> dict[str, str]:
    """Find the inputs that are state, each with the output that is its next value.

    They are known by their names, or by being zero in all of these samples.
    """
    state = {}
    for port in inputs:
        own = _stem(port.name)
        # `audio` and `audio_out` pair up too, but the first input is usually the data.
        may_be_state = _STATE.fullmatch(own) if port is inputs[0] else not own.isdecimal()
        stems = {own, f"{own}n", re.sub("0$", "n", own)} if own and may_be_state else ()
        alike = [output for output in outputs if _stem(output.name) in stems]
        if len(alike := [output for output in alike if _fits(output, port)]) == 1:
            state[port.name] = alike[0].name
    # State comes last among the outputs, and in the order of the inputs.
    for port in reversed(inputs):
        if port.name not in state and _is_blank(port, samples):
            free = (output for output in reversed(outputs) if output.name not in state.values())
            if output := next((output for output in free if _fits(output, port)), None):
                state[port.name] = output.name
    return state if len(state) < len(inputs) else {}


def _is_blank(port: Port, samples: Sequence[Sample]) -> bool:
    values = [sample.inputs[port.name] for sample in samples]
    return bool(values) and all(value.dtype.kind == "f" and not value.any() for value in values)


def is_reset(state: object) -> bool:
    """Say whether --state is `none`, by which the user says that no state is ever carried on."""
    return isinstance(state, str) and state.strip().lower() == "none"


def refuse_blank_state(ports: Mapping[str, str], samples: Sequence[Sample]) -> None:
    """Stop where a state can be neither carried on nor learned about from the samples."""
    if ports and not any(np.any(sample.inputs[port]) for sample in samples for port in ports):
        raise OptionError(
            f"The model's state ({some(ports)}) is zero or empty in the samples, so nothing would "
            "be known about any later step. Give sequences as samples, with --stream; or a "
            "generative model's whole folder; or --state none, if it is never carried on."
        )


def _stem(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", name).lower().replace("_", " ")
    return re.sub(r"\W", "", _DECORATION.sub("", words))


def _fits(output: Port, port: Port) -> bool:
    """Say whether an output has the type and shape to be fed back into an input."""
    if output.shape is None or port.shape is None:
        return output.dtype == port.dtype
    sizes = zip(output.shape, port.shape, strict=False)
    is_alike = len(output.shape) == len(port.shape) and output.dtype == port.dtype
    return is_alike and all(None in pair or pair[0] == pair[1] for pair in sizes)


def named_state(
    given: str | Mapping[str, str], inputs: Sequence[Port], outputs: Sequence[Port]
) -> dict[str, str]:
    """Parse and check the pairs of an input and an output that --state gives."""
    if isinstance(given, str):
        pairs = (pair.partition("=") for pair in given.split(",") if pair.strip())
        given = {first.strip(): second.strip() for first, _, second in pairs}
    taken, made = ({port.name: port for port in side} for side in (inputs, outputs))
    for port, output in given.items():
        if port not in taken or output not in made:
            raise OptionError(
                f"Cannot read --state {port}={output}. Write INPUT=OUTPUT, with one of the inputs "
                f"{', '.join(taken)} and one of the outputs {', '.join(made)}."
            )
        if not _fits(made[output], taken[port]):
            raise OptionError(
                f"The output {output} cannot be the next {port}, since their types or shapes "
                "differ. Check --state."
            )
    if not taken.keys() - given.keys():
        raise OptionError("--state names every input, so none is left for the data. Name fewer.")
    return dict(given)


def sequence_ports(ports: Sequence[Port], state: Mapping[str, str]) -> list[Port]:
    """List what the data has to give: an array of any shape for each input but the state."""
    return [replace(port, shape=None) for port in ports if port.name not in state]


def by_sample(data: Any) -> Any:
    """Split a dict of arrays into samples along their first axis, as an .npz file is split."""
    if not isinstance(data, Mapping):
        return data
    counts = {len(array) for array in data.values() if np.ndim(array)}
    if len(counts) != 1:
        raise DataError("The arrays differ in their number of samples. Give one on each row.")
    return [
        {name: array[axis] if np.ndim(array) else array for name, array in data.items()}
        for axis in range(counts.pop())
    ]


class Streams(Dataset):
    """Sequences as samples. `sequences` holds them as they were read for `sequence_ports`."""

    def __init__(
        self,
        sequences: Dataset,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        state: Mapping[str, str],
        shapes: Mapping[str, Sequence[int | None]],
    ) -> None:
        if not isinstance(sequences, ArraySamples):
            raise DataError("--stream takes arrays, with each sample's steps on its first axis.")
        super().__init__()
        vars(self).update({name: vars(sequences)[name] for name in vars(self)})
        self._sequences, self._state = sequences, state
        self._ports = [port for port in inputs if port.name not in state]
        self._initial = {
            port.name: _zeros(port, shapes.get(port.name)) for port in inputs if port.name in state
        }
        answers = [port for port in outputs if port.name not in state.values()]
        self._unscored = frozenset(state.values() if answers else ())
        if len(self) and max(_length(self._steps(position)) for position in range(len(self))) == 1:
            raise DataError(
                "--stream needs sequences, and every sample has one step. Give each sample as "
                "(steps, ...)."
            )
        first = self._steps(0) if len(self) else {}
        for port in self._ports[1:] if first else ():
            is_fixed = port.shape and len(first[port.name]) == 1
            if is_fixed and (alike := [answer.name for answer in answers if _fits(answer, port)]):
                logging.getLogger(__name__).warning(
                    "The input %s is the same on every step. If it is state, pass --state %s=%s.",
                    *(port.name, port.name, alike[-1]),
                )

    def __len__(self) -> int:
        return len(self._sequences)

    def fingerprint(self, index: int) -> bytes:
        return self._sequences.fingerprint(index)

    def prepare(self, index: int) -> Sample:
        steps = self._steps(index)
        first, *later = (
            {name: step[position % len(step)] for name, step in steps.items()}
            for position in range(_length(steps))
        )
        stream = Stream(tuple(later), self._state, self._unscored)
        return Sample(f"sample {index}", first | self._initial, stream=stream)

    def _steps(self, index: int) -> dict[str, list[Array]]:
        """Return each input's value on every step, or the one value that holds for all steps."""
        given, name = self._sequences.prepare(index).inputs, f"sample {index}"
        steps = {
            port.name: self._split_into_steps(port, given[port.name][0, ...], name)
            for port in self._ports
        }
        counts = set(map(len, steps.values()))
        if 0 in counts or len(counts - {1}) > 1:
            lengths = ", ".join(f"{port} has {len(step)}" for port, step in steps.items())
            raise DataError(
                f"The inputs of {name} do not have one number of steps above 0: {lengths}. "
                "Put the steps on the first axis of each."
            )
        return steps

    def _split_into_steps(self, port: Port, array: Array, sample: str) -> list[Array]:
        """Split an array into steps. In doubt, the first input is a sequence and others are not."""
        whole = None
        with suppress(DataError):
            whole = [self._one_step(port, array, sample)] if port.shape or array.size == 1 else None
        if whole and (port is not self._ports[0] or not array.ndim):
            return whole
        try:
            rows = np.atleast_1d(array)
            return [self._one_step(port, np.asarray(row), f"a step of {sample}") for row in rows]
        except DataError:
            if whole is None:
                raise
            return whole

    def _one_step(self, port: Port, array: Array, name: str) -> Array:
        """Fit one step's array to an input, and refuse it if it is a whole batch."""
        step = fit_all({port.name: array}, [port], name)[port.name]
        if port.shape and port.shape[0] is None and len(step) != 1:
            raise DataError(
                f"The shape of {name} is {shape_text(array.shape)}, a batch for the input "
                f"{port.name}. Give each sequence as a sample of its own, with its steps first."
            )
        return step


def _length(steps: Mapping[str, list[Array]]) -> int:
    return max(map(len, steps.values()))


def _zeros(port: Port, given: Sequence[int | None] | None) -> Array:
    """Make an initial state. An open first axis is a batch of 1, and a later one has length 0."""
    is_cache = bool(re.search("past|cache|kv", port.name.lower()))
    sizes = enumerate(given or port.shape or ())
    shape = [int(not (is_cache and axis)) if size is None else size for axis, size in sizes]
    return np.zeros(shape, port.dtype)
