"""Finds out, from a written cascade alone, which stage answers each input."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import numpy as np

from narrowgauge.execution.machine import Machine
from narrowgauge.execution.timing_inputs import Feed
from narrowgauge.formats.cascades import write_with_gates
from narrowgauge.graph.tensor import Array
from narrowgauge.report.calibration import Exit
from narrowgauge.runtimes.contract import Session
from narrowgauge.runtimes.deployment import Deployment

_MOST_GATES = 8


class Paths(NamedTuple):
    """The ways through a cascade."""

    exits: tuple[Exit, ...]
    slowest: Session
    """A copy of the cascade in which no early stage is ever sure."""


def paths_through(
    deployment: Deployment, machine: Machine, feeds: Sequence[Feed], scratch: Path
) -> Paths:
    """Count the rows that each stage answers.

    A row goes past a stage if its answer changes when that stage is made sure of everything.
    """
    (part,) = deployment.parts

    def with_gates(least_gaps: dict[int, float]) -> tuple[int, Session]:
        path = Path(mkdtemp(dir=scratch), part.model.name)
        count = write_with_gates(part.model, least_gaps, path)
        options = replace(part.options, weights=None)
        return count, machine.load(Deployment.of(deployment.runtime, path, options))

    gates, slowest = with_gates(dict.fromkeys(range(_MOST_GATES), math.inf))
    answers = _rows(machine.load(deployment), feeds)
    stages_passed = sum(
        ~np.isclose(_rows(with_gates({gate: -math.inf})[1], feeds), answers, atol=0).all(axis=1)
        for gate in range(gates)
    )
    shares = np.bincount(stages_passed, minlength=gates + 1) / len(answers)
    exits = (Exit(name=f"stage {number}", share=share) for number, share in enumerate(shares, 1))
    return Paths(tuple(exits), slowest)


def _rows(session: Session, feeds: Sequence[Feed]) -> Array:
    """Return all outputs for each sample of the feeds, as one row."""
    runs = (session.run(feed).values() for feed in feeds)
    return np.vstack([np.hstack([own.reshape(len(own), -1) for own in run]) for run in runs])
