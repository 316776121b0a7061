"""Joins models into a cascade, and changes the gates of a written one, in any format."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

from narrowgauge.formats.detection import detect
from narrowgauge.graph import Graph
from narrowgauge.quantize.plan import Plan, stage_prefix


def join_stages(plan: Plan, files: Sequence[Path], path: Path) -> None:
    """Write a Plan's cascade from the file of each of its models."""
    import_module(f"narrowgauge.formats.{plan.format}.cascade").join(files, plan.stages, path)


def is_cascade(graph: Graph) -> bool:
    """Say whether `join_stages` wrote this model."""
    return any(operator.name.startswith(f"{stage_prefix(0)}gate") for operator in graph.operators)


def write_with_gates(model: Path, least_gaps: Mapping[int, float], path: Path) -> int:
    """Copy a cascade with other gates for these stages. Return how many of them it has."""
    module = import_module(f"narrowgauge.formats.{detect(model)}.cascade")
    return int(module.write_with_gates(model, least_gaps, path))
