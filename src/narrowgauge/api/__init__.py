"""The commands as Python functions. Import them from `narrowgauge` itself."""
