"""Divides the samples among calibration, the search and the holdout, a group at a time."""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

from narrowgauge.errors import DataError

MOST_CALIBRATION = 128
"""Statistics have settled after this many samples. Further ones do more good in the holdout."""
_MOST_UNSEARCHED = 64
"""This many suffice for ranges and means. Only GPTQ, which the search may try, gains from more."""
_MOST_SEARCH = 500
_CALIBRATION_SHARE = 0.2
_REFIT_SHARE = 1 / 3
_SEARCH_SHARE = 0.3
_DOMINANT_SHARE, _DOMINANT_SIZE = 0.05, 4
"""A group dominates if it has this share of the samples, and this many times the mean size."""


@dataclass(frozen=True)
class Split:
    """The positions of the samples in each part. With validation data, two of them index that."""

    calibration: tuple[int, ...]
    search: tuple[int, ...] = ()
    holdout: tuple[int, ...] = ()
    holdout_groups: tuple[int, ...] = ()
    """The group of each held-out sample."""
    repeats: int = 0
    """Samples left out for being identical to another: a copy is no further evidence."""
    leaks: bool = False
    """There were too few groups to hold any out whole, so the holdout counts as one."""

    @property
    def observed(self) -> tuple[int, ...]:
        """Return the calibration samples that give statistics. Any others serve a refit."""
        return self.calibration[:MOST_CALIBRATION]


@dataclass(frozen=True)
class Pool:
    """What the split knows of each sample of one set."""

    fingerprints: Sequence[bytes]
    groups: Sequence[int]
    are_queries: bool = False
    """The groups are search queries, whose rows are scored together and so stay adjacent."""
    longest: int | None = None
    """The longest sample, if lengths differ. It is held out, so that the verdict covers it."""


def calibration_only(count: int, seed: int, search: bool, wanted: int = 0) -> Split:
    """Pick calibration samples at random, from a set of which nothing is held out."""
    order = list(range(count))
    random.Random(seed).shuffle(order)
    return Split(tuple(order[: max(wanted, MOST_CALIBRATION) if search else _MOST_UNSEARCHED]))


def three_ways(pool: Pool, seed: int, wanted: int = 0) -> Split:
    """Divide one set among all three parts. `wanted` is how many samples a refit could use."""
    groups, leaks = _shuffled_groups(pool, (), (), seed, needed=3)
    first = min(MOST_CALIBRATION, max(1, round(len(groups) * _CALIBRATION_SHARE)))
    first = max(first, min(wanted, int(len(groups) * _REFIT_SHARE)))
    split = _search_and_holdout(pool, groups[first:], leaks, seed)
    repeats = len(pool.groups) - sum(map(len, groups))
    calibration = _in_turns(groups[:first])[: max(wanted, MOST_CALIBRATION)]
    return replace(split, calibration=calibration, repeats=repeats)


def with_validation(calibration: Split, used: Pool, pool: Pool, seed: int) -> Split:
    """Divide validation data, leaving out whatever repeats or shares a group with `used`."""
    groups, leaks = _shuffled_groups(pool, set(used.fingerprints), set(used.groups), seed, needed=2)
    split = _search_and_holdout(pool, groups, leaks, seed)
    repeats = len(pool.groups) - sum(map(len, groups))
    return replace(split, calibration=calibration.calibration, repeats=repeats)


def _search_and_holdout(pool: Pool, groups: list[list[int]], leaks: bool, seed: int) -> Split:
    """Divide the groups between the search and the holdout, and shuffle each part.

    Work may stop after the first few samples, so those must be a fair draw from all of them.
    """
    count = min(_MOST_SEARCH, max(1, round(len(groups) * _SEARCH_SHARE)))
    shuffle = random.Random(seed).shuffle

    def in_random_order(some_groups: Sequence[list[int]]) -> list[list[int]]:
        units = (
            list(some_groups)
            if pool.are_queries
            else [[position] for position in chain(*some_groups)]
        )
        shuffle(units)
        return units

    search = tuple(chain(*in_random_order(groups[:count])))[:_MOST_SEARCH]
    held_out = in_random_order(_thinned(groups[count:], pool))
    held_out.sort(key=lambda unit: not _has_longest(unit, pool))
    holdout = tuple(chain(*held_out))
    numbers = tuple(0 if leaks else pool.groups[index] for index in holdout)
    return Split((), search, holdout, numbers, leaks=leaks)


def _has_longest(group: Sequence[int], pool: Pool) -> bool:
    if pool.longest is None:
        return False
    return any(pool.fingerprints[index] == pool.fingerprints[pool.longest] for index in group)


def _is_dominant(group: Sequence[int], pool: Pool, group_count: int) -> bool:
    """Say whether so much of the data is in it that a holdout without it would not be fair."""
    samples = len(pool.groups)
    return len(group) > samples * max(_DOMINANT_SHARE, _DOMINANT_SIZE / group_count)


def _thinned(held_out: list[list[int]], pool: Pool) -> list[list[int]]:
    """Cut each dominant group to the share that is held out of the other samples."""
    group_count = len(set(pool.groups))
    dominant = [group for group in held_out if _is_dominant(group, pool, group_count)]
    others = [group for group in held_out if not _is_dominant(group, pool, group_count)]
    if not (dominant and others) or pool.are_queries:
        return held_out
    share = sum(map(len, others)) / (len(pool.groups) - sum(map(len, dominant)))
    for group in dominant:
        group.sort(key=lambda index: not _has_longest([index], pool))
    return [*others, *(group[: math.ceil(share * len(group))] for group in dominant)]


def _in_turns(groups: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Order the samples with one of each group before a second of any, as work may stop early."""
    return tuple(index for turn in zip_longest(*groups) for index in turn if index is not None)


def _shuffled_groups(
    pool: Pool, used: Collection[bytes], used_groups: Collection[int], seed: int, needed: int
) -> tuple[list[list[int]], bool]:
    """Return the distinct samples in shuffled groups, and whether the groups were broken up."""
    firsts: dict[bytes, int] = {}
    for index, fingerprint in enumerate(pool.fingerprints):
        if fingerprint not in used:
            firsts.setdefault(fingerprint, index)
    if len(firsts) < needed:
        others = " that are not also calibration samples" if used else ""
        raise DataError(
            f"Checking accuracy takes at least {needed} different samples{others}, and there are "
            f"{len(firsts)}. Give more (a few hundred is good), or use --no-search to skip "
            "the check."
        )
    members: dict[int, list[int]] = {}
    for index in firsts.values():
        if pool.groups[index] not in used_groups:
            members.setdefault(pool.groups[index], []).append(index)
    leaks = len(members) < needed
    groups = [[index] for index in firsts.values()] if leaks else list(members.values())
    shuffle = random.Random(seed).shuffle
    shuffle(groups)
    for group in groups:
        shuffle(group)
    # The holdout is taken from the end.
    group_count = len(set(pool.groups))
    groups.sort(key=lambda g: _has_longest(g, pool) or _is_dominant(g, pool, group_count))
    return groups, leaks
