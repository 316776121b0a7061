"""What firmware must know of a written model: its integer ports, and the memory that it needs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from narrowgauge import formats
from narrowgauge.api.calibration.request import Request
from narrowgauge.graph import Graph, Port
from narrowgauge.platforms.arena import arena_bytes
from narrowgauge.platforms.table import Platform
from narrowgauge.results.device import Footprint, IntegerPort


def device_figures(path: Path, platform: Platform, request: Request) -> dict[str, Any]:
    """The result's fields for the model in `path`."""
    graph = formats.load(path)
    footprint = _footprint(graph, path, request) if platform.integers_only else None
    return {
        "integer_inputs": _integer_ports(graph.inputs),
        "integer_outputs": _integer_ports(graph.outputs),
        "footprint": footprint,
    }


def _footprint(graph: Graph, path: Path, request: Request) -> Footprint:
    return Footprint(
        arena_size=arena_bytes(graph.main),
        flash_size=path.stat().st_size,
        operators=tuple(sorted({each.type for each in graph.operators})),
        ram_limit=request.ram_limit,
        flash_limit=request.flash_limit,
    )


def _integer_ports(ports: Iterable[Port]) -> list[IntegerPort]:
    return [
        IntegerPort(
            name=port.name,
            type=str(port.dtype),
            scale=port.quantization.scales[0],
            zero_point=port.quantization.zero_points[0],
        )
        for port in ports
        if port.quantization
    ]


def excess(footprint: Footprint | None, widened: bool) -> str:
    """A sentence on the limits that it passes, if any."""
    if footprint is None:
        return ""
    needs = (
        ("RAM", footprint.arena_size, footprint.ram_limit),
        ("flash", footprint.flash_size, footprint.flash_limit),
    )
    form = "With the 16-bit layers that accuracy calls for" if widened else "In 8 bits throughout"
    over = [
        f"{needed:,} bytes of {what}, over the limit of {limit:,}"
        for what, needed, limit in needs
        if limit and needed > limit
    ]
    return f"{form}, the model needs {' and '.join(over)}." if over else ""
