"""Finds the device that a name means."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from narrowgauge.errors import OptionError
from narrowgauge.runtimes.contract import Device, Runtime
from narrowgauge.tuning.hints import target_name


def find_device(runtime: Runtime, name: str, extensions: Sequence[Path] = ()) -> str | None:
    """Return the runtime's name for a device, or for its first device of a kind."""
    wanted = target_name(name)
    if wanted in ("any", "cpu"):
        return "cpu"  # without probing for the others, which is slow
    devices = runtime.devices(extensions)
    matches = [device for device in devices if device.name == wanted]
    matches += [device for device in devices if device.kind == wanted]
    return matches[0].name if matches else None


def unavailable_devices(runtime: Runtime) -> Mapping[Device, str]:
    """Return the devices that the runtime lists but cannot start, with its reasons."""
    reasons: Mapping[Device, str] = getattr(runtime, "unavailable_devices", dict)()
    return reasons


def require_device(runtime: Runtime, name: str, extensions: Sequence[Path] = ()) -> str:
    """Find a device, or raise an error that lists those that there are."""
    if device := find_device(runtime, name, extensions):
        return device
    available = ", ".join(known.name for known in runtime.devices(extensions))
    for broken, why in sorted(unavailable_devices(runtime).items(), key=lambda item: item[0].name):
        if target_name(name) in (broken.name, broken.kind):
            raise OptionError(
                f"{runtime.name} cannot start the device {broken.name!r}: {why}. "
                f"Available: {available}."
            )
    raise OptionError(
        f"{runtime.name} has no device {name!r} on this machine. Available: {available}. "
        "`narrowgauge doctor` says what to install for more."
    )
