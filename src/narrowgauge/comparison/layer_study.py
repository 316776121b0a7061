"""Builds the table of layers: errors from the probes, precision and time from the profiles."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from narrowgauge.comparison.errors import ErrorStudy, Watched
from narrowgauge.comparison.ports import AlignedModel
from narrowgauge.comparison.sides import Side
from narrowgauge.comparison.structure import HEAVY_KINDS, LayerGraph, LayerValue, is_conversion
from narrowgauge.comparison.times import spent_by_layer
from narrowgauge.data.samples import Samples
from narrowgauge.errors import ModelError
from narrowgauge.graph import Operator, Tensor
from narrowgauge.graph.cost import is_marked_integer, is_quantized
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import infer
from narrowgauge.measure.output_error import OutputError
from narrowgauge.progress import Progress
from narrowgauge.report.comparison import Unmatched
from narrowgauge.report.layers import ComparedLayer
from narrowgauge.report.pages.page import Histogram
from narrowgauge.runtimes.contract import Kernel
from narrowgauge.runtimes.failures import RefusalError
from narrowgauge.scratch import scratch_folder

LAYER_SAMPLES = 16


@dataclass
class LayerStudy:
    """All that comparing two models showed of their layers."""

    layers: list[ComparedLayer] = field(default_factory=list)
    histograms: dict[int, Histogram] = field(default_factory=dict)
    unmatched: Unmatched = field(default_factory=Unmatched)
    float_kernels: Sequence[Kernel] = ()
    kernels: Sequence[Kernel] = ()
    obstacle: str = ""
    """What keeps the runtime from fusing the layers that fell back to float, as a sentence."""
    notes: list[str] = field(default_factory=list)


def study_layers(
    reference: Side,
    other: Side,
    aligned: AlignedModel,
    example: Mapping[str, Array],
    timed: Mapping[str, Array],
    samples: Samples,
    indices: Sequence[int],
    error: OutputError,
    progress: Progress,
) -> LayerStudy:
    """Profile both models on `timed`, and take each layer's errors on the samples at `indices`."""
    study = LayerStudy()
    with progress.step("Profiling both models"):
        study.float_kernels = _profile(reference, timed, study.notes)
        study.kernels = _profile(other, aligned.feed(timed), study.notes)
    if next(samples.read(indices[:1])).stream:
        study.notes.append("The layers' errors are those of each stream's first step.")
    with scratch_folder() as scratch:
        try:
            with progress.step("Matching tensors"):
                errors = ErrorStudy(reference, other, aligned, example, error.class_axes, scratch)
            with progress.step("Comparing layers", len(indices)) as advance:
                for _ in infer(
                    errors, (replace(sample, stream=None) for sample in samples.read(indices))
                ):
                    advance()
        except ModelError as cause:
            # Both models ran, so what the runtime refuses is a part that we cut.
            ours = f"The models are sound, but a part cut from them is not: {cause.args[0]}"
            why = ours if isinstance(cause, RefusalError) else cause
            study.notes.append(f"The layers could not be compared. {why}")
            return study
    study.unmatched = Unmatched(
        float_model=tuple(errors.unmatched_float), other_model=tuple(errors.unmatched_other)
    )
    study.layers = _ranked(_rows(reference.structure, other.structure, errors.watched, study))
    pairs = zip(study.layers, errors.watched.values(), strict=True)
    fallen = (watched.match.other for layer, watched in pairs if layer.fell_back)
    study.obstacle = obstacles(other.structure, fallen)
    drawn = (watched.tally.histogram() for watched in errors.watched.values())
    study.histograms = {
        position: histogram for position, histogram in enumerate(drawn) if histogram is not None
    }
    return study


def _profile(side: Side, feed: Mapping[str, Array], notes: list[str]) -> Sequence[Kernel]:
    try:
        return side.target.runtime.profile(side.path, side.target.load_options, feed)
    except ModelError as error:
        notes.append(f"{side.path.name} could not be profiled, so layers have no times. {error}")
        return ()


def _rows(
    ours: LayerGraph, theirs: LayerGraph, watched: Mapping[int, Watched], study: LayerStudy
) -> list[ComparedLayer]:
    """Build a row for each matched tensor."""
    places = {index: position for position, index in enumerate(watched)}
    their_places = {
        matched.match.other.observed: places[index] for index, matched in watched.items()
    }
    owners, their_owners = _owners(ours, places), _owners(theirs, their_places)
    before = spent_by_layer(study.float_kernels, ours, owners)
    after = spent_by_layer(study.kernels, theirs, their_owners)
    members, their_members = _members(ours, owners), _members(theirs, their_owners)
    rows = []
    for position, (index, matched) in enumerate(watched.items()):
        own, counterparts = members.get(position, []), their_members.get(position, [])
        head, their_head = (
            _head(own, ours.values[index].head),
            _head(counterparts, matched.match.other.head),
        )
        rows.append(
            ComparedLayer(
                name=head.name if head else ours.names[index],
                type=head.type if head else "Input",
                operators=tuple(operator.name for operator in own),
                inputs=tuple(places[start] for start in _read_for_values(ours, places, index)),
                tensor=ours.names[index],
                other_tensor=theirs.names[matched.match.other.observed],
                matched_by=matched.match.by,
                rescaled=matched.equalization is not None,
                marked_integer=bool(their_head and is_meant_as_integer(theirs, their_head)),
                precision=after[position].precision,
                float_ms=before[position].ms if study.float_kernels else None,
                ms=after[position].ms if study.kernels else None,
                conversion_ms=after[position].conversion_ms,
                **matched.tally.figures(),
            )
        )
    return rows


