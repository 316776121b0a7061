"""Finding the device that a name means."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from narrowgauge.errors import OptionError
from narrowgauge.runtimes.contract import Device, Runtime
from narrowgauge.tuning.hints import target_name


def find_device(runtime: Runtime, name: str, extensions: Sequence[Path] = ()) -> str | None:
    """The runtime's name for a device, or for its first device of a kind."""
    wanted = target_name(name)
    if wanted in ("any", "cpu"):
        return "cpu"  # without probing for the others, which is slow
    devices = runtime.devices(extensions)
    matches = [device for device in devices if device.name == wanted]
    matches += [device for device in devices if device.kind == wanted]
    return matches[0].name if matches else None


def unavailable_devices(runtime: Runtime) -> Mapping[Device, str]:
    """Those that the runtime lists but cannot start, with its reasons. Most list no such device."""
    found: Mapping[Device, str] = getattr(runtime, "unavailable_devices", dict)()
    return found


def require_device(runtime: Runtime, name: str, extensions: Sequence[Path] = ()) -> str:
    """As `find_device`, but a missing one is an error that lists those there are."""
    if device := find_device(runtime, name, extensions):
        return device
    available = ", ".join(each.name for each in runtime.devices(extensions))
    for each, why in sorted(unavailable_devices(runtime).items(), key=lambda item: item[0].name):
        if target_name(name) in (each.name, each.kind):
            raise OptionError(
                f"{runtime.name} cannot start the device {each.name!r}: {why}. "
                f"Available: {available}."
            )
    raise OptionError(
        f"{runtime.name} has no device {name!r} on this machine. Available: {available}. "
        "`narrowgauge doctor` says what to install for more."
    )
