"""Finds, fuses and quantizes the matrices in a generative model's ONNX files."""
