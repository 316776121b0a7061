"""Settles the platform of a model file, and the Target that stands in for it where need be."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from narrowgauge import formats
from narrowgauge.data.shapes import Shapes, batch_axes, describe, parse_shapes
from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import HERE
from narrowgauge.graph import Port
from narrowgauge.options.calibrate import CalibrateOptions
from narrowgauge.options.target import Target
from narrowgauge.platforms.choice import ON_OWN_DEVICE, choose_platform, saturates, with_io_type
from narrowgauge.platforms.table import Platform
from narrowgauge.runtimes.devices import is_emulated


def platform_of(model: Path, target: Target, options: CalibrateOptions) -> tuple[Platform, Target]:
    """Return the platform's table, and where its candidates are scored."""
    machine, device = target.machine, target.load_options.device
    platform = choose_platform(
        options.platform, target.runtime.name, machine.cpu, device, machine.address
    )
    platform = with_io_type(platform, options.io_type)
    if options.search and any(saturates(scorer.cpu, platform) for scorer in (HERE, machine)):
        platform = replace(platform, saturates=True)  # whatever it is for, these score the accuracy
    if device in ON_OWN_DEVICE and is_emulated(target.runtime, device):
        platform = replace(platform, is_this_machine=False, has_own_kernels=True, emulator=device)
        target = replace(target, load_options=target.load_options.on_the_cpu())
    if platform.input_shapes is not None:
        shapes = _fixed_shapes(formats.load(model).inputs, options, platform.name)
        platform = replace(platform, input_shapes=shapes)
        # The samples are then read as they are for any model of fixed shapes.
        target = replace(target, load_options=replace(target.load_options, shapes=shapes))
    return platform.with_standard_operators() if options.standard_operators else platform, target


def _fixed_shapes(ports: Sequence[Port], options: CalibrateOptions, platform: str) -> Shapes:
    """Give each open input its shape: by --shape, or else by --batch-size and --max-length."""
    shapes, batches = parse_shapes(options.shape, ports), batch_axes(ports)
    for port in (port for port in ports if port.name not in shapes and None in (port.shape or ())):
        sizes = list(port.shape or ())
        if port.name in batches:
            sizes[batches[port.name]] = options.batch_size or 1
        if port.dtype.kind in "iub" and len(sizes) == 2:
            sizes[1] = sizes[1] or options.max_length
        if None in sizes:
            raise OptionError(
                f"A model for {platform} has fixed shapes, and {describe(port)} is open. "
                "Give --shape, or for text --max-length."
            )
        shapes[port.name] = tuple(size or 0 for size in sizes)
    return shapes
