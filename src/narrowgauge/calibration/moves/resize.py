"""The move that shrinks the image inside the model, for a network that takes other sizes."""

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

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
"""No side shrinks below this share of its length."""
_MOST_SIZES = 6
_EXAMPLES = 8
_GROWTH = 1.1
"""A smaller image is taken to cost at least so much more error, whatever a few samples say."""
_OWN_COST = 0.04
"""The cost of the resizing itself, as a share of a small network's time."""
_IN_PIXELS = 0.25
"""An output counts as in pixels if its largest value reaches this share of the image's side."""
_LONGEST_STRIDE = 128
"""The largest power of two that a network is expected to need its sides to be multiples of."""
_CROPS = (5 / 7, 4 / 7)
"""The shares of each side that an early stage may keep: 160 and 128 of 224."""


class Cropped(NamedTuple):
    """The choice to cut out the image's centre, and to shrink that to `size`."""

    size: tuple[int, ...]
    crop: tuple[int, ...]


@dataclass
class ResizeInput(StructuralMove):
    """Shrinks the image. That is its one site, and a choice is a height and a width."""

    _coordinates: dict[str, Coordinates] = field(default_factory=dict)
    _maps: dict[str, Any] = field(default_factory=dict)
    _open_sizes: dict[tuple[int, int], OpenSizes] = field(default_factory=dict)
    """The rule for other input sizes, for each offered size, if the model's height or width is
    open.
    """
    _map_sizes: dict[tuple[int, ...], dict[str, Array] | None] = field(default_factory=dict)

    name = "resize"
    plan_key, record_type = "resizing", Resizing
    mark, reason = MARK, "resizes"

    @classmethod
    def suits(cls, view: Editor, planner: Planner, inputs: Mapping[str, Array]) -> bool:
        """Guess from the graph: a network that pools its features into a vector usually suits."""
        layers, image = planner.network.layers, _image(view, planner, inputs)
        matmuls = sum(layer.kind is Kind.MATMUL for layer in layers)
        pools = any(layer.type in _GLOBAL_POOLS for layer in layers)
        return bool(image and min(image.seen) >= 128 and pools and matmuls <= 2)

    def offers(self, base: Candidate, candidates: Candidates, missed: bool) -> list[Offer]:
        if self._unchanged is None or self.planning.objective == "size":
            return []
        self.restructurer.check_time()
        candidates.trials.note("Trying smaller images")
        offers, least, seen = list[Offer](), 0.0, self._unchanged.seen
        for size in self._sizes():
            choice = Choice(self.name, self._unchanged.input, size)
            if (error := self.probed(candidates, [choice], PROXY_SAMPLES)) < math.inf:
                least = max(error, _GROWTH * least)
                share = math.prod(size) / math.prod(seen) + _OWN_COST
                offers.append(Offer(choice, base.cost.value * (share - 1), least))
        return offers

    def for_early_stages(self) -> list[Choice]:
        """Offer the image's centre, in which objects keep the size that the model knows them at.

        That loses half as much as shrinking does, but is blind to the edge, so it needs a whole
        model behind it.
        """
        image = self._unchanged
        if image is None or self.name in self.restructurer.obstacles:
            return []
        if self._maps or self._coordinates or self._is_open.any():
            return []
        step = 32 if min(image.seen) >= 128 else 4
        large, small = (
            tuple(max(step, step * round(share * side / step)) for side in image.seen)
            for share in _CROPS
        )
        crops = dict.fromkeys([(large, large), (small, large), (small, small)])
        return [Choice(self.name, image.input, Cropped(*crop)) for crop in crops]

    def record(self, choices: Mapping[str, Any]) -> Resizing:
        assert self._unchanged is not None
        (size,) = choices.values()
        if isinstance(size, Cropped):
            return self._unchanged.model_copy(update=size._asdict())
        outputs = {"maps": self._maps, "coordinates": self._coordinates}
        changes = {"size": size, "open_sizes": self._open_sizes.get(size), **outputs}
        return self._unchanged.model_copy(update=changes)

    @staticmethod
    def edit(editor: Editor, network: Network, record: Resizing) -> None:
        shrink_input(editor, record)

    @staticmethod
    def format_version(record: Resizing) -> PlanVersion:
        return 3 if record.open_sizes or record.crop else 2

    def describe(self, config: Config, choices: Mapping[str, Hashable]) -> str:
        resizing = self.record(choices)
        seen, size = ("×".join(map(str, sides)) for sides in (resizing.seen, resizing.size))
        if resizing.crop:
            crop = "×".join(map(str, resizing.crop))
            return f"image cropped to {crop}" + ("" if crop == size else f" and shrunk to {size}")
        return f"image shrunk from {seen} to {size}"

    @cached_property
    def _unchanged(self) -> Resizing | None:
        """Return the record that leaves the image at its size, or None if the input is no image."""
        view = self.restructurer.workbench.source.view()
        return _image(view, self.planning.planner, self._example.inputs)

    @cached_property
    def _example(self) -> Sample:
        first = self.restructurer.split.observed[:1]
        return next(self.restructurer.workload.calibration.read(first))

    def _sizes(self) -> list[tuple[int, int]]:
        """List the sizes to offer, largest first, after a trial of how the outputs change."""
        assert self._unchanged is not None
        seen = self._unchanged.seen
        coarse, fine = (list(_smaller(seen, step)) for step in (32, 16 if min(seen) > 64 else 4))
        trial = (coarse or fine or [seen])[-1]
        try:
            with as_a_trial(self.restructurer.workbench):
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
        assert self._unchanged is not None
        shape = self.restructurer.workbench.source.view().shape(self._unchanged.input) or ()
        return np.array([shape[axis] is None for axis in self._unchanged.axes])

    def _rule_for(self, size: tuple[int, int]) -> OpenSizes | None:
        """Find the steps by which any image can shrink, by running the float model on some sizes.

        The steps must add up to this size for the samples. None means that no such steps work.
        """
        assert self._unchanged is not None
        seen = np.array(self._unchanged.seen)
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
        assert self._unchanged is not None
        if (key := tuple(sides.tolist())) in self._map_sizes:
            return self._map_sizes[key]
        self.restructurer.check_time()
        workbench, ((name, image),) = self.restructurer.workbench, self._example.inputs.items()
        resized = dict(zip(self._unchanged.axes, key, strict=True))
        blank = np.zeros([resized.get(*pair) for pair in enumerate(image.shape)], image.dtype)
        self._map_sizes[key] = None
        with suppress(TrialFailedError), as_a_trial(workbench):
            ((_, outputs),) = infer(workbench.reference, [Sample("a blank image", {name: blank})])
            self._map_sizes[key] = {
                tensor: np.take(outputs[port].shape, self._maps[tensor][0])
                for port, tensor in workbench.output_tensors().items()
                if tensor in self._maps
            }
        return self._map_sizes[key]

    def _study(self, size: tuple[int, int]) -> None:
        """Find the outputs that are maps or coordinates.

        Raise if another output changes its shape.
        """
        assert self._unchanged is not None
        workbench, seen = self.restructurer.workbench, self._unchanged.seen
        whole, small = self._outputs(workbench.reference), self._outputs_at(size)
        # Shrinking one side at a time shows which coordinates are x and which are y.
        one_sided: list[list[Outputs]] = []
        tensors = workbench.output_tensors().values()
        for port, tensor in zip(workbench.reference.outputs, tensors, strict=True):
            before, after = ([outputs[port.name] for outputs in side] for side in (whole, small))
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
                one_sided = one_sided or [self._outputs_at(shrunk_size) for shrunk_size in sizes]
                shrunk = [[outputs[port.name] for outputs in side] for side in one_sided]
                sides = _sides(before, shrunk, axis, np.divide(size, seen), max(seen))
                if any(side is not None for side in sides):
                    self._coordinates[tensor] = Coordinates(axis=axis, sides=sides)

    def _outputs_at(self, size: tuple[int, int]) -> list[Outputs]:
        assert self._unchanged is not None
        workbench, resizing = (
            self.restructurer.workbench,
            self._unchanged.model_copy(update={"size": size}),
        )
        source = workbench.source.edited(
            lambda editor: shrink_input(editor, resizing, keeps_ports=False)
        )
        with workbench.probe((), source) as (session, _):
            return self._outputs(session)

    def _outputs(self, session: Runnable) -> list[Outputs]:
        indices = self.restructurer.split.observed[:_EXAMPLES]
        return [
            out for _, out in infer(session, self.restructurer.workload.calibration.read(indices))
        ]


