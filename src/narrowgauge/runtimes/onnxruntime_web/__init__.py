"""The adapter for ONNX Runtime's WebAssembly build."""

from narrowgauge.runtimes.onnxruntime_web.adapter import WebRuntime

RUNTIME = WebRuntime()
