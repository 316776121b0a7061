"""The structural moves, by the names that --allow takes and the keys that plans store."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from narrowgauge.calibration.moves.cascade import Cascade
from narrowgauge.calibration.moves.exit_early import ExitEarly
from narrowgauge.calibration.moves.merge_tokens import MergeTokens
from narrowgauge.calibration.moves.prune import Prune
from narrowgauge.calibration.moves.resize import ResizeInput
from narrowgauge.calibration.moves.structural import StructuralMove
from narrowgauge.errors import OptionError
from narrowgauge.quantize.plan import Structure, invalid_plan
from narrowgauge.quantize.source import Source

STRUCTURAL_MOVES: list[type[StructuralMove]] = [Prune, MergeTokens, ResizeInput, ExitEarly]
"""Their passes run in this order. Stored plans rely on it, so a new move goes at the end."""


def allowed_moves(names: Collection[str]) -> list[type[StructuralMove]]:
    """Return the moves that edit the graph, of those that these words of --allow name."""
    known = [*(move.name for move in STRUCTURAL_MOVES), Cascade.name]
    for name in sorted({*names} - {*known, "all"}):
        raise OptionError(f"Cannot allow {name!r}. Name {', '.join(known)}, or all.")
    return [move for move in STRUCTURAL_MOVES if move.name in names or "all" in names]


def allows_cascade(names: Collection[str]) -> bool:
    """Say whether these words of --allow name the cascade, whose early stages may use any move."""
    return Cascade.name in names or "all" in names


def moves_to_set_up(names: Collection[str]) -> list[type[StructuralMove]]:
    """Return the allowed moves, and those that only a cascade's early stages may use."""
    allowed, has_stages = allowed_moves(names), allows_cascade(names)
    return [m for m in STRUCTURAL_MOVES if m in allowed or (has_stages and m is not ExitEarly)]


def restructured(source: Source, structure: Structure | None) -> Source:
    """Run each move's pass with its record. Raise ModelError if one does not fit the model."""
    for move in STRUCTURAL_MOVES:
        if structure and (record := structure.get(move.plan_key)):
            source = source.edited(partial(move.edit, network=source.network, record=record))
    return source


def read_structure(stored: Structure | None, plan: Path) -> Structure:
    """Turn the JSON of a stored plan's structure into each move's own record."""
    moves, structure = {move.plan_key: move for move in STRUCTURAL_MOVES}, {}
    for key, value in (stored or {}).items():
        if key not in moves:
            raise OptionError(
                f"The plan {plan} changes the model by {key!r}, which this release does not know. "
                "Upgrade narrowgauge."
            )
        try:
            structure[key] = TypeAdapter(moves[key].record_type | None).validate_python(value)
        except ValidationError as cause:
            raise invalid_plan(plan, cause, within=("structure", key)) from cause
    return structure
