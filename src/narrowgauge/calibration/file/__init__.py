"""Calibrating a model that is one file."""
