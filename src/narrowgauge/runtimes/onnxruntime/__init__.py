"""The adapter for ONNX Runtime."""

from narrowgauge.runtimes.onnxruntime.adapter import OnnxRuntime

RUNTIME = OnnxRuntime()
