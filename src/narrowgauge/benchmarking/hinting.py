"""Makes hints take effect, by placement, rewriting or cutting, and tells whether they did."""

import copy
import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from narrowgauge import formats
from narrowgauge.data.shapes import fits
from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import Machine
from narrowgauge.graph import Graph, Operator
from narrowgauge.graph.cut import Cut, cut_operators
from narrowgauge.graph.tensor import Array
from narrowgauge.options.benchmark import HintOptions
from narrowgauge.options.groups import RuntimeOptions
from narrowgauge.options.parsing import positive
from narrowgauge.options.target import choose_target
from narrowgauge.report.hints import HintOutcome
from narrowgauge.runtimes.contract import Kernel, LoadOptions, Runtime, Session
from narrowgauge.runtimes.deployment import Deployment, PlacedPart, Wiring
from narrowgauge.runtimes.devices import find_device, require_device
from narrowgauge.tuning.context import GraphContext
from narrowgauge.tuning.hints import GraphHints
from narrowgauge.tuning.resolution import LayerHints, resolve, split

_log = logging.getLogger(__name__)

_ABSENT = "no kernel"
_LISTED = 10


def insist(outcomes: Sequence[HintOutcome], strict: bool) -> None:
    """Warn of hints that were not applied, or with `strict` refuse them."""
    missed = [outcome for outcome in outcomes if outcome.status != "applied"]
    if not missed:
        return
    summary = f"{len(missed)} of {len(outcomes)} hints were not applied"
    if not strict:
        _log.warning("%s. --strict makes that an error.", summary)
        return
    lines = "".join(
        f"\n  {hint.layer}: asked for {hint.requested}, got {hint.actual} ({hint.status})"
        for hint in missed[:_LISTED]
    )
    raise OptionError(f"{summary}. Change them, or leave out --strict.{lines}")


def _target(layer: str, target: str, device: str | None, ran: Sequence[Kernel]) -> HintOutcome:
    """Say whether a layer ran on the device that its hint asked for."""
    actual = "+".join(dict.fromkeys(kernel.device for kernel in ran))
    return HintOutcome(
        layer=layer,
        kind="target",
        requested=target,
        actual=actual or _ABSENT,
        status="applied" if actual == device else "fell-back" if ran else "unsupported",
    )


def _method(layer: str, hint: LayerHints, runtime: Runtime, ran: Sequence[Kernel]) -> HintOutcome:
    """Say whether a layer ran by the convolution method that its hint asked for."""
    kernel = next((candidate for candidate in ran if candidate.method), ran[0] if ran else None)
    used = kernel.method if kernel and hint.is_convolution else None
    possible = used is not None and hint.method in runtime.methods
    return HintOutcome(
        layer=layer,
        kind="convolution_method",
        requested=hint.method,
        actual=kernel.implementation if kernel else _ABSENT,
        status="applied" if used == hint.method else "fell-back" if possible else "unsupported",
    )


@dataclass(frozen=True)
class Hinted:
    """A model, ready to load under its hints."""

    machine: Machine
    runtime: Runtime
    deployment: Deployment
    layers: Mapping[str, LayerHints]
    granted: Mapping[str, str]
    """The device that each target names. A target that this machine lacks is left out."""

    @property
    def has_hints(self) -> bool:
        return any((h.target, h.method) != ("any", "default") for h in self.layers.values())

    def load(self) -> Session:
        return self.machine.load(self.deployment)

    def profile(self, inputs: Mapping[str, Array], runs: int = 5) -> list[Kernel]:
        return self.machine.call(Deployment.profile, self.deployment, inputs, runs)

    def outcomes(self, kernels: Sequence[Kernel]) -> tuple[HintOutcome, ...]:
        """Compare each hint with the kernels that a profile showed."""
        by_layer: dict[str, list[Kernel]] = defaultdict(list)
        for kernel in kernels:
            for layer in kernel.layers:
                by_layer[layer].append(kernel)
        outcomes = []
        for layer, hint in self.layers.items():
            ran = by_layer[layer]
            if hint.target != "any" and (ran or "target" in hint.singled_out):
                outcomes.append(_target(layer, hint.target, self.granted.get(hint.target), ran))
            if hint.method != "default" and (hint.is_convolution or "method" in hint.singled_out):
                outcomes.append(_method(layer, hint, self.runtime, ran))
        return tuple(outcomes)


def context_of(options: HintOptions) -> GraphContext:
    """Return a copy of the user's hints, with --target and --convolution-method applied."""
    hints, target, method = options.hints, options.target, options.convolution_method
    if hints is None or isinstance(hints, GraphHints):
        hints = GraphContext(hints or GraphHints())
    context = copy.deepcopy(hints) if isinstance(hints, GraphContext) else GraphContext.load(hints)
    if target is not None:
        context.hints.target = target
    if method is not None:
        context.hints.convolution_method = method
    return context


