"""Builds a result's figures for each layer of a model file."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from narrowgauge.calibration.moves.cascade import Cascade, stages_of
from narrowgauge.calibration.stopwatch import CANDIDATE, FLOAT, Speed
from narrowgauge.calibration.workbench.building import SECONDS_EACH, Workbench
from narrowgauge.calibration.workbench.exits import StageRunner
from narrowgauge.calibration.workbench.trials import layers_of
from narrowgauge.graph.work import Work
from narrowgauge.measure.timing import Timings
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.float16 import has_block_kernel
from narrowgauge.quantize.network import QUANTIZED, Network
from narrowgauge.quantize.placement import Placement
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.planner import Planner
from narrowgauge.quantize.source import FUSE_ATTENTION
from narrowgauge.quantize.work import other_work, total_work, with_weights, work_shares
from narrowgauge.report.calibration import KEPT, Exit, LayerOutcome
from narrowgauge.runtimes.contract import Kernel
from narrowgauge.search.planning import Planning
from narrowgauge.search.recipes import Recipe


def execution(planner: Planner, placement: Placement, kernels: Sequence[Kernel]) -> dict[str, Any]:
    """Return each layer as planned and as executed, and the share of the work done in integers."""
    network, as_planned = planner.network, planner.platform.has_own_kernels
    executed = {} if as_planned else executed_precisions(network, kernels)
    layers = layer_outcomes(planner, placement, executed)
    total = total_work(network, planner.statistics)
    # In a fused attention operator, only the projection is in integers.
    share = sum(
        with_weights(network.by_name[layer.name], planner.statistics) / total or layer.work_share
        for layer in layers
        if _in_integers(layer)
    )
    in_float16 = (
        layer.work_share
        for layer in layers
        if layer.name in placement.precisions and not _in_integers(layer)
    )
    return {
        "layers": layers,
        "integer_share": min(share, 1.0) if kernels or as_planned else None,
        "float16_share": min(sum(in_float16), 1.0) if placement.in_float16 else None,
    }


def executed_precisions(network: Network, kernels: Sequence[Kernel]) -> dict[str, str]:
    """Return the precision in which a profile shows each layer to have run."""
    executed: dict[str, str] = {}
    for kernel in (inner for outer in kernels for inner in (outer, *outer.inside)):
        for name in layers_of(kernel, network):
            # A bias or clamp left outside the kernel does not make the layer a float one.
            if name in kernel.layers or name not in executed:
                executed[name] = kernel.precision
    return executed


def _in_integers(layer: LayerOutcome) -> bool:
    if layer.executed is None:
        return layer.precision != KEPT and Precision(layer.precision).computes_in_integers
    return layer.executed in ("int8", "int16")


def layer_outcomes(
    planner: Planner, placement: Placement, executed: Mapping[str, str]
) -> list[LayerOutcome]:
    """Describe each layer for the result. `executed` has the precisions that a profile showed."""
    network = planner.network
    shares, other = (
        work_shares(network, planner.statistics),
        other_work(network, planner.statistics),
    )
    return [
        LayerOutcome(
            name=layer.name,
            type=layer.type,
            precision=KEPT
            if layer.obstacle == QUANTIZED
            else placement.precisions.get(layer.name, Precision.FLOAT).value,
            executed=executed.get(layer.name),
            reason=placement.reasons.get(layer.name),
            work_share=shares[layer.name],
            has_weights=layer.weights is not None or other.get(layer.name, Work()).has_weights,
            work_is_whole=not other.get(layer.name, Work()).gaps,
        )
        for layer in network.layers
    ]


def runtime_operators(network: Network, plan: Plan, kernels: Sequence[Kernel]) -> list[str]:
    """List the operators outside the format's standard that the Plan adds."""
    dynamic = (name for name, layer in plan.layers.items() if layer.precision is Precision.DYNAMIC)
    added = {network.by_name[name].runtime_operator for name in dynamic}
    if any(has_block_kernel(network.by_name[name], plan) for name in plan.layers):
        added.add("MatMulNBits")
    if FUSE_ATTENTION in plan.rewrites:  # only the writer knows whether any attention matched
        added |= {kernel.type for kernel in kernels} & {"MultiHeadAttention"}
    return sorted(added - {""})


def paths_of(
    planning: Planning, recipe: Recipe, speed: Speed, held_out: StageRunner
) -> dict[str, Any]:
    """Return a cascade's exits and its slowest path, or nothing for any other model."""
    if not (plan := planning.plan(recipe)).stages:
        return {}
    (move,) = (move for move in planning.moves if isinstance(move, Cascade))
    names = [move.stage_in_words(stage) or "the whole model" for stage in stages_of(recipe)]
    counts = np.bincount(held_out.exits(plan), minlength=len(names))
    return {
        "exits": [
            Exit(name=name, share=count / counts.sum())
            for name, count in zip(names, counts, strict=True)
        ],
        "slowest_ms": speed.timings[FLOAT].median_ms
        / _speedup_if_never_sure(plan, held_out.workbench),
    }


def _speedup_if_never_sure(cascade: Plan, workbench: Workbench) -> float:
    """Time a copy whose gates pass every row on, since perhaps no sample took that path."""
    never = {"least_gap": float(np.finfo(np.float32).max)}
    stages = tuple(stage.model_copy(update=never) for stage in cascade.stages)
    unsure, stopwatch = cascade.model_copy(update={"stages": stages}), workbench.stopwatch

    def timed() -> Timings:
        timer = workbench.timer({CANDIDATE: workbench.load(unsure)}, [workbench.timed_inputs])
        return stopwatch.time(timer, [FLOAT, CANDIDATE], 2 * SECONDS_EACH, math.inf)

    timings = stopwatch.remembered(workbench.timing_cache(unsure.digest()), timed)
    return timings.ratio(CANDIDATE, FLOAT).value
