"""Writes the .config files of operator settings that ONE's kernel benchmark reads."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from narrowgauge.graph import Kind, Operator, Subgraph, Tensor, Window
from narrowgauge.graph.tensor import shape_text
from narrowgauge.terminal import printable


def settings_files(
    subgraphs: Iterable[Subgraph], indices: Collection[int], model_name: str, prefix: str | None
) -> dict[Path, str]:
    """Return the text of one file for each subgraph and operator type, by its path."""
    files: dict[Path, str] = defaultdict(str)
    for subgraph in subgraphs:
        stem = f"{model_name}_subgraph{subgraph.index}" if subgraph.index else model_name
        stem = f"{prefix}{'' if prefix.endswith('/') else '_'}{stem}" if prefix else stem
        for operator in (
            candidate for candidate in subgraph.operators if candidate.index in indices
        ):
            type = re.sub(r"[^\w-]", "_", operator.type)[:100]
            lines = (f"{key}: {value}" for key, value in _settings(subgraph, operator))
            section = "\n".join([f"[{operator.index}]", *map(printable, lines)])
            files[Path(f"{stem}_{type}.config").expanduser()] += f"{section}\n\n"
    return files


def _settings(subgraph: Subgraph, operator: Operator) -> Iterator[tuple[str, object]]:
    """Yield the key and value of each of an operator's settings."""
    inputs, outputs = (
        [subgraph.tensors[index] for index in side if index >= 0]
        for side in (operator.inputs, operator.outputs)
    )
    if operator.kind is Kind.CONVOLUTION and len(inputs) <= 3:
        yield from _tensors(zip(("input", "weights", "bias"), inputs, strict=False))
    else:
        yield "input_counts", len(inputs)
        yield from _tensors((f"input{position}", tensor) for position, tensor in enumerate(inputs))
    yield "output_counts", len(outputs)
    yield from _tensors((f"output{position}", output) for position, output in enumerate(outputs))
    if operator.window is not None:
        yield from _geometry(operator.kind, operator.window)
    if (activation := operator.options.get("fused_activation_function", "NONE")) != "NONE":
        yield "fused_act", activation


def _tensors(labelled: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, object]]:
    for label, tensor in labelled:
        yield label, shape_text(tensor.working_shape)
        yield f"{label}_type", tensor.type_name


def _geometry(kind: Kind, window: Window) -> Iterator[tuple[str, object]]:
    """Yield the settings of a convolution's or a pool's window."""
    is_pool = kind in (Kind.MAX_POOL, Kind.AVERAGE_POOL)
    sizes = {"filter": window.filter if is_pool else (), "stride": window.stride}
    if kind in (Kind.CONVOLUTION, Kind.DEPTHWISE):
        sizes["dilation"] = window.dilation
    for name, by_axis in sizes.items():
        for axis, size in zip("whd", reversed(by_axis), strict=False):
            yield f"{name}_{axis}", size
    yield "padding", window.padding
    if window.padding == "EXPLICIT":
        yield "pads", list(window.pads)
    if kind is Kind.DEPTHWISE:
        yield "depthmultiplier", window.depth_multiplier
