"""Finds the device that a name means."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from narrowgauge.errors import OptionError
from narrowgauge.runtimes import install_command
from narrowgauge.runtimes.contract import Device, Runtime
from narrowgauge.tuning.hints import target_name

_PLUG_INS = {
    "qnn": "",
    "webgpu": ", and a driver for Vulkan, Metal or Direct3D 12. Without a GPU, Mesa's lavapipe "
    "will do if you set ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1.",
}


def find_device(runtime: Runtime, name: str, extensions: Sequence[Path] = ()) -> str | None:
    """Return the runtime's name for a device, or for its first device of a kind."""
    wanted = target_name(name)
    if wanted in ("any", "cpu"):
        return "cpu"  # without probing for the others, which is slow
    devices = runtime.devices(extensions)
    matches = [device for device in devices if device.name == wanted]
    matches += [device for device in devices if device.kind == wanted]
    return matches[0].name if matches else None


def is_emulated(runtime: Runtime, device: str) -> bool:
    """Say whether software on the CPU stands in for this device."""
    return device != "cpu" and any(d.is_emulated for d in runtime.devices() if d.name == device)


def emulation_note(device: str) -> str:
    """Say that an emulated device's times mean nothing."""
    return f"The CPU emulates {device} here, so the times say nothing of a real device."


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
    advice = "`narrowgauge doctor` says what to install for more."
    if runtime.name == "onnxruntime" and target_name(name) in _PLUG_INS:
        advice = plug_in_advice(target_name(name))
    raise OptionError(
        f"{runtime.name} has no device {name!r} on this machine. Available: {available}. {advice}"
    )


def plug_in_advice(device: str) -> str:
    """Say how to get one of ONNX Runtime's plug-in devices."""
    return f"For {device}, install its plug-in with: {install_command(device)}{_PLUG_INS[device]}"
