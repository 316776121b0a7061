"""Applies a Plan to an OpenVINO IR, as FakeQuantize layers and integer constants."""
