"""The adapter for OpenVINO."""

from narrowgauge.runtimes.openvino.adapter import OpenVino

RUNTIME = OpenVino()
