"""The result of `doctor`."""

from narrowgauge.results.document import Document, Record


class CpuReport(Record):
    name: str
    architecture: str
    cores: int
    features: tuple[str, ...]


class DeviceReport(Record):
    name: str
    kind: str
    description: str


class UnavailableDevice(Record):
    name: str
    reason: str


class RuntimeReport(Record):
    name: str
    installed: bool
    version: str | None = None
    formats: tuple[str, ...]
    devices: tuple[DeviceReport, ...] = ()
    convolution_methods: tuple[str, ...] = ()
    unavailable_devices: tuple[UnavailableDevice, ...] = ()
    """Installed, but no session starts on them."""


class Diagnosis(Document):
    version: str
    python: str
    system: str
    cpu: CpuReport
    runtimes: tuple[RuntimeReport, ...]
    advice: tuple[str, ...]