_GLOBAL_POOLS = ("GlobalAveragePool", "ReduceMean", "MEAN")


def _image(view: Editor, planner: Planner, inputs: Mapping[str, Array]) -> Resizing | None:
    """Describe the model's one input at its own size, if that is an image in float."""
    if len(inputs) != 1 or len(planner.network.inputs) != 1:
        return None
    (name,), (values,) = planner.network.inputs, inputs.values()
    if values.ndim != 4 or values.dtype != np.float32 or len(view.shape(name) or ()) != 4:
        return None
    axes = (1, 2) if values.shape[3] <= 4 < values.shape[1] else (2, 3)
    seen = values.shape[axes[0]], values.shape[axes[1]]
    return Resizing(input=name, axes=axes, seen=seen, size=seen)


def _smaller(seen: tuple[int, int], step: int) -> Iterator[tuple[int, int]]:
    """Yield smaller sizes in whole steps, so that every stride still divides what it did."""
    longer = max(seen)
    for less in range(step, int(longer * (1 - _SMALLEST)) + 1, step):
        height, width = (side - step * round(less * side / longer / step) for side in seen)
        if height < seen[0] and width < seen[1] and min(height, width) > 0:
            yield height, width


def _field_axis(before: list[Array], after: list[Array], side: int) -> int | None:
    """Return the axis of a pixel output's coordinates: the shortest fixed one."""
    first, everything = before[0], [*before, *after]
    if (
        first.dtype.kind != "f"
        or max(output.max(initial=0) for output in before) < _IN_PIXELS * side
    ):
        return None
    fixed = [
        axis
        for axis in range(first.ndim)
        if {output.shape[axis] for output in everything} == {first.shape[axis]}
    ]
    return min(
        (position for position in fixed if first.shape[position] > 1),
        key=lambda position: (first.shape[position] < 4, first.shape[position]),
        default=None,
    )


def _sides(
    whole: list[Array], shrunk: list[list[Array]], axis: int, shares: Array, side: int
) -> tuple[Literal[0, 1] | None, ...]:
    """Return for each field the side of the image that it shrinks with, or None for neither."""

    def table(outputs: list[Array]) -> Array:
        return np.hstack(
            [np.moveaxis(output, axis, 0).reshape(output.shape[axis], -1) for output in outputs]
        )

    with np.errstate(all="ignore"), suppress(ValueError):
        sizes = [np.log(np.abs(table(run)).mean(axis=1)) for run in (whole, *shrunk)]
        following = (np.array(sizes[1:]) - sizes[0]) / np.log(shares)[:, None]
        is_large = table(whole).max(axis=1) > _IN_PIXELS * side / 4
        lead = np.nan_to_num(following[1] - following[0]) * is_large
        return tuple(
            None if abs(difference) < 0.5 else 1 if difference > 0 else 0 for difference in lead
        )
    return ()
