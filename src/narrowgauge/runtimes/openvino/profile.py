"""Reads OpenVINO's runtime model into kernels.

OpenVINO splits, renames and decorates operations, and joins their names with commas. So each
is given a label that survives all of that.
"""

from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

from narrowgauge.runtimes.contract import Kernel
from narrowgauge.runtimes.openvino.lineage import Labels
from narrowgauge.runtimes.openvino.methods import method_of

_IDLE = ("Input", "Output", "Const")
_CONVERTING_KERNELS = ("Reorder", "FakeQuantize")
_PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
PRECISIONS = {
    **dict.fromkeys(("u8", "i8"), "int8"),
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "i32": "int32",
    "i64": "int64",
    "boolean": "bool",
}


def kernels(session: Any, labels: Labels, run: Callable[[], object], runs: int) -> list[Kernel]:
    """Run the model several times, and return the kernels that ran, with their times.

    OpenVINO reports a running mean for each step, so single runs are recovered as differences.
    """
    totals: dict[str, list[float]] = {}
    for count in range(1, runs + 2):
        run()
        for step in session.request.profiling_info:
            totals.setdefault(step.node_name, []).append(
                step.real_time.total_seconds() * 1000 * count
            )
    executed: list[Kernel] = []
    varying: set[str] = set()  # what depends on the inputs; the rest is computed once
    for node in session.compiled.get_runtime_model().get_ordered_ops():
        info = {key: value.astype(str) for key, value in node.rt_info.items()}
        type_, primitive = info["layerType"], info["primitiveType"]
        sources = (source.get_node().name for source in node.input_values())
        if type_ == "Input" or not varying.isdisjoint(sources):
            varying.add(node.name)
        if type_ in _IDLE or node.name not in varying:
            continue
        sums = totals.get(node.friendly_name, [0.0, 0.0])
        precision = info["runtimePrecision"].lower()
        names = f"{node.friendly_name},{info['originalLayersNames']}"
        layers = () if type_ in _CONVERTING_KERNELS else labels.layers(names)
        if type_ in _PRODUCTS:
            # The stated precision is the narrowest input's, even of weights that it only unpacks.
            precision = node.input_value(0).get_element_type().get_type_name()
            if labels.products.isdisjoint(layers):
                layers = (*labels.products_before(names)[:1], *layers)
        elif _fuses_integer_products(node, varying) and not labels.products.isdisjoint(layers):
            earlier = {
                name for kernel in executed if kernel.type in _PRODUCTS for name in kernel.layers
            }
            unnamed = (
                product for product in labels.products_before(names) if product not in earlier
            )
            precision, layers = "i8", tuple(dict.fromkeys((*layers, *unnamed)))
        executed.append(
            Kernel(
                name=labels.readable(node.friendly_name),
                type=type_,
                implementation=primitive,
                layers=layers,
                precision="float32"
                if type_ == "FakeQuantize"
                else PRECISIONS.get(precision, precision),
                device=session.settings.device,
                milliseconds=max(0.0, median(b - a for a, b in zip(sums, sums[1:]))),
                method=method_of(primitive) if type_ == "Convolution" else None,
            )
        )
    return _without_helpers(executed, labels)


def _fuses_integer_products(node: Any, varying: set[str]) -> bool:
    """Say whether a step holds several integer MatMuls, which AMX fuses behind float ports."""
    return node.rt_info["layerType"].astype(str) == "Subgraph" and any(
        source.element_type.get_type_name() == "i8" and source.get_node().name not in varying
        for source in node.input_values()
    )


def _without_helpers(executed: list[Kernel], labels: Labels) -> list[Kernel]:
    """Relabel as conversions the float steps that only rescale an integer MatMul's result."""
    in_integers = labels.products.intersection(
        name
        for kernel in executed
        if kernel.type in _PRODUCTS and kernel.precision == "int8"
        for name in kernel.layers
    )
    return [
        kernel
        if kernel.type in _PRODUCTS
        else replace(
            kernel, layers=tuple(name for name in kernel.layers if name not in in_integers)
        )
        for kernel in executed
    ]
