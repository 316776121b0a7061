"""Works out the cost and the drop of every cascade of some models, from one run of each.

A cascade runs its stages in turn, and a sample leaves at the first stage that is sure of it. A
stage is sure where the gap between its two best class scores is at least its `least_gap`.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from narrowgauge.graph.tensor import Array
from narrowgauge.measure.metric import Estimate

SLOWEST_PATH = 1.55
"""All stages together may cost this many times the plain model. The gates add a little more."""

_SHARES_PASSED_ON = np.arange(0.02, 0.8, 0.02)
_WORTH_A_THIRD_STAGE = 1.08
"""A third stage must save this much, since one of so many settings looks good by chance."""
_WORTH_ENDING, _SHARE_FOR_THE_LAST = 0.75, 0.6
_UNSEEN_LOSS = 30.0
"""A changed answer that no sample showed is taken to lose at least so many points."""
_USUAL_SCALE, _SCALE_SPREAD, _LEAST_SCALE = 0.75, 0.25, 0.45
"""The drop in the labels is usually this share of the predicted one, give or take.

It is below 1 because a model that disagrees with the float one has reasons of its own.
"""
MARGIN = 1.0
"""This many standard errors are added to a drop, since the search picks among many cascades."""


class StageRun(NamedTuple):
    """What one model showed on the samples that steer."""

    cost: float
    gaps: Array
    losses: Array
    """The accuracy that each sample is expected to lose by this model's answer, in points."""
    hands_over_to: frozenset[int] = frozenset()
    """The models that this one is the beginning of. They need not do its work again."""


class Cascade(NamedTuple):
    """Some models in a row, with what they are expected to cost and to lose together."""

    stages: tuple[int, ...]
    """The models' positions in the list of runs."""
    least_gaps: tuple[float, ...]
    """The gate of each stage but the last."""
    cost: float
    drop: Estimate

    @property
    def cautious_drop(self) -> float:
        return self.drop.value + MARGIN * self.drop.standard_error


def gaps_of(scores: Array) -> Array:
    """Return how far each row's best class score lies above its second best."""
    second, best = np.partition(scores, -2, axis=1)[:, -2:].T
    return np.asarray(best - second)


def exits_of(gaps: Sequence[Array], least_gaps: Sequence[float]) -> Array:
    """Return for each sample the number of the stage that answers it. NaN is never sure."""
    are_sure = [own >= least for own, least in zip(gaps, least_gaps, strict=False)]
    return np.asarray(np.argmax([*are_sure, np.ones(len(gaps[0]), bool)], axis=0))


def scale_to_labels(predicted: Array, shown: Array) -> float:
    """Return the factor that turns predicted losses into the drop that labels would show.

    Each has a row for each model. `shown` has the losses on the first samples, which have labels.
    """
    own, labelled = predicted[:, : shown.shape[1]].mean(axis=0), shown.mean(axis=0)
    if not own.any():
        return 1.0
    ratio = labelled.mean() / own.mean()
    variance = np.append(labelled - ratio * own, _UNSEEN_LOSS).var() / len(own) / own.mean() ** 2
    trust = _SCALE_SPREAD**2 / (_SCALE_SPREAD**2 + variance)
    return max(_LEAST_SCALE, float(_USUAL_SCALE + trust * (ratio - _USUAL_SCALE)))


def safe_to_end(runs: Sequence[StageRun], limit: float) -> list[int]:
    """List the models that may be a last stage. The first run is that of the plain model.

    No gate catches a last stage's errors, so a cheaper one must save much and lose little.
    """

    def is_safe(run: StageRun) -> bool:
        drop = _drop(run.losses, unseen)
        return drop.value + MARGIN * drop.standard_error < _SHARE_FOR_THE_LAST * limit

    unseen, most_cost = max(_usual_loss(run) for run in runs), _WORTH_ENDING * runs[0].cost
    return [0, *(n for n, run in enumerate(runs) if run.cost < most_cost and is_safe(run))]


def frontier(
    runs: Sequence[StageRun], lasts: Collection[int], plain_cost: float, only_exits: bool = False
) -> list[Cascade]:
    """List the cascades that end in one of `lasts`, cheapest first, each safer than the last.

    With `only_exits`, every stage must hand over to the next.
    """

    def rank(cascade: Cascade) -> float:
        return cascade.cost * (_WORTH_A_THIRD_STAGE if len(cascade.stages) > 2 else 1)

    kept, least_drop = [], math.inf
    for cascade in sorted(_cascades(runs, lasts, SLOWEST_PATH * plain_cost, only_exits), key=rank):
        if cascade.cautious_drop < least_drop:
            kept.append(cascade)
            least_drop = cascade.cautious_drop
    return kept


def _cascades(
    runs: Sequence[StageRun], lasts: Collection[int], most_cost: float, only_exits: bool
) -> Iterator[Cascade]:
    """Yield every row of two or three ever dearer stages, with every setting of its gates."""
    numbers = range(len(runs))
    for stages in (*product(numbers, lasts), *product(numbers, numbers, lasts)):
        own = [runs[number] for number in stages]
        costs = np.array([run.cost for run in own])
        resumes = [later in runs[number].hands_over_to for number, later in pairwise(stages)]
        if (np.diff(costs) <= 0).any() or (only_exits and not all(resumes)):
            continue
        costs[1:] -= np.where(resumes, costs[:-1], 0)
        if costs.sum() > most_cost:
            continue
        shares = _SHARES_PASSED_ON[:: len(stages) - 1]
        settings = (np.quantile(np.nan_to_num(run.gaps), shares).tolist() for run in own[:-1])
        gaps, losses = [run.gaps for run in own], np.array([run.losses for run in own])
        unseen = _usual_loss(own[0])
        for least_gaps in product(*settings):
            exits = exits_of(gaps, least_gaps)
            cost = float(costs.cumsum()[exits].mean())
            yield Cascade(
                stages, least_gaps, cost, _drop(losses[exits, np.arange(len(exits))], unseen)
            )


def _usual_loss(run: StageRun) -> float:
    """Return what one changed answer of this model loses, on average."""
    return max(_UNSEEN_LOSS, float(run.losses.sum()) / int(np.count_nonzero(run.losses) or 1))


def _drop(losses: Array, unseen: float) -> Estimate:
    """Estimate the mean loss. `unseen` stands for the errors that these samples happen to lack."""
    spread = np.append(losses, unseen).std()
    return Estimate(float(losses.mean()), float(spread / math.sqrt(len(losses))))
