"""Calibrates a generative model: a folder in, and a faster folder out."""
