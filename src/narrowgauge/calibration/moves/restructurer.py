"""Applies the structural moves that a Config asks for, and plans the edited model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from narrowgauge.calibration import cache_keys
from narrowgauge.calibration.budget import Budget
from narrowgauge.calibration.split import Split
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.calibration.workbench.observing import Collector
from narrowgauge.calibration.workbench.workload import Workload
from narrowgauge.execution.run_folder import Cache
from narrowgauge.execution.tasks import in_groups
from narrowgauge.measure.output_error import OutputError
from narrowgauge.platforms.table import Platform, Scheme
from narrowgauge.progress import Progress
from narrowgauge.quantize.plan import Plan, Structure, digest_of
from narrowgauge.quantize.planner import Config, Outline, Planner, observers_for
from narrowgauge.quantize.source import Source
from narrowgauge.quantize.statistics import Observer, Statistics
from narrowgauge.search.trials import OutOfTimeError

if TYPE_CHECKING:
    from narrowgauge.calibration.moves.structural import StructuralMove

PROBING = Scheme("probing", {})
"""This scheme is all in float, like FLOAT, but is never delivered, so it needs no statistics."""

_PLANNERS_KEPT = 2
_SAMPLES_FOR_BRANCHES = 48
_LATEST_FOR_BRANCHES = 0.45
"""The share of a time budget after which a branch that has not run is taken for untaken."""


@dataclass
class Restructurer:
    """Edits and observes the model for the structural moves, and holds what they share."""

    workbench: Workbench
    workload: Workload
    split: Split
    platform: Platform
    excluded: Mapping[str, str]
    progress: Progress
    error: OutputError | None
    """The search's measure of output error, or None under --no-search."""
    budget: Budget
    moves: dict[str, "StructuralMove"] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)
    """What stopped a move, by the move's name."""
    _structures: dict[Outline, Structure] = field(default_factory=dict)
    _planners: dict[object, Planner] = field(default_factory=dict)

    def whole(
        self, schemes: Sequence[Scheme], search: bool, has_spent: Callable[[float, int], bool]
    ) -> tuple[int, Planner]:
        """Observe the unedited model. Return the count of samples seen, and its Planner."""
        workbench, source = self.workbench, self.workbench.source
        observers = observers_for(source.network, schemes, self.platform, covariance=search)
        collector = Collector(workbench, self.workload.calibration, self.progress, search)
        seen, statistics = collector.collect(observers, self.split.observed, self._cache, has_spent)
        self._observed = self.split.observed[:seen]
        statistics = self._only_where_held_out(statistics)
        sha256 = workbench.model_sha256
        self._unedited = Planner(source, sha256, self.platform, statistics, self.excluded)
        return seen, self._unedited

    def draft_plan(self, config: Config) -> Plan:
        """Observe the user's draft model, and plan it in this Config's scheme."""
        assert self.workbench.draft is not None
        source, sha256, _ = self.workbench.draft
        statistics = self._statistics(source, config, sha256)
        planner = Planner(source, sha256, self.platform, statistics, {})
        return planner.plan(
            replace(
                config,
                fallbacks={},
                kept=dict.fromkeys(planner.fragile_layers(config.scheme), "is fragile"),
            )
        )

    def check_time(self) -> None:
        """Raise OutOfTimeError if the search must end. Moves call this before slow work."""
        if self.budget.left_to_search < 0:
            raise OutOfTimeError

    def planner(self, config: Config) -> Planner:
        """Return the Planner for the edited model. The last few are kept."""
        key = config.outline, config.scheme, config.compensate
        planner = self._planners.pop(key, None) or self._planner(config)
        self._planners = {**dict(list(self._planners.items())[1 - _PLANNERS_KEPT :]), key: planner}
        return planner

    def structure(self, outline: Outline) -> Structure:
        """Return the moves' records for an outline. Each is worked out only once."""
        if outline and outline not in self._structures:
            earlier, (name, choices) = self.structure(outline[:-1]), outline[-1]
            move = self.moves[name]
            self._structures[outline] = {**earlier, move.plan_key: move.record(dict(choices))}
        return self._structures.get(outline, {})

    def _planner(self, config: Config) -> Planner:
        """Edit the model as the Config's outline says, and collect its statistics."""
        workbench, outline = self.workbench, config.outline
        source = workbench.source_for(structure := self.structure(outline))
        moves = (self.moves[name] for name, _ in outline)
        version = max(move.format_version(structure[move.plan_key]) for move in moves)
        if config.scheme == PROBING:
            platform = replace(self.platform, integer_ports=False, integers_only=False)
            return Planner(source, workbench.model_sha256, platform, {}, {}, structure, version)
        statistics = self._only_where_held_out(
            self._statistics(source, config, digest_of(structure))
        )
        added = {
            layer.name: move.reason
            for move in self.moves.values()
            for layer in source.network.layers
            if move.mark and move.mark in layer.name and not self.platform.integers_only
        }
        kept = {**added, **self.excluded}
        return Planner(
            source,
            workbench.model_sha256,
            self.platform,
            statistics,
            kept,
            structure,
            version,
            self._unedited,
        )

    def _statistics(self, source: Source, config: Config, key: str) -> Statistics:
        """Observe another model than the user's on the same samples. `key` stands for it."""
        observers = observers_for(source.network, [config.scheme], self.platform, config.compensate)
        collector = Collector(
            self.workbench, self.workload.calibration, self.progress, True, source
        )
        cache = self._cache.within(key)
        return collector.collect(observers, self._observed, cache, lambda *_: False)[1]

    def _only_where_held_out(self, statistics: Statistics) -> Statistics:
        """Mark as unreached each branch that no held-out sample takes, so it stays in float."""
        untaken = self._untaken_by_holdout & statistics.keys()
        return statistics | {name: replace(statistics[name], samples=0) for name in untaken}

    @cached_property
    def _untaken_by_holdout(self) -> set[str]:
        """Find the witness tensors of the branches that no held-out sample takes."""
        layers, holdout = self.workbench.source.network.layers, self.split.holdout
        witnesses = {
            layer.subgraph.witness for layer in layers if layer.subgraph and layer.subgraph.witness
        }
        if not (witnesses and holdout):
            return set()
        samples, untaken = self.workload.checking, set(witnesses)
        collector = Collector(self.workbench, samples, self.progress, search_follows=True)
        for group in in_groups(holdout, _SAMPLES_FOR_BRANCHES):
            observers = dict.fromkeys(sorted(untaken), Observer())
            cache = cache_keys.statistics_cache(self.workbench.cache, samples, group)
            _, statistics = collector.collect(observers, group, cache, lambda *_: False)
            untaken = {name for name in untaken if not statistics[name].samples}
            if not untaken or self.budget.has_spent(_LATEST_FOR_BRANCHES):
                break
        return untaken

    @cached_property
    def _cache(self) -> Cache:
        return cache_keys.statistics_cache(
            self.workbench.cache, self.workload.calibration, self.split.observed
        )
