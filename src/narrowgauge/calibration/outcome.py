"""From a verdict to the written model and the result."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from narrowgauge import __version__
from narrowgauge.calibration import device, figures, finite, messages
from narrowgauge.calibration.cache_keys import HoldoutRecord
from narrowgauge.calibration.destination import Destination, size_of
from narrowgauge.calibration.holdout import Checked
from narrowgauge.calibration.padded_batches import padding_share
from narrowgauge.calibration.runner import TrialRunner
from narrowgauge.calibration.split import Split
from narrowgauge.calibration.workload import Workload
from narrowgauge.data.streams import state_ports
from narrowgauge.errors import ModelError
from narrowgauge.options.machine import host_of
from narrowgauge.options.request import Request
from narrowgauge.passes.restructuring import SKIP_PADDING
from narrowgauge.platforms.litert import MICRO
from narrowgauge.report.calibration import CalibrationResult, Reuse, SampleCounts, Setting, Verdict
from narrowgauge.runtimes.contract import Kernel
from narrowgauge.search.moves import Planning
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.search import Search


@dataclass
class Outcome:
    """The fields with defaults are filled in as the calibration goes."""

    name: str
    request: Request
    runner: TrialRunner
    workload: Workload
    split: Split
    destination: Destination
    started: float
    calibrated: int = 0
    delivered: Path | None = None
    """The written model, or the closest attempt's scratch file."""
    holdout: HoldoutRecord | None = None
    remarks: list[str] = field(default_factory=list)
    """Sentences that come first in the result's notes."""
    holds_for: tuple[str, ...] = ()
    holdout_groups: int | None = None

    def result(
        self,
        verdict: Verdict,
        planning: Planning,
        checked: Checked | None,
        search: Search | None = None,
        **known: Any,
    ) -> CalibrationResult:
        chosen, planner = checked.candidate if checked else None, planning.planner
        platform = planner.platform
        if chosen and verdict != "keep-float" and platform.needs_integers:
            built = self.runner.build(planning.plan(chosen.recipe))
            known |= device.device_figures(built, platform, self.request)
        widened = bool(chosen and planning.config(chosen.recipe).fallbacks)
        is_refitted = chosen and planning.config(chosen.recipe).outline.units
        too_large = device.excess(known.get("footprint"), widened)
        inaccurate = verdict == "missed"
        verdict = "missed" if too_large else verdict
        if not checked and not planner.schemes(self.request.objective):
            first = Recipe(platform.schemes[self.request.objective][0])
            known["layers"] = figures.layer_outcomes(planner, planning.place(first), {})
        result = CalibrationResult(
            verdict=verdict,
            summary="",
            model=self.name,
            float_size=self.runner.float_size,
            attempts=tuple(
                figures.attempt(
                    each,
                    planning.describe(each.recipe),
                    each.recipe == (chosen and chosen.recipe),
                )
                for each in (search.candidates.tried() if search else ())
            ),
            samples=SampleCounts(
                calibration=len(self.split.calibration) if is_refitted else self.calibrated,
                search=len(self.split.search),
                holdout=checked.scores.count if checked and checked.scores else 0,
                repeated=self.split.repeats,
                unreadable=self.workload.unreadable,
                holdout_groups=self.holdout_groups if checked and checked.scores else None,
            ),
            setting=self._setting(platform.name),
            holds_for=self.holds_for,
            reused=self._reused(),
            holdout_used_before=bool(self.holdout and self.holdout.used_before),
            **(self._deliver(verdict, planning, checked) if checked else {}),
            **known,
            on=host_of(self.runner.machine),
            seconds=time.monotonic() - self.started,
        )
        out_of_time = self._ran_out_of_time(result, search)
        summary = "The target was missed."
        if inaccurate or not too_large:
            summary = messages.summary(result, chosen, out_of_time)
        words = {
            "summary": f"{summary} {too_large}".strip(),
            "notes": self._notes(result, checked, out_of_time),
        }
        return result.model_copy(update=words)

    def _ran_out_of_time(self, result: CalibrationResult, search: Search | None) -> bool:
        """In the search, or after it while further finalists were still wanted."""
        failed = result.verdict in ("keep-float", "missed") and bool(result.attempts)
        late = result.seconds > (self.request.time_budget or math.inf)
        return search is not None and (search.ran_out_of_time or (failed and late))

    def _left_over(self, result: CalibrationResult) -> list[Path]:
        """Files of an earlier run, at the paths that this one did not write."""
        place = self.destination
        return (
            []
            if result.output == place.model
            else [each for each in (place.model, place.plan) if each.exists()]
        )

    def _notes(
        self, result: CalibrationResult, checked: Checked | None, out_of_time: bool
    ) -> tuple[str, ...]:
        runner = self.runner
        noisy = bool(checked and checked.timings and checked.timings.noisy)
        is_for_micro = result.setting.platform == MICRO.name and bool(result.metrics)
        return (
            *self.remarks,
            *messages.left_over(self._left_over(result)),
            *messages.notes(result, out_of_time, noisy),
            *([messages.STATE] if result.output and self._has_unchecked_state else ()),
            *(messages.signature_notes(runner.source) if result.output else ()),
            *messages.division(result, runner.has_twin, runner.scored_on_device),
            *[messages.NOT_ON_MICRO] * (is_for_micro and not runner.has_micro(MICRO.name)),
            *messages.losses(runner.losses),
            *(runner.cluster.notes if runner.cluster else ()),
            *messages.history(result, self.holdout.other_uses if self.holdout else 0),
        )

    @property
    def _has_unchecked_state(self) -> bool:
        ports = self.runner.reference.inputs, self.runner.reference.outputs
        has_state = self.runner.source.network.has_state or bool(state_ports(*ports))
        return has_state and self.workload.calibration.load(0).stream is None

    def _deliver(self, verdict: Verdict, planning: Planning, checked: Checked) -> dict[str, Any]:
        """Write the model where the verdict calls for it, and read back how it runs."""
        runner, recipe = self.runner, checked.candidate.recipe
        planner, plan, found = planning.planner_for(recipe), planning.plan(recipe), dict[str, Any]()
        runner.set_reference_aside(for_good=True)
        kernels: list[Kernel] = []

        def profile(path: Path) -> None:
            if verdict != "keep-float" and not checked.scores:
                samples = self.workload.calibration.read(self.split.calibration[: finite.SAMPLES])
                finite.require_finite(runner, path, plan, samples)
            device.ask_vela(path, planner.platform)
            with suppress(ModelError):  # a model that cannot be profiled may still run
                kernels.extend(runner.profile(path, runs=1))

        if verdict == "keep-float":
            path = runner.build(plan)
            found["size"] = size_of(path)
            profile(path)
        else:
            place = self.destination.marked("missed") if verdict == "missed" else self.destination
            path, size = place.model, place.write(runner.source_for(plan.structure), plan, profile)
            found = {"size": size, "output": path, "plan": place.plan}
        self.delivered = path
        if plan.structure and "output" in found:
            self.remarks.append(messages.RESTRUCTURED)
        if SKIP_PADDING in plan.rewrites and "output" in found:
            self.remarks.append(messages.skips_padding(padding_share(runner.timed_inputs)))
        placement = planner.place(planning.config(recipe))
        weighted = (each.name for each in planner.network.layers if each.weights)
        return {
            **found,
            **figures.speed(checked.timings),
            **figures.execution(planner, placement, kernels),
            "runtime_operators": figures.runtime_operators(planner.network, plan),
            "unreached": [name for name in weighted if name in placement.unreached],
            "recipe": planning.describe(recipe),
            "moves": planning.changes(recipe),
            "needs_vnni": not planner.platform.saturates
            and figures.needs_vnni(planner.network, plan),
        }

    def _reused(self) -> Reuse:
        folder = self.runner.cache.folder
        return Reuse(
            run_dir=folder.path,
            statistics=bool(folder.recalled["statistics"]),
            scores=bool(folder.recalled["scores"]),
            timings=bool(folder.recalled["timings"]),
        )

    def _setting(self, platform: str) -> Setting:
        runner, request = self.runner, self.request
        return Setting(
            narrowgauge=__version__,
            runtime=runner.runtime.name,
            runtime_version=runner.runtime.version,
            device=runner.deployed.settings.device,
            threads=runner.deployed.settings.threads,
            cpu=runner.machine.cpu.name,
            platform=platform,
            objective=request.objective,
            strict=request.strict,
            seed=request.seed,
            timed_shapes={name: each.shape for name, each in runner.timed_inputs.items()},
        )
