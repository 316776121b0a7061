"""Defines the result of `doctor`, and its terminal view."""

from narrowgauge.document import Record
from narrowgauge.report.host import Hosted
from narrowgauge.report.quantities import columns
from narrowgauge.terminal import printable


class CpuReport(Record):
    """The machine's CPU."""

    name: str
    architecture: str
    cores: int
    features: tuple[str, ...]


class DeviceReport(Record):
    """A device that a runtime can use."""

    name: str
    kind: str
    description: str
    is_emulated: bool = False


class UnavailableDevice(Record):
    """A device that is installed but does not start, and why."""

    name: str
    reason: str


class RuntimeReport(Record):
    """What one runtime offers on this machine."""

    name: str
    installed: bool
    version: str | None = None
    formats: tuple[str, ...]
    devices: tuple[DeviceReport, ...] = ()
    convolution_methods: tuple[str, ...] = ()
    unavailable_devices: tuple[UnavailableDevice, ...] = ()
    """The devices that are installed, but on which no session starts."""


class Diagnosis(Hosted):
    """The result of `doctor`."""

    version: str
    python: str
    system: str
    cpu: CpuReport
    runtimes: tuple[RuntimeReport, ...]
    advice: tuple[str, ...]


def show_diagnosis(result: Diagnosis) -> str:
    """Format the machine, a table of runtimes and their devices, and the advice for a terminal."""
    cpu = result.cpu
    machine = (
        f"{result.on.address if result.on else f'narrowgauge {result.version}'}, "
        f"Python {result.python}, {result.system}\n"
        f"CPU: {cpu.name} ({cpu.architecture}), {cpu.cores} usable core"
        f"{'s' if cpu.cores > 1 else ''}\n"
        f"Features: {', '.join(cpu.features) or 'none that speed up inference'}"
    )
    rows = [("Runtime", "Version", "Formats", "Devices")]
    for runtime in result.runtimes:
        devices = [
            f"{device.name}: {device.description}{', emulated' if device.is_emulated else ''}"
            for device in runtime.devices
        ] or [""]
        rows.append(
            (
                runtime.name,
                runtime.version or "not installed",
                ", ".join(runtime.formats),
                devices[0],
            )
        )
        rows += [("", "", "", device) for device in devices[1:]]
    failures = [
        f"{runtime_report.name} cannot start {device.name}: {device.reason}."
        for runtime_report in result.runtimes
        for device in runtime_report.unavailable_devices
    ]
    parts = [machine, columns(rows, left=4), *failures, "\n".join(result.advice)]
    return printable("\n\n".join(parts).rstrip(), keep="\n")
