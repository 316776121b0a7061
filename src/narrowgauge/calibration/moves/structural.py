"""The contract of a move that edits the graph.

Such a move is one class. It owns its name for --allow, its record in the Plan, and the pass that
makes the edit from that record. Its only other mention is in the list in `catalogue.py`.
"""

import math
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from narrowgauge.calibration.moves.restructurer import PROBING, Restructurer
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.data.samples import Samples
from narrowgauge.graph.editor import Editor
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.table import FLOAT, Precision
from narrowgauge.quantize import work
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import PlanVersion
from narrowgauge.quantize.planner import Config, Planner
from narrowgauge.search.candidates import Candidate, Candidates
from narrowgauge.search.planning import ConfigMove
from narrowgauge.search.recipes import Choice, Recipe
from narrowgauge.search.trials import TrialFailedError


@dataclass
class StructuralMove(ConfigMove):
    """A move that makes the model do less work, at some cost in accuracy."""

    restructurer: Restructurer

    is_structural = True
    plan_key: ClassVar[str]
    """The key of its record in a Plan's `structure`."""
    record_type: ClassVar[Any]
    """The type of that record, which pydantic writes and reads."""
    mark: ClassVar[str] = ""
    """A text in the names of the layers that its pass adds. They stay in float."""
    reason: ClassVar[str] = ""
    """Why those layers are in float, for the result."""

    def __post_init__(self) -> None:
        self.restructurer.moves[self.name] = self

    @classmethod
    @abstractmethod
    def suits(cls, view: Editor, planner: Planner, inputs: Mapping[str, Array]) -> bool:
        """Say whether it has much of this model to work on, as far as the graph tells."""

    @abstractmethod
    def record(self, choices: Mapping[str, Any]) -> Any:
        """Work out all that its pass needs for these choices, which are given by site."""

    @staticmethod
    @abstractmethod
    def edit(editor: Editor, network: Network, record: Any) -> None:
        """Make the edit. Stored plans rely on its result, and give it no samples."""

    @staticmethod
    def format_version(record: Any) -> PlanVersion:
        """Return the oldest plan format whose readers either know this record or refuse it."""
        return 3

    @classmethod
    def samples_wanted(cls, workbench: Workbench, samples: Samples) -> int:
        """Return how many calibration samples it could use, if it fits anything to them."""
        return 0

    def for_early_stages(self) -> list[Choice]:
        """List further choices that suit only a cascade's early stage. It follows `offers`."""
        return []

    def apply(self, config: Config, choices: Mapping[str, Hashable]) -> Config:
        return replace(config, outline=(*config.outline, (self.name, tuple(choices.items()))))

    def probed(self, candidates: Candidates, choices: Iterable[Choice], samples: int) -> float:
        """Measure the output error that these choices cause in the float model."""
        return candidates.proxy_error(Recipe(PROBING, frozenset(choices)), samples)

    def layer_costs(self, base: Candidate, candidates: Candidates) -> dict[str, float]:
        """Share the base's cost among its layers, by measured time where there is a clock."""
        planner = self.planning.planner
        if self.planning.objective == "size":
            precisions = self.planning.place(base.recipe).precisions
            per_byte = base.cost.value / (base.cost.size or math.inf)
            return {
                layer.name: per_byte
                * work.weight_bytes(layer, precisions.get(layer.name, Precision.FLOAT))
                for layer in planner.network.layers
            }
        shares = work.work_shares(planner.network, planner.statistics)
        if base.cost.speedup:
            profiled = None if base.recipe == Recipe(FLOAT) else base.recipe
            with suppress(TrialFailedError):
                times = candidates.trials.layer_times(profiled).layers
                if total := sum(times.values()):
                    shares = {name: times.get(name, 0) / total for name in shares}
        return {name: base.cost.value * share for name, share in shares.items()}
