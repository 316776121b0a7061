"""One-sided bounds on a mean of paired differences."""

from collections.abc import Callable

import numpy as np

from narrowgauge.graph.tensor import Array

_DRAWS = 20_000
_LEVELS = 64


def upper_bound(differences: Array, worst: float, alpha: float) -> float:
    """Return Gaffke's bound: a quantile of the randomly weighted mean, with one `worst` pair added.

    The added pair stands for what was not seen, so the width is never zero. With differences
    of 0 and 1 alone, this is the Clopper-Pearson bound.
    """
    values, counts = _grouped(differences)
    shapes = np.append(counts, 1)
    weights = np.random.default_rng(0).standard_gamma(shapes, (_DRAWS, len(shapes)))
    means = weights @ np.append(values, max(worst, values.max())) / weights.sum(axis=1)
    return float(np.quantile(means, 1 - alpha))


def _grouped(values: Array) -> tuple[Array, Array]:
    """Return the mean and count of nearly equal values, whose weights sum to one gamma variate."""
    distinct, level = np.unique(values, return_inverse=True)
    if len(distinct) > _LEVELS:
        level = np.rint((values - distinct[0]) / np.ptp(distinct) * _LEVELS).astype(int)
    counts = np.bincount(level)
    used = counts > 0
    return np.bincount(level, values)[used] / counts[used], counts[used]


def standard_error(values: Array) -> float:
    """Return the standard error of their mean, or zero for a single value."""
    return float(np.std(values, ddof=1) / np.sqrt(len(values))) if len(values) > 1 else 0.0


def typical_size(groups: Array) -> float:
    """Return the mean size of the group that a random sample is in."""
    return float(np.bincount(groups)[groups].mean())


def group_terms(losses: Array, groups: Array, worst: float) -> tuple[Array, float]:
    """Return one term for each group, with the same mean as `losses`, and the worst unseen term."""
    sizes, mean = np.bincount(groups), losses.mean()
    if len(sizes) == len(losses):
        return losses, worst
    terms = mean + np.bincount(groups, losses - mean) / sizes.mean()
    return terms, float(mean + (worst - mean) * typical_size(groups) / sizes.mean())


def pseudo_values(statistic: Callable[[Array], float], groups: Array, parts: int) -> Array:
    """Return jackknife pseudo-values: what each part of the samples adds to a statistic.

    `statistic` takes a mask of the samples to keep, and a group is never divided. The values
    average to its result on all samples, and vary as the terms of a mean with the same error would.
    """
    whole, count = statistic(np.ones(len(groups), bool)), int(groups.max()) + 1
    parts = min(parts, count)
    if parts < 2:
        return np.array([whole])
    member = (np.random.default_rng(0).permutation(count) % parts)[groups]
    without = np.array([statistic(member != part) for part in range(parts)])
    values: Array = whole + (parts - 1) * (without.mean() - without)
    return values
