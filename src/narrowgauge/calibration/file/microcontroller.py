"""Checks that a model can run on a microcontroller, and gathers what its firmware must know."""

import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from narrowgauge import formats
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.graph import Graph, Operator, Port, Subgraph
from narrowgauge.options.calibrate import CalibrateOptions
from narrowgauge.platforms import litert
from narrowgauge.platforms.arena import arena_bytes
from narrowgauge.platforms.ethos_u import npu_obstacle
from narrowgauge.platforms.table import Platform
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.placement import place
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.source import Source
from narrowgauge.quantize.statistics import Statistics
from narrowgauge.report.calibration import Footprint, IntegerPort
from narrowgauge.scratch import scratch_folder
from narrowgauge.terminal import some

_NAMES_SHOWN = 2


def check_options(options: CalibrateOptions, platform: Platform, format: str) -> None:
    """Refuse the options that the platform or the format cannot honour."""
    if format in ("tflite", "circle") and platform.runtime != "litert":
        raise OptionError(f"A .{format} model is calibrated on litert. Leave out --runtime.")
    if not platform.integers_only:
        if options.ram_bytes or options.flash_bytes:
            raise OptionError(
                "--ram-limit and --flash-limit are for microcontrollers. "
                "Add --platform tflite-micro or --platform ethos-u, with a .tflite model."
            )
    elif format != "tflite":
        raise OptionError(
            f"{platform.name} runs only .tflite models. Give one, or another platform."
        )
    elif options.excluded_names or options.excluded_types:
        raise OptionError(
            f"Every layer is in integers on {platform.name}, so none can be excluded. "
            "Leave out --exclude and --exclude-type, or --platform."
        )


def check_operators(source: Source, platform: Platform) -> None:
    """On an integer-only platform, refuse unsupported operators before any sample is run."""
    if not platform.integers_only:
        return
    check_layers(source, platform, None)
    with scratch_folder() as scratch:
        prepared = scratch / source.files[0].name
        source.write_probe((), prepared)
        _check_prepared(formats.load(prepared), prepared.name, platform)


def _check_prepared(graph: Graph, name: str, platform: Platform) -> None:
    """Refuse a model whose signatures, open sizes or operators the platform cannot run."""
    if len(graph.signatures) > 1:
        raise ModelError(
            f"{name} has {len(graph.signatures)} signatures, and {platform.name} runs "
            "only one. Cut that one out with `narrowgauge extract`."
        )
    for port in graph.inputs:
        if None in (port.shape or ())[1:]:
            raise ModelError(
                f"The input {port.name} of {name} has an open size, and {platform.name} cannot "
                "resize a model. Export it with fixed sizes."
            )
    main = graph.main
    running = [operator for operator in main.operators if not _only_unpacks(main, operator)]
    if platform.name == litert.ETHOS_U.name:
        if left := [(op.type, why, op.name) for op in running if (why := npu_obstacle(main, op))]:
            raise _left_on_cpu(name, left)
    elif lacking := [
        (op.type, "has no kernel", op.name)
        for op in running
        if op.type not in litert.MICRO_OPERATORS and not op.is_custom
    ]:
        raise ModelError(
            f"{platform.name} cannot run {name}: {_listed(lacking)}. "
            "Replace them, or cut them off with `narrowgauge extract`."
        )


