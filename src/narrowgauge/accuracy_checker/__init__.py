"""Turns Accuracy Checker YAML files into samples and metrics. It is internal."""
