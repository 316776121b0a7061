"""Samples that are sequences, for a model that runs once for each step and keeps state."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from narrowgauge.data.arrays import ArraySamples
from narrowgauge.data.dataset import Dataset
from narrowgauge.data.fitting import fit_all, has_batch_axis
from narrowgauge.data.samples import Sample, Stream
from narrowgauge.errors import DataError, OptionError
from narrowgauge.graph.tensor import Array, Port

_WAY = r"in(put)?s?|out(put)?s?|init(ial)?|old|new|prev(ious)?|next|last|final|updated"
_DECORATION = re.compile(rf"serving default|: ?\d+$|past key values|\b(past|present|{_WAY})\b")


def state_ports(inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[str, str]:
    """Inputs after the first, each with the one output that is its next value by name and shape."""
    found = {}
    for port in inputs[1:]:
        own = _stem(port.name)
        stems = {own, f"{own}n", re.sub("0$", "n", own)} if own else ()
        alike = [each for each in outputs if _stem(each.name) in stems and _fits(each, port)]
        if len(alike) == 1:
            found[port.name] = alike[0].name
    return found


def _stem(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", name).lower().replace("_", " ")
    return re.sub(r"\W", "", _DECORATION.sub("", words))


def _fits(output: Port, port: Port) -> bool:
    if output.shape is None or port.shape is None:
        return output.dtype == port.dtype
    sizes = zip(output.shape, port.shape, strict=False)
    is_alike = len(output.shape) == len(port.shape) and output.dtype == port.dtype
    return is_alike and all(None in pair or pair[0] == pair[1] for pair in sizes)


def named_state(
    given: str | Mapping[str, str], inputs: Sequence[Port], outputs: Sequence[Port]
) -> dict[str, str]:
    """From --state."""
    if isinstance(given, str):
        pairs = (each.partition("=") for each in given.split(",") if each.strip())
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
    """What the data has to give: for each input but the state, a sequence with steps first."""
    return [
        replace(port, shape=(None, None, *port.shape[has_batch_axis(port, ports) :]))
        if port.shape
        else port
        for port in ports
        if port.name not in state
    ]


class Streams(Dataset):
    """`sequences` were read for `sequence_ports`. An input with one step holds for all."""

    def __init__(
        self,
        sequences: Dataset,
        ports: Sequence[Port],
        state: Mapping[str, str],
        shapes: Mapping[str, Sequence[int | None]],
    ) -> None:
        if not isinstance(sequences, ArraySamples):
            raise DataError("--stream takes arrays, with each sample's steps on its first axis.")
        super().__init__()
        vars(self).update({name: vars(sequences)[name] for name in vars(self)})
        self._sequences, self._state = sequences, state
        self._ports = [port for port in ports if port.name not in state]
        has_open_batch = (self._ports[0].shape or (1,))[0] is None
        self._initial = {
            port.name: _zeros(port, shapes.get(port.name), has_open_batch)
            for port in ports
            if port.name in state
        }
        if len(self) and max(len(self._steps(at)) for at in range(len(self))) == 1:
            raise DataError(
                "--stream needs sequences, and every sample has one step. Give each sample as "
                "(steps, ...), without an axis for the batch."
            )

    def __len__(self) -> int:
        return len(self._sequences)

    def fingerprint(self, index: int) -> bytes:
        return self._sequences.fingerprint(index)

    def prepare(self, index: int) -> Sample:
        name = f"sample {index}"
        first, *later = (fit_all(each, self._ports, name) for each in self._steps(index))
        return Sample(name, first | self._initial, stream=Stream(tuple(later), self._state))

    def _steps(self, index: int) -> list[dict[str, Array]]:
        given = self._sequences.prepare(index).inputs
        rows = {
            port.name: each.reshape(-1, *each.shape[2:]) if port.shape else each.reshape(-1)
            for port in self._ports
            for each in [given[port.name]]
        }
        counts = {len(each) for each in rows.values()}
        if 0 in counts or len(counts - {1}) > 1:
            found = ", ".join(f"{name} has {len(each)}" for name, each in rows.items())
            raise DataError(
                f"The inputs of sample {index} do not have one number of steps above 0: {found}. "
                "Put the steps on the first axis of each."
            )
        return [
            {name: np.asarray(each[at % len(each)]) for name, each in rows.items()}
            for at in range(max(counts))
        ]


def _zeros(port: Port, given: Sequence[int | None] | None, has_open_batch: bool) -> Array:
    """The first open axis is the batch, if the model has one. Any other is a cache, and empty."""
    if (shape := given or port.shape) is None:
        return np.zeros((), port.dtype)
    sizes = iter([1] * has_open_batch)
    return np.zeros([next(sizes, 0) if each is None else each for each in shape], port.dtype)
