"""The engine of `evaluate`."""
