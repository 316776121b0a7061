"""The engine of `compare`: align two models, attribute error and time, diagnose."""
