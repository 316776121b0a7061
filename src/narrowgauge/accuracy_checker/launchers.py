"""Defines the launchers, which say what runtime runs the model, and what its inputs are."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, PositiveInt, model_validator

from narrowgauge.accuracy_checker.entries import Entry, Names, listed

FOREIGN_FRAMEWORKS = frozenset(
    ("caffe", "caffe2", "g-api", "mxnet", "opencv", "paddle_paddle", "pytorch", "tf", "tf2")
)
OWN_RUNTIMES = {".onnx": "onnxruntime", ".tflite": "litert", ".xml": "openvino"}


class Input(Entry):
    """One input that a launcher declares."""

    name: str
    type: Literal["INPUT", "CONST_INPUT", "IMAGE_INFO"] = "INPUT"
    shape: Annotated[tuple[int, ...], BeforeValidator(listed)] | None = None
    layout: Literal["NCHW", "NHWC"] | None = None
    value: Any = None

    @model_validator(mode="after")
    def _constant_has_value(self) -> Self:
        if (self.type == "CONST_INPUT") != (self.value is not None):
            raise ValueError(f"the input {self.name} needs both CONST_INPUT and value, or neither")
        if self.value is not None and np.asarray(self.value).dtype.kind not in "biuf":
            raise ValueError(f"the value of the input {self.name} must be numbers")
        return self


class Launcher(Entry):
    """The base of the launchers."""

    runtime: ClassVar[str]
    suffix: ClassVar[str]

    framework: str
    model: str | None = None
    device: str = "cpu"
    tags: Names = ()
    batch: PositiveInt | None = None
    inputs: tuple[Input, ...] = ()

    @property
    def model_suffix(self) -> str:
        return Path(self.model or "").suffix.lower() or self.suffix

    def runs(self, suffix: str) -> bool:
        return suffix == self.suffix


class OnnxRuntimeLauncher(Launcher):
    """The launcher for ONNX Runtime."""

    runtime = "onnxruntime"
    suffix = ".onnx"

    execution_providers: tuple[Literal["CPUExecutionProvider"], ...] = ()


class TfliteLauncher(Launcher):
    """The launcher for TFLite."""

    runtime = "litert"
    suffix = ".tflite"


class OpenVinoLauncher(Launcher):
    """The launcher for OpenVINO."""

    runtime = "openvino"
    suffix = ".xml"

    weights: str | None = None
    cpu_extensions: str | None = None
    gpu_extensions: str | None = None

    def runs(self, suffix: str) -> bool:
        return suffix in OWN_RUNTIMES

    def extension(self, device: str) -> str | None:
        name = self.gpu_extensions if device.startswith("gpu") else self.cpu_extensions
        # AUTO asked for the layers that have since been built into the CPU plugin.
        return None if name == "AUTO" else name


LAUNCHERS: dict[str, type[Launcher]] = {
    "dlsdk": OpenVinoLauncher,
    "onnx_runtime": OnnxRuntimeLauncher,
    "openvino": OpenVinoLauncher,
    "tf_lite": TfliteLauncher,
}
