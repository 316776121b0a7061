"""The move that shrinks the picture inside the model, for a network that takes other sizes."""

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from narrowgauge.calibration.moves.structural import StructuralMove
from narrowgauge.calibration.workbench.trials import as_a_trial
from narrowgauge.data.samples import Sample
from narrowgauge.errors import ModelError
from narrowgauge.graph import Kind
from narrowgauge.graph.editor import Editor
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs, Runnable, infer
from narrowgauge.passes.resizing import MARK, Coordinates, OpenSizes, Resizing, shrink_input
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import PlanVersion
from narrowgauge.quantize.planner import Config, Planner
from narrowgauge.search.candidates import PROXY_SAMPLES, Candidate, Candidates
from narrowgauge.search.recipes import Choice, Offer
from narrowgauge.search.trials import TrialFailedError

_SMALLEST = 0.5
"""Of each side."""
_MOST_SIZES = 6
_EXAMPLES = 8
_GROWTH = 1.1
"""A smaller picture is taken to cost at least so much more error, whatever a few samples say."""
_OWN_COST = 0.04
"""The resizing itself, as a share of a small network's time."""
_IN_PIXELS = 0.25
"""Of the picture's side: a coordinate's largest value reaches at least so far."""
_LONGEST_STRIDE = 128
"""The largest power of two that a network is expected to need its sides to be multiples of."""


