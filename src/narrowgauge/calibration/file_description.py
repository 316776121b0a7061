"""The part of a result that describes a model file. Its figures come from the written file."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowgauge import __version__
from narrowgauge.calibration import device, figures, messages
from narrowgauge.calibration.contract import Decision, Description, Job
from narrowgauge.calibration.padded_batches import padding_share
from narrowgauge.calibration.runner import TrialRunner
from narrowgauge.calibration.split import Split
from narrowgauge.calibration.workload import Workload
from narrowgauge.errors import ModelError
from narrowgauge.files import bytes_in_folder
from narrowgauge.passes.restructuring import SKIP_PADDING
from narrowgauge.platforms.litert import MICRO
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.saturation import needs_vnni
from narrowgauge.report.calibration import SampleCounts, Setting
from narrowgauge.runtimes.contract import Kernel
from narrowgauge.search.moves import Planning
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.search import Search

_FEEDS_PROFILED = 8
"""One sample shows only the kernels of the branches that it takes."""


@dataclass(frozen=True)
class FileDescriber:
    """Describes the outcome of one model file's calibration."""

    job: Job
    runner: TrialRunner
    planning: Planning
    workload: Workload
    split: Split
    observed: int
    """The samples that gave statistics."""

    def description(self, decision: Decision, search: Search | None) -> Description:
        """Profile the chosen model, and gather the fields and notes."""
        planning, planner = self.planning, self.planning.planner
        recipe = decision.chosen.candidate.recipe if decision.chosen else None
        fields: dict[str, Any] = {
            "float_size": self.runner.float_size,
            "attempts": [
                figures.attempt(tried, planning.describe(tried.recipe), tried.recipe == recipe)
                for tried in (search.tried() if search else ())
            ],
            "samples": self._sample_counts(decision),
            "setting": self._setting(),
        }
        over_limits = ""
        if recipe:
            fields |= self._of_model(recipe, decision.delivers)
            widened = bool(planning.config(recipe).fallbacks)
            over_limits = device.excess(fields.get("footprint"), widened)
        elif not planner.schemes(self.job.request.objective):
            first = Recipe(planner.platform.schemes[self.job.request.objective][0])
            fields["layers"] = figures.layer_outcomes(planner, planning.place(first), {})
        return Description(
            fields, list(self._notes(decision)), over_limits, planner.platform.is_this_machine
        )

    def _of_model(self, recipe: Recipe, is_delivered: bool) -> dict[str, Any]:
        runner, planning = self.runner, self.planning
        planner, plan = planning.planner_for(recipe), planning.plan(recipe)
        runner.set_reference_aside(for_good=True)
        path, fields = runner.build(plan), dict[str, Any]()
        if is_delivered and planner.platform.needs_integers:
            fields = device.device_figures(path, planner.platform, self.job.request)
        device.ask_vela(path, planner.platform)
        kernels = self._profiled(path, planner.network)
        placement = planner.place(planning.config(recipe))
        weighted = (layer.name for layer in planner.network.layers if layer.weights)
        return {
            **fields,
            **figures.execution(planner, placement, kernels),
            "size": bytes_in_folder(path.parent),
            "runtime_operators": figures.runtime_operators(planner.network, plan),
            "unreached": [name for name in weighted if name in placement.unreached],
            "recipe": planning.describe(recipe),
            "moves": planning.changes(recipe),
            "needs_vnni": needs_vnni(planner.network, plan, planner.platform),
        }

    def _profiled(self, path: Path, network: Network) -> list[Kernel]:
        """Profile the model, on further samples as long as some branch has not run."""
        runner, kernels = self.runner, list[Kernel]()
        in_branches = {layer.name for layer in network.layers if layer.body and layer.weights}
        feeds = runner.feeds[:_FEEDS_PROFILED] if in_branches else [runner.timed_inputs]
        with suppress(ModelError):  # a model that cannot be profiled may still run
            for feed in feeds:
                kernels += runner.profile(path, 1, feed)
                if in_branches <= figures.executed_precisions(network, kernels).keys():
                    break
        return kernels

    def _sample_counts(self, decision: Decision) -> SampleCounts:
        chosen, split = decision.chosen, self.split
        scores = chosen.scores if chosen else None
        is_refitted = chosen and self.planning.config(chosen.candidate.recipe).outline.units
        return SampleCounts(
            calibration=len(split.calibration) if is_refitted else self.observed,
            search=len(split.search),
            holdout=scores.count if scores else 0,
            repeated=split.repeats,
            unreadable=self.workload.unreadable,
            holdout_groups=scores.group_count if scores else None,
        )

    def _setting(self) -> Setting:
        runner, request = self.runner, self.job.request
        return Setting(
            narrowgauge=__version__,
            runtime=runner.runtime.name,
            runtime_version=runner.runtime.version,
            device=runner.deployed.settings.device,
            threads=runner.deployed.settings.threads,
            cpu=runner.machine.cpu.name,
            platform=self.planning.planner.platform.name,
            objective=request.objective,
            strict=request.strict,
            seed=request.seed,
            timed_shapes={name: array.shape for name, array in runner.timed_inputs.items()},
        )

    def _notes(self, decision: Decision) -> Iterator[str]:
        runner, chosen = self.runner, decision.chosen
        if self.split.leaks:
            yield messages.LEAKS
        if chosen and decision.delivers:
            plan = self.planning.plan(chosen.candidate.recipe)
            if plan.structure:
                yield messages.RESTRUCTURED
            if SKIP_PADDING in plan.rewrites:
                yield messages.skips_padding(padding_share(runner.timed_inputs))
            yield from messages.signature_notes(runner.source)
        yield from messages.division(runner.machine, runner.has_twin, runner.scored_on_device)
        is_for_micro = self.planning.planner.platform.name == MICRO.name
        if is_for_micro and chosen and chosen.scores and not runner.has_micro(MICRO.name):
            yield messages.NOT_ON_MICRO
        yield from messages.losses(runner.losses)
        yield from runner.cluster.notes if runner.cluster else ()