def _read_for_values(structure: LayerGraph, ends: Mapping[int, int], last: int) -> list[int]:
    """List the matched tensors that a layer reads, unless it reads only their shape."""
    operators, starts = structure.between(ends, last)
    inside = {operator.index for operator in operators}
    return [
        position
        for position in starts
        if any(operator.index in inside for operator in structure.readers[position])
    ]


def _owners(structure: LayerGraph, places: Mapping[int, int]) -> dict[str, int]:
    """Return each operator's layer, which is the earliest that it serves."""
    owners: dict[str, int] = {}
    for end in sorted(places, key=structure.position):
        for operator in structure.between(places, end)[0]:
            owners.setdefault(operator.name, places[end])
    # What follows the last matched tensor joins the layer that it reads.
    for operator in structure.main.operators:
        makers = (
            structure.main.producers.get(position)
            for position in structure.varying_inputs(operator)
        )
        known = [owners[maker.name] for maker in makers if maker and maker.name in owners]
        if known:
            owners.setdefault(operator.name, max(known))
    return owners


def _members(structure: LayerGraph, owners: Mapping[str, int]) -> dict[int, list[Operator]]:
    """Return each layer's operators, without conversions and work on constants."""
    members: dict[int, list[Operator]] = {}
    for operator in structure.main.operators:
        works = structure.varying_inputs(operator) and not is_conversion(operator)
        if works and operator.name in owners:
            members.setdefault(owners[operator.name], []).append(operator)
    return members


def _head(operators: Sequence[Operator], otherwise: Operator | None) -> Operator | None:
    """Return the operator that a layer is named after: its last convolution or MatMul."""
    return next(
        (operator for operator in reversed(operators) if operator.kind in HEAVY_KINDS), otherwise
    )


def _ranked(layers: list[ComparedLayer]) -> list[ComparedLayer]:
    """Number the layers by their own error, the largest first."""
    measured = [position for position, layer in enumerate(layers) if layer.own_error is not None]
    for rank, index in enumerate(
        sorted(measured, key=lambda position: -(layers[position].own_error or 0)), 1
    ):
        layers[index] = layers[index].model_copy(update={"rank": rank})
    return layers


def is_meant_as_integer(structure: LayerGraph, operator: Operator) -> bool:
    """Say whether the file marks it as integer, even with a Pad or Reshape before its input."""
    if is_marked_integer(structure.main, operator):
        return True
    tensors, between = structure.main.tensors, _maker_of_input(structure, operator)
    if operator.kind not in HEAVY_KINDS or between is None or between.kind in HEAVY_KINDS:
        return False
    operands = (tensors[between.inputs[0]], tensors[operator.inputs[1]])
    return len(structure.varying_inputs(between)) == 1 and all(map(is_quantized, operands))


def obstacles(structure: LayerGraph, fallen: Iterable[LayerValue]) -> str:
    """Return a sentence on the commonest reasons for falling back, or "" if none is known."""
    reasons = Counter(filter(None, (_obstacle(structure, value) for value in fallen)))
    listed = "; ".join(f"{reason} ({count})" for reason, count in reasons.most_common(3))
    return listed and f" What keeps them from an integer kernel: {listed}."


def _obstacle(structure: LayerGraph, value: LayerValue) -> str | None:
    """Say why the runtime has no integer kernel for this layer, if the file shows a reason."""
    head = value.head
    if head is None or head.kind not in HEAVY_KINDS:
        return None
    between = _maker_of_input(structure, head)
    if between is not None and not is_marked_integer(structure.main, head):
        stored = _stored(structure, between.inputs[0])
        if not _is_per_channel(stored):
            return f"a float {between.type} between the conversion and the layer"
    else:
        stored = _stored(structure, head.inputs[0])
    result = None if value.rounded is None else structure.main.tensors[value.rounded]
    if _is_per_channel(stored) or _is_per_channel(result):
        return "activations with a scale for each channel, where the kernel takes only one"
    if result is None:
        return "a result that is not quantized"
    if stored.type_name != result.type_name and not result.is_fake_quantized:
        return "signed and unsigned activations on the two sides"
    return None


def _maker_of_input(structure: LayerGraph, operator: Operator) -> Operator | None:
    maker = structure.main.producers.get(operator.inputs[0]) if operator.inputs else None
    return maker if maker and maker.inputs and not is_conversion(maker) else None


def _stored(structure: LayerGraph, index: int) -> Tensor:
    """Return the integer tensor that a dequantized one came from."""
    tensor, maker = structure.main.tensors[index], structure.main.producers.get(index)
    if tensor.quantization is None and maker is not None and is_conversion(maker):
        return structure.main.tensors[maker.inputs[0]]
    return tensor


def _is_per_channel(tensor: Tensor | None) -> bool:
    return bool(tensor and tensor.quantization and len(tensor.quantization.scales) > 1)