def deploy(
    model: Path,
    graph: Graph,
    context: GraphContext,
    options: RuntimeOptions,
    machine: Machine,
    scratch: Path,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
) -> Hinted:
    """Prepare a model to run under its hints. Options win over the hints file's settings."""
    threads = context.threads if options.threads is None else options.threads
    settings = RuntimeOptions.among(
        options, runtime=options.runtime or context.runtime, threads=threads
    )
    chosen = choose_target(model, settings, machine)
    runtime, load = chosen.runtime, chosen.load_options
    if context.streams is not None:
        load = replace(load, streams=positive(context.streams, "--streams"))
    overridden = any(not fits(shapes[p.name], p) for p in graph.inputs) if shapes else False
    if shapes and (overridden or runtime.compiles_for_shapes):
        load = replace(load, shapes=shapes)

    layers = resolve(context, graph.operators)
    named = {
        target: _device(runtime, target, load) for target in {h.target for h in layers.values()}
    }
    devices = {layer: named[hints.target] for layer, hints in layers.items()}
    methods = {
        layer: hints.method
        for layer, hints in layers.items()
        if hints.method in runtime.methods and (hints.is_convolution or runtime.name == "litert")
    }
    if context.hints.convolution_method != "default" and not any(
        hints.is_convolution for hints in layers.values()
    ):
        _log.warning("%s has no convolution, so the convolution method has no effect.", model.name)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    arrange = _placed if runtime.places_layers else _cut
    deployment = arrange(runtime, model, graph, load, devices, methods, folder)
    granted = {
        target: device
        for target, device in named.items()
        if find_device(runtime, target, load.gpu_extensions)
    }
    return Hinted(machine, runtime, deployment, layers, granted)


def _device(runtime: Runtime, target: str, load: LoadOptions) -> str:
    """Return a target's device. A missing kind of device falls back, but a wrong name raises."""
    if target == "any":
        return load.device
    if target == "gpu":
        gpus = [
            device.name for device in runtime.devices(load.gpu_extensions) if device.kind == "gpu"
        ]
        return gpus[0] if gpus and load.device not in gpus else load.device
    return require_device(runtime, target, load.gpu_extensions)


def _placed(
    runtime: Runtime,
    model: Path,
    graph: Graph,
    load: LoadOptions,
    devices: Mapping[str, str],
    methods: Mapping[str, str],
    folder: Path,
) -> Deployment:
    """Deploy on ONNX Runtime, which places nodes itself. Its gemm method is a rewrite."""
    origins: dict[str, str] = {}
    if as_gemm := {layer for layer, method in methods.items() if method == "gemm"}:
        from narrowgauge.formats.onnx.matrix_convolution import write_as_products

        rewritten = folder / model.name
        origins = write_as_products(model, as_gemm, rewritten)
        model = rewritten if origins else model
    targets = {**devices, **{name: devices[layer] for name, layer in origins.items()}}
    if len(set(targets.values())) > 1:
        load = replace(load, targets=targets)
    else:
        load = replace(load, device=next(iter(targets.values()), load.device))
    return Deployment(runtime.name, (PlacedPart(model, load, origins=origins),))


def _cut(
    runtime: Runtime,
    model: Path,
    graph: Graph,
    load: LoadOptions,
    devices: Mapping[str, str],
    methods: Mapping[str, str],
    folder: Path,
) -> Deployment:
    """Deploy on a runtime with one device or method for each model, by cutting it into parts."""

    def key(operator: Operator) -> tuple[str, str | None]:
        device = devices[operator.name]
        one_method_each = runtime.name == "litert" and device == "cpu"
        return device, methods.get(operator.name) if one_method_each else None

    def options_for(run: Sequence[Operator], names: Mapping[str, str]) -> LoadOptions:
        own = {
            names[operator.name]: methods[operator.name]
            for operator in run
            if operator.name in methods
        }
        return replace(load, device=devices[run[0].name] if run else load.device, methods=own)

    runs = split(graph.main, key) or [[]]
    if len(runs) == 1:
        whole = options_for(runs[0], {layer: layer for layer in devices})
        return Deployment(runtime.name, (PlacedPart(model, whole),))
    parts = []
    for number, run in enumerate(runs):
        path = folder / f"part{number}{model.suffix}"
        cut = cut_operators(graph.main, (operator.index for operator in run))
        formats.extract(model, lambda _, cut=cut: cut, path, load.weights)  # type: ignore[misc]
        piece = formats.load(path)
        origins = _origins(piece, graph, cut)
        options = options_for(run, {ours: theirs for theirs, ours in origins.items()})
        options = replace(options, weights=None, shapes={})
        if options.device == "cpu" and len(set(devices.values())) > 1:
            options = replace(options, gpu_extensions=())  # a delegate would take this part too
        parts.append(PlacedPart(path, options, _wiring(piece, cut.inputs, cut.outputs), origins))
    whole_wiring = _wiring(graph, graph.main.inputs, graph.main.outputs)
    return Deployment(runtime.name, tuple(parts), whole_wiring)


def _origins(piece: Graph, whole: Graph, cut: Cut) -> dict[str, str]:
    """Map a part's operator names to the whole model's.

    Names made from positions change by cutting.
    """
    kept = [whole.operators[index].name for index in cut.operators]
    own = [operator.name for operator in piece.operators]
    return dict(zip(own, own if set(kept) <= set(own) else kept, strict=True))


def _wiring(graph: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Wiring:
    return Wiring(
        {port.name: index for port, index in zip(graph.inputs, inputs, strict=True)},
        {port.name: index for port, index in zip(graph.outputs, outputs, strict=True)},
    )
