"""Finds out what a machine can run, and what to install for more."""

from importlib.metadata import packages_distributions
from importlib.util import find_spec

from narrowgauge import __version__, runtimes
from narrowgauge.errors import MissingExtraError
from narrowgauge.execution.machine import Machine
from narrowgauge.options.machine import host_of
from narrowgauge.report.doctor import (
    CpuReport,
    DeviceReport,
    Diagnosis,
    RuntimeReport,
    UnavailableDevice,
)
from narrowgauge.runtimes.devices import plug_in_advice, unavailable_devices

_DRIVER = "a driver for Vulkan, Metal or Direct3D 12"
_CUDA = 'pip install "onnxruntime-gpu[cuda,cudnn]"'
_FOR_A_GPU = {
    "onnxruntime": f"{_DRIVER}; or for CUDA, onnxruntime-gpu as docs/install.md says",
    "litert": _DRIVER,
    "openvino": "Intel's OpenCL driver, for an Intel GPU",
}


def diagnose(machine: Machine) -> Diagnosis:
    """Examine a machine's CPU, runtimes and devices."""
    names = (name for name in runtimes.RUNTIMES if not (machine.address and name == runtimes.WEB))
    cpu, examined = machine.cpu, [_examine(machine, name) for name in names]
    advice = [tip for _, tip in examined if tip]
    if not (machine.address or find_spec("onnxruntime_qnn")):
        advice.append(plug_in_advice("qnn"))
    is_known = not machine.system.get("lacks")  # NumPy tells the features
    if is_known and cpu.architecture == "x86_64" and "vnni" not in cpu.features:
        advice.append(
            "This CPU has no VNNI: INT8 gains less here, and full 8-bit weights can saturate."
        )
    return Diagnosis(
        version=__version__,
        python=machine.system["python"],
        system=machine.system["system"],
        cpu=CpuReport(
            name=cpu.name,
            architecture=cpu.architecture,
            cores=machine.cores,
            features=tuple(sorted(cpu.features)),
        ),
        runtimes=tuple(report for report, _ in examined),
        advice=(*dict.fromkeys(advice), *([] if machine.address else _overlaps())),
        on=host_of(machine),
    )


def _overlaps() -> list[str]:
    """Warn where pip has installed two builds of one module over each other, silently."""
    builds = packages_distributions()
    return [
        f"{' and '.join(names)} have overwritten each other's files. docs/install.md says how to "
        "keep one."
        for module in ("onnxruntime", "cv2")
        if len(names := sorted(set(builds.get(module, ())))) > 1
    ]


def _examine(machine: Machine, name: str) -> tuple[RuntimeReport, str | None]:
    """Describe one runtime, with any advice on what to install for it."""
    formats = runtimes.entry(name).formats
    try:
        runtime = machine.runtime(name)
    except MissingExtraError as error:
        return RuntimeReport(name=name, installed=False, formats=formats), str(error)
    devices = tuple(DeviceReport(**vars(device)) for device in runtime.devices())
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
    if machine.address or name == runtimes.WEB or any(device.kind == "gpu" for device in devices):
        return report, None
    if any(device.name == "cuda" for device in report.unavailable_devices):
        return report, f"For CUDA, install NVIDIA's driver, and the libraries with: {_CUDA}"
    needed = _FOR_A_GPU[name]
    if name == "onnxruntime" and not find_spec("onnxruntime_ep_webgpu"):
        needed = f"the WebGPU plug-in ({runtimes.install_command('webgpu')}) and {needed}"
    return report, f"For a GPU on {name}, install {needed}."
