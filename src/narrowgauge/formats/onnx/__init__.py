"""Reads, cuts, quantizes and writes ONNX files."""