def ask_vela(model: Path, platform: Platform) -> None:
    """Compile the model with Vela, if it is installed, and refuse it if any operator stays on the
    CPU.

    Vela has the last word, since unlike our own rules it also sees weights and 16-bit layers.
    """
    if platform.name != litert.ETHOS_U.name or not find_spec("ethosu"):
        return
    with scratch_folder() as scratch:
        command = [sys.executable, "-m", "ethosu.vela", model.absolute(), "--output-dir", scratch]
        done = subprocess.run(
            [*map(str, command), "--accelerator-config", "ethos-u55-128"],
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode or not (compiled := next(scratch.glob("*.tflite"), None)):
            said = (done.stderr or done.stdout).strip().rpartition("\n")[2]
            raise ModelError(
                f"Vela cannot compile the integer model: {said} Use --platform tflite-micro."
            )
        running = formats.load(compiled).operators
        left = [
            (op.type, "is beyond its limits", op.name) for op in running if op.type != "ethos-u"
        ]
    if left:
        raise _left_on_cpu(model.name, left)


def _left_on_cpu(name: str, obstacles: Iterable[tuple[str, str, str]]) -> ModelError:
    return ModelError(
        f"Vela would leave operators of {name} on the CPU: {_listed(obstacles)}. "
        "Replace them, or accept that with --platform tflite-micro."
    )


def _only_unpacks(subgraph: Subgraph, operator: Operator) -> bool:
    """Say whether the operator only expands stored weights, and so does no work at run time."""
    return operator.type in ("DEQUANTIZE", "DENSIFY") and operator.inputs[0] in subgraph.fixed


def check_layers(source: Source, platform: Platform, statistics: Statistics | None) -> None:
    """Refuse layers that cannot be in integers. Statistics also show values that no scale holds."""
    if not platform.integers_only:
        return
    network, scheme = source.network, platform.schemes["latency"][0]
    reasons = place(network, scheme, statistics, {}, everything=True).reasons
    if statistics is None:
        lacking = f"has no integer kernel on {platform.name}"
        reasons = {name: network.by_name[name].obstacle or lacking for name in reasons}
    if reasons:
        raise ModelError(
            f"{platform.name} needs every operator in integers, but in {source.files[0].name} "
            f"{_listed(_typed(network, reasons))}. Replace them, or cut them off with "
            "`narrowgauge extract`. Without --platform they stay in float."
        )


def _typed(network: Network, reasons: Mapping[str, str]) -> list[tuple[str, str, str]]:
    return [(network.by_name[name].type, reason, name) for name, reason in reasons.items()]


def _listed(obstacles: Iterable[tuple[str, str, str]]) -> str:
    """Word a list of obstacles, each of which is an operator's type, a reason and its name."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for type, reason, name in obstacles:
        groups[type, reason].append(name)
    return "; ".join(
        f"{type} ({some(names, _NAMES_SHOWN)}) {reason}" for (type, reason), names in groups.items()
    )


def device_figures(path: Path, platform: Platform, options: CalibrateOptions) -> dict[str, Any]:
    """Return the result's fields for integer ports and the memory footprint."""
    graph = formats.load(path)
    footprint = _footprint(graph, path, options) if platform.integers_only else None
    return {
        "integer_inputs": _integer_ports(graph.inputs),
        "integer_outputs": _integer_ports(graph.outputs),
        "footprint": footprint,
    }


def _footprint(graph: Graph, path: Path, options: CalibrateOptions) -> Footprint:
    return Footprint(
        arena_size=arena_bytes(graph.main),
        flash_size=path.stat().st_size,
        operators=tuple(sorted({operator.type for operator in graph.operators})),
        ram_limit=options.ram_bytes,
        flash_limit=options.flash_bytes,
    )


class MemoryLimits:
    """Checks Plans against --ram-limit and --flash-limit."""

    def __init__(self, workbench: Workbench, options: CalibrateOptions) -> None:
        self._workbench, self._options = workbench, options
        self.have_refused = False

    def excess(self, plan: Plan) -> str:
        """Say in words by how much the Plan's model is over the limits, or return "" if it fits."""

        def measured() -> dict[str, Any]:
            path = self._workbench.build(plan)
            return _footprint(formats.load(path), path, self._options).model_dump()

        cache = self._workbench.cache.within(plan.digest())
        limits: dict[str, Any] = {
            "ram_limit": self._options.ram_bytes,
            "flash_limit": self._options.flash_bytes,
        }
        overrun = _over(Footprint(**cache.once("footprint", measured) | limits))
        self.have_refused |= bool(overrun)
        return overrun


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
    """Return a sentence on the limits that the model exceeds, or "" if there are none."""
    form = "With the 16-bit layers that accuracy calls for" if widened else "In 8 bits throughout"
    over = footprint and _over(footprint)
    return f"{form}, the model needs {over}." if over else ""


def _over(footprint: Footprint) -> str:
    needs = (
        ("RAM", footprint.arena_size, footprint.ram_limit),
        ("flash", footprint.flash_size, footprint.flash_limit),
    )
    return " and ".join(
        f"{needed:,} bytes of {what}, over the limit of {limit:,}"
        for what, needed, limit in needs
        if limit and needed > limit
    )