@dataclass
class Resize(StructuralMove):
    """Its one site is the picture, and a choice is a height and a width."""

    _coordinates: dict[str, Coordinates] = field(default_factory=dict)
    _maps: dict[str, Any] = field(default_factory=dict)
    _open_sizes: dict[tuple[int, int], OpenSizes] = field(default_factory=dict)
    """For each size that is offered, where the model's height or width is open."""
    _map_sizes: dict[tuple[int, ...], dict[str, Array] | None] = field(default_factory=dict)

    name = "resize"
    plan_key, record_type = "resizing", Resizing
    mark, reason = MARK, "resizes"

    @classmethod
    def suits(cls, view: Editor, planner: Planner, inputs: Mapping[str, Array]) -> bool:
        """Only a trial tells for sure. One that pools its map into a vector usually does."""
        layers, picture = planner.network.layers, _picture(view, planner, inputs)
        products = sum(layer.kind is Kind.MATMUL for layer in layers)
        pools = any(layer.type in _GLOBAL_POOLS for layer in layers)
        return bool(picture and min(picture.seen) >= 128 and pools and products <= 2)

    def offers(self, base: Candidate, candidates: Candidates, missed: bool) -> list[Offer]:
        if self._whole is None or self.planning.objective == "size":
            return []
        self.restructurer.check_time()
        candidates.trials.note("Trying smaller pictures")
        offers, least, seen = list[Offer](), 0.0, self._whole.seen
        for size in self._sizes():
            choice = Choice(self.name, self._whole.input, size)
            if (error := self.probed(candidates, [choice], PROXY_SAMPLES)) < math.inf:
                least = max(error, _GROWTH * least)
                share = math.prod(size) / math.prod(seen) + _OWN_COST
                offers.append(Offer(choice, base.cost.value * (share - 1), least))
        return offers

    def record(self, choices: Mapping[str, Any]) -> Resizing:
        assert self._whole is not None
        (size,) = choices.values()
        outputs = {"maps": self._maps, "coordinates": self._coordinates}
        changes = {"size": size, "open_sizes": self._open_sizes.get(size), **outputs}
        return self._whole.model_copy(update=changes)

    @staticmethod
    def edit(editor: Editor, network: Network, record: Resizing) -> None:
        shrink_input(editor, record)

    @staticmethod
    def format_version(record: Resizing) -> PlanVersion:
        return 3 if record.open_sizes else 2

    def describe(self, config: Config, choices: Mapping[str, Hashable]) -> str:
        resizing = self.record(choices)
        seen, size = ("×".join(map(str, sides)) for sides in (resizing.seen, resizing.size))
        return f"image shrunk from {seen} to {size}"

    @cached_property
    def _whole(self) -> Resizing | None:
        view = self.restructurer.runner.source.view()
        return _picture(view, self.planning.planner, self._example.inputs)

    @cached_property
    def _example(self) -> Sample:
        first = self.restructurer.split.observed[:1]
        return next(self.restructurer.workload.calibration.read(first))

    def _sizes(self) -> list[tuple[int, int]]:
        """Falling. First the outputs are studied, at a size that any stride allows."""
        assert self._whole is not None
        seen = self._whole.seen
        coarse, fine = (list(_smaller(seen, step)) for step in (32, 16 if min(seen) > 64 else 4))
        trial = (coarse or fine or [seen])[-1]
        try:
            with as_a_trial(self.restructurer.runner):
                self._study(trial)
        except TrialFailedError as cause:
            self.restructurer.obstacles[self.name] = str(cause)
            return []
        sizes = (
            coarse if len(coarse) >= _MOST_SIZES - 1 or self._maps or self._coordinates else fine
        )
        sizes = sizes or fine
        sizes = sizes[:: max(1, len(sizes) // _MOST_SIZES)][:_MOST_SIZES]
        if not self._is_open.any():
            return sizes
        self._open_sizes = {size: rule for size in sizes if (rule := self._rule_for(size))}
        return list(self._open_sizes)

    @cached_property
    def _is_open(self) -> Array:
        """Tell for the height and for the width whether the model leaves it open."""
        assert self._whole is not None
        shape = self.restructurer.runner.source.view().shape(self._whole.input) or ()
        return np.array([shape[axis] is None for axis in self._whole.axes])

    def _rule_for(self, size: tuple[int, int]) -> OpenSizes | None:
        """Find the steps by which any image can shrink, by running the float model on some sizes.

        The steps must add up to this size for the samples. None means that no such steps work.
        """
        assert self._whole is not None
        seen = np.array(self._whole.seen)
        loss, smallest = seen - size, np.where(self._is_open, size, seen)
        if (small := self._float_map_sizes(smallest)) is None:
            return None
        slopes = {name: (np.array(self._maps[name][1]) - small[name]) / loss for name in small}

        def keeps_step(gain: Array) -> bool:
            """Tell whether it runs on so much more than `size`, with maps that grow evenly."""
            maps = self._float_map_sizes(smallest + gain)
            return maps is not None and all(
                np.allclose(maps[name], small[name] + gain * slopes[name]) for name in maps
            )

        # The whole loss is the only step for a stride that is no power of two, such as 14.
        for steps in (np.gcd(loss, _LONGEST_STRIDE), loss):
            counts = range(1, 1 + max(2, _LONGEST_STRIDE // steps[self._is_open].min()))
            for_each_side = (np.diag(steps)[side] for side in np.flatnonzero(self._is_open))
            if all(keeps_step(count * step) for step in for_each_side for count in counts):
                by_map = {name: tuple(slope.tolist()) for name, slope in slopes.items()}
                return OpenSizes(steps=tuple(steps.tolist()), map_slopes=by_map)
        return None

    def _float_map_sizes(self, sides: Array) -> dict[str, Array] | None:
        """Give each map's sizes for an image with these sides, or None if the model fails on it."""
        assert self._whole is not None
        if (key := tuple(sides.tolist())) in self._map_sizes:
            return self._map_sizes[key]
        self.restructurer.check_time()
        runner, ((name, image),) = self.restructurer.runner, self._example.inputs.items()
        resized = dict(zip(self._whole.axes, key, strict=True))
        blank = np.zeros([resized.get(*pair) for pair in enumerate(image.shape)], image.dtype)
        self._map_sizes[key] = None
        with suppress(TrialFailedError), as_a_trial(runner):
            ((_, outputs),) = infer(runner.reference, [Sample("a blank image", {name: blank})])
            self._map_sizes[key] = {
                tensor: np.take(outputs[port].shape, self._maps[tensor][0])
                for port, tensor in runner.output_tensors().items()
                if tensor in self._maps
            }
        return self._map_sizes[key]

    def _study(self, size: tuple[int, int]) -> None:
        """Raises unless every output can be given back as the port has it."""
        assert self._whole is not None
        runner, seen = self.restructurer.runner, self._whole.seen
        whole, small = self._outputs(runner.reference), self._outputs_at(size)
        # With only one side shrunk, it shows which coordinates lie along which.
        one_sided: list[list[Outputs]] = []
        tensors = runner.output_tensors().values()
        for port, tensor in zip(runner.reference.outputs, tensors, strict=True):
            before, after = ([each[port.name] for each in side] for side in (whole, small))
            changed = [
                position
                for position, (a, b) in enumerate(
                    zip(before[0].shape, after[0].shape, strict=False)
                )
                if a != b
            ]
            if len(changed) == 2 and changed[1] == changed[0] + 1 and before[0].dtype.kind == "f":
                self._maps[tensor] = (
                    tuple(changed),
                    tuple(before[0].shape[position] for position in changed),
                )
            elif any(port.shape and port.shape[position] for position in changed):
                raise ModelError(f"The output {port.name} would change its shape.")
            elif (axis := _field_axis(before, after, max(seen))) is not None:
                sizes = (size[0], seen[1]), (seen[0], size[1])
                one_sided = one_sided or [self._outputs_at(each) for each in sizes]
                shrunk = [[each[port.name] for each in side] for side in one_sided]
                sides = _sides(before, shrunk, axis, np.divide(size, seen), max(seen))
                if any(side is not None for side in sides):
                    self._coordinates[tensor] = Coordinates(axis=axis, sides=sides)

    def _outputs_at(self, size: tuple[int, int]) -> list[Outputs]:
        assert self._whole is not None
        runner, resizing = self.restructurer.runner, self._whole.model_copy(update={"size": size})
        source = runner.source.edited(
            lambda editor: shrink_input(editor, resizing, keeps_ports=False)
        )
        with runner.probe((), source) as (session, _):
            return self._outputs(session)

    def _outputs(self, session: Runnable) -> list[Outputs]:
        indices = self.restructurer.split.observed[:_EXAMPLES]
        return [
            out for _, out in infer(session, self.restructurer.workload.calibration.read(indices))
        ]


_GLOBAL_POOLS = ("GlobalAveragePool", "ReduceMean", "MEAN")


def _picture(view: Editor, planner: Planner, inputs: Mapping[str, Array]) -> Resizing | None:
    """The model's one input, if that is a picture in float, at its own size."""
    if len(inputs) != 1 or len(planner.network.inputs) != 1:
        return None
    (name,), (values,) = planner.network.inputs, inputs.values()
    if values.ndim != 4 or values.dtype != np.float32 or len(view.shape(name) or ()) != 4:
        return None
    axes = (1, 2) if values.shape[3] <= 4 < values.shape[1] else (2, 3)
    seen = values.shape[axes[0]], values.shape[axes[1]]
    return Resizing(input=name, axes=axes, seen=seen, size=seen)


def _smaller(seen: tuple[int, int], step: int) -> Iterator[tuple[int, int]]:
    """By whole steps, so that every stride divides what it divided before."""
    longer = max(seen)
    for less in range(step, int(longer * (1 - _SMALLEST)) + 1, step):
        height, width = (side - step * round(less * side / longer / step) for side in seen)
        if height < seen[0] and width < seen[1] and min(height, width) > 0:
            yield height, width


def _field_axis(before: list[Array], after: list[Array], side: int) -> int | None:
    """Along which an output that may hold pixels has its coordinates: the shortest fixed one."""
    first, everything = before[0], [*before, *after]
    if first.dtype.kind != "f" or max(each.max(initial=0) for each in before) < _IN_PIXELS * side:
        return None
    fixed = [
        axis
        for axis in range(first.ndim)
        if {each.shape[axis] for each in everything} == {first.shape[axis]}
    ]
    return min(
        (position for position in fixed if first.shape[position] > 1),
        key=lambda position: (first.shape[position] < 4, first.shape[position]),
        default=None,
    )


def _sides(
    whole: list[Array], shrunk: list[list[Array]], axis: int, shares: Array, side: int
) -> tuple[Literal[0, 1] | None, ...]:
    """For each field, the side of the picture that it shrinks with."""

    def table(outputs: list[Array]) -> Array:
        return np.hstack(
            [np.moveaxis(output, axis, 0).reshape(output.shape[axis], -1) for output in outputs]
        )

    with np.errstate(all="ignore"), suppress(ValueError):
        sizes = [np.log(np.abs(table(each)).mean(axis=1)) for each in (whole, *shrunk)]
        following = (np.array(sizes[1:]) - sizes[0]) / np.log(shares)[:, None]
        is_large = table(whole).max(axis=1) > _IN_PIXELS * side / 4
        lead = np.nan_to_num(following[1] - following[0]) * is_large
        return tuple(None if abs(each) < 0.5 else 1 if each > 0 else 0 for each in lead)
    return ()
