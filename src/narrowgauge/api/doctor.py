"""`doctor`: what this machine can run, and what to install for more."""

import platform
from importlib.metadata import packages_distributions
from importlib.util import find_spec

from narrowgauge import __version__, runtimes
from narrowgauge.errors import MissingExtraError
from narrowgauge.platforms.cpu import this_cpu, usable_cores
from narrowgauge.report.doctor import (
    CpuReport,
    DeviceReport,
    Diagnosis,
    RuntimeReport,
    UnavailableDevice,
)
from narrowgauge.runtimes.devices import unavailable_devices

_DRIVER = "a driver for Vulkan, Metal or Direct3D 12"
_CUDA = 'pip install "onnxruntime-gpu[cuda,cudnn]"'
_FOR_A_GPU = {
    "onnxruntime": f"{_DRIVER}; or for CUDA, onnxruntime-gpu as docs/install.md says",
    "litert": _DRIVER,
    "openvino": "Intel's OpenCL driver, for an Intel GPU",
}


def doctor() -> Diagnosis:
    """List the runtimes, their devices and the CPU's features, with what to install for more."""
    cpu = this_cpu()
    reports, advice = [], []
    for name in runtimes.RUNTIMES:
        report, tip = _examine(name)
        reports.append(report)
        advice += [tip] if tip else []
    if cpu.architecture == "x86_64" and "vnni" not in cpu.features:
        advice.append(
            "This CPU has no VNNI: INT8 gains less here, and full 8-bit weights can saturate."
        )
    return Diagnosis(
        version=__version__,
        python=platform.python_version(),
        system=f"{platform.system()} {platform.release()}",
        cpu=CpuReport(
            name=cpu.name,
            architecture=cpu.architecture,
            cores=usable_cores(),
            features=tuple(sorted(cpu.features)),
        ),
        runtimes=tuple(reports),
        advice=(*advice, *_overlaps()),
    )


def _overlaps() -> list[str]:
    """pip installs two builds of one module over each other, without a word."""
    builds = packages_distributions()
    return [
        f"{' and '.join(names)} have overwritten each other's files. docs/install.md says how to "
        "keep one."
        for module in ("onnxruntime", "cv2")
        if len(names := sorted(set(builds.get(module, ())))) > 1
    ]


def _examine(name: str) -> tuple[RuntimeReport, str | None]:
    formats = runtimes.entry(name).formats
    try:
        runtime = runtimes.get(name)
    except MissingExtraError as error:
        return RuntimeReport(name=name, installed=False, formats=formats), str(error)
    devices = tuple(DeviceReport(**vars(each)) for each in runtime.devices())
    report = RuntimeReport(
        name=name,
        installed=True,
        version=runtime.version,
        formats=formats,
        devices=devices,
        convolution_methods=runtime.methods,
        unavailable_devices=tuple(
            UnavailableDevice(name=device.name, reason=why)
            for device, why in unavailable_devices(runtime).items()
        ),
    )
    if any(each.kind == "gpu" for each in devices):
        return report, None
    if any(each.name == "cuda" for each in report.unavailable_devices):
        return report, f"For CUDA, install NVIDIA's driver, and the libraries with: {_CUDA}"
    needed = _FOR_A_GPU[name]
    if name == "onnxruntime" and not find_spec("onnxruntime_ep_webgpu"):
        needed = f"the WebGPU plug-in ({runtimes.install_command('webgpu')}) and {needed}"
    return report, f"For a GPU on {name}, install {needed}."
