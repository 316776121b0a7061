"""The part of a result that describes a model file. Its figures come from the written file."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowgauge.calibration import notes
from narrowgauge.calibration.contract import Circumstances, Decision, Description, Job, SampleUse
from narrowgauge.calibration.file import figures, microcontroller
from narrowgauge.calibration.file.emulation import TITLES, Emulated
from narrowgauge.calibration.file.timed_rewrites import padding_share
from narrowgauge.calibration.moves.structural import StructuralMove
from narrowgauge.calibration.split import Split
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.calibration.workbench.workload import Workload
from narrowgauge.errors import ModelError
from narrowgauge.files import bytes_in_folder
from narrowgauge.passes.rewrites import ignores_padding
from narrowgauge.platforms import onnxruntime
from narrowgauge.platforms.litert import MICRO
from narrowgauge.quantize.float16 import NARROW_TO_FLOAT16
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.saturation import needs_vnni
from narrowgauge.runtimes.contract import Kernel
from narrowgauge.search.planning import Planning
from narrowgauge.search.recipes import Recipe

_FEEDS_PROFILED = 8
"""One sample shows only the kernels of the branches that it takes."""


@dataclass(frozen=True)
class FileDescriber:
    """Describes the outcome of one model file's calibration."""

    job: Job
    workbench: Workbench
    planning: Planning
    workload: Workload
    split: Split
    observed: int
    """The number of samples that gave statistics."""
    emulated: Mapping[str, Emulated]
    """What an emulator showed, by the digest of each Plan that was tried on it."""

    def description(self, decision: Decision) -> Description:
        """Profile the chosen model, and gather the fields and notes."""
        planning, planner = self.planning, self.planning.planner
        recipe = decision.chosen.candidate.recipe if decision.chosen else None
        fields: dict[str, Any] = {}
        over_limits = ""
        if recipe:
            fields |= self._of_model(recipe, decision.delivers)
            widened = bool(planning.config(recipe).fallbacks)
            over_limits = microcontroller.excess(fields.get("footprint"), widened)
        elif not planner.schemes(self.job.options.objective):
            first = Recipe(planner.platform.schemes[self.job.options.objective][0])
            fields["layers"] = figures.layer_outcomes(planner, planning.place(first), {})
        return Description(
            self.workbench.float_size,
            self._circumstances(),
            self._sample_use(recipe),
            fields,
            list(self._notes(decision)),
            over_limits=over_limits,
        )

    def _of_model(self, recipe: Recipe, is_delivered: bool) -> dict[str, Any]:
        """Return the result's fields for a Recipe's written model."""
        workbench, planning = self.workbench, self.planning
        planner, plan = planning.planner_for(recipe), planning.plan(recipe)
        workbench.set_reference_aside(for_good=True)
        path, fields = workbench.build(plan), dict[str, Any]()
        if is_delivered and planner.platform.needs_integers:
            fields = microcontroller.device_figures(path, planner.platform, self.job.options)
        microcontroller.ask_vela(path, planner.platform)
        # The figures by layer are those of a cascade's last stage, which has the user's layers.
        size = bytes_in_folder(path.parent)
        kernels = []
        if not planner.platform.emulator:
            kernels = self._profiled(workbench.build(plan.models()[-1]), planner.network)
        emulated = self.emulated.get(plan.digest()) if self.emulated else None
        placement = planner.place(planning.config(recipe))
        weighted = (layer.name for layer in planner.network.layers if layer.weights)
        return {
            **fields,
            **figures.execution(planner, placement, kernels),
            "size": size,
            "ran_on": self._ran_on(plan, emulated),
            "off_device": emulated.off_device if emulated else (),
            "runtime_operators": figures.runtime_operators(planner.network, plan, kernels),
            "unreached": [name for name in weighted if name in placement.unreached],
            "recipe": planning.describe(recipe),
            "moves": planning.changes(recipe),
            "needs_vnni": planner.platform.name not in onnxruntime.ACCELERATORS
            and needs_vnni(planner.network, plan, planner.platform),
        }

    def _ran_on(self, plan: Plan, emulated: Emulated | None) -> str | None:
        """Say what ran where, for a platform that is not simply the CPU at hand."""
        platform, target = self.planning.planner.platform, self.workbench.target
        if target.is_web:
            return target.web_setting
        if platform.is_this_machine or platform.name not in onnxruntime.ACCELERATORS:
            return None
        rounding = ", with float16 rounding" if NARROW_TO_FLOAT16 in plan.rewrites else ""
        tried = f"not run on {platform.name}"
        if platform.emulator and emulated:
            tried = emulated.in_words(TITLES[platform.emulator])
        return f"scored on the CPU{rounding}; {tried}; no speed measured"

    def _profiled(self, path: Path, network: Network) -> list[Kernel]:
        """Profile the model, on further samples as long as some branch has not run."""
        workbench, kernels = self.workbench, list[Kernel]()
        in_branches = {layer.name for layer in network.layers if layer.subgraph and layer.weights}
        feeds = workbench.feeds[:_FEEDS_PROFILED] if in_branches else [workbench.timed_inputs]
        with suppress(ModelError):  # a model that cannot be profiled may still run
            for feed in feeds:
                kernels += workbench.profile(path, 1, feed)
                if in_branches <= figures.executed_precisions(network, kernels).keys():
                    break
        return kernels

    def _sample_use(self, recipe: Recipe | None) -> SampleUse:
        """Count the calibration samples that gave statistics, or all that a move was fitted to."""
        moves, samples = self.planning.moves_in(recipe) if recipe else [], self.workload.calibration
        is_refitted = any(
            isinstance(move, StructuralMove) and move.samples_wanted(self.workbench, samples)
            for move in moves
        )
        used = len(self.split.calibration) if is_refitted else self.observed
        return SampleUse(self.split, used, len(self.split.search), self.workload.unreadable)

    def _circumstances(self) -> Circumstances:
        workbench, platform = self.workbench, self.planning.planner.platform
        shapes = {name: array.shape for name, array in workbench.timed_inputs.items()}
        return Circumstances(
            workbench.target,
            workbench.deployed.settings,
            platform.name,
            shapes,
            platform.is_this_machine,
        )

    def _notes(self, decision: Decision) -> Iterator[str]:
        workbench, chosen = self.workbench, decision.chosen
        if chosen and decision.delivers:
            plan = self.planning.plan(chosen.candidate.recipe)
            if plan.stages:
                yield notes.CASCADED
            if any(model.structure for model in plan.models()):
                yield notes.RESTRUCTURED
            if ignores_padding(plan.rewrites):
                yield notes.skips_padding(padding_share(workbench.timed_inputs))
            yield from notes.signature_notes(workbench.source)
        yield from notes.division(
            workbench.machine, workbench.has_replica, workbench.scored_on_device
        )
        is_for_micro = self.planning.planner.platform.name == MICRO.name
        if is_for_micro and chosen and chosen.scores and not workbench.has_micro(MICRO.name):
            yield notes.NOT_ON_MICRO
        yield from notes.losses(workbench.losses)
        yield from workbench.cluster.notes if workbench.cluster else ()
