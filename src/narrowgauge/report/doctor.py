"""The terminal view of a diagnosis."""

from narrowgauge.report.columns import columns
from narrowgauge.results.doctor import Diagnosis


def show_diagnosis(result: Diagnosis) -> str:
    cpu = result.cpu
    machine = (
        f"narrowgauge {result.version}, Python {result.python}, {result.system}\n"
        f"CPU: {cpu.name} ({cpu.architecture}), {cpu.cores} usable core{'s' * (cpu.cores > 1)}\n"
        f"Features: {', '.join(cpu.features) or 'none that speed up inference'}"
    )
    rows = [("Runtime", "Version", "Formats", "Devices")]
    for each in result.runtimes:
        devices = [f"{device.name}: {device.description}" for device in each.devices] or [""]
        rows.append(
            (each.name, each.version or "not installed", ", ".join(each.formats), devices[0])
        )
        rows += [("", "", "", device) for device in devices[1:]]
    failures = [
        f"{each.name} cannot start {device.name}: {device.reason}."
        for each in result.runtimes
        for device in each.unavailable_devices
    ]
    return "\n\n".join(
        [machine, columns(rows, left=4), *failures, "\n".join(result.advice)]
    ).rstrip()
