"""Prepares a float ONNX model for the quantizer, and applies a Plan to it."""
