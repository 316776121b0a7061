"""The engine of `benchmark`, `tune` and `run`: timing cases, hints and tuning."""
