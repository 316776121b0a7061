"""Builds, observes and measures the candidates of a model file."""
