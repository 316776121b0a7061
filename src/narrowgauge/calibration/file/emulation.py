"""Tries finalists on an emulated device, which is too slow to score a holdout on.

The CPU stands in for it in the search and on the holdout. That is only sound if the device's own
error is no larger, which is checked here on as many samples as the time allows.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from narrowgauge.calibration.contract import Job
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.errors import ModelError, RuntimeLostError
from narrowgauge.execution.client import Client, WorkerSession
from narrowgauge.measure.checks import Check
from narrowgauge.measure.inference import Runnable, infer
from narrowgauge.measure.metric import Preview
from narrowgauge.measure.output_error import OutputError
from narrowgauge.quantize.plan import Plan

TITLES = {"qnn": "the HTP emulator", "webgpu": "WebGPU's software driver"}
SHARE_OF_BUDGET = 0.08

_SECONDS, _FEWEST_SAMPLES = 15.0, 2
_PATIENCE = 1800.0
_CHANCE_ON_THE_SAME_SAMPLES = 1.5
_NEGLIGIBLE_ERROR = 1e-4
"""A device may always have this error (40 dB), as from sums that it takes in float16."""


class Emulated(NamedTuple):
    """What came of trying one model on the emulator. The errors are against the float model."""

    samples: int
    error: float
    error_on_cpu: float
    off_device: Sequence[str] = ()
    """The operators that an NPU leaves to the CPU."""
    refusal: str = ""


@dataclass
class Emulation:
    """Runs written models on the emulator, and keeps the outcome for the result."""

    job: Job
    workbench: Workbench
    device: str
    preview: Preview
    error: OutputError
    tolerance: float
    outcomes: dict[str, Emulated] = field(default_factory=dict)
    """By the digest of each Plan that was tried."""

    def check(self, plan: Plan, on_cpu: Callable[[], Runnable]) -> Check:
        """Compare the model's error on the emulator with its error on the CPU."""
        digest, title = plan.digest(), TITLES[self.device]
        inputs = [sample.inputs for sample, _ in self.preview]
        cache = self.workbench.cache.within(digest, self.device, inputs, self.error.names)
        with self.job.progress.step(f"Trying it on {title}"):
            stored = cache.once("checks", lambda: self._tried(plan, on_cpu)._asdict())
        outcome = Emulated(**stored)
        self.outcomes[digest] = outcome
        usual = max(outcome.error_on_cpu, _NEGLIGIBLE_ERROR / _CHANCE_ON_THE_SAME_SAMPLES)
        check = Check(
            f"on {title}", outcome.error, usual, self.tolerance**2, _CHANCE_ON_THE_SAME_SAMPLES
        )
        return check._replace(failure=f"it fails: {outcome.refusal}") if outcome.refusal else check

    def _tried(self, plan: Plan, on_cpu: Callable[[], Runnable]) -> Emulated:
        options = self.job.options
        patience = options.timeout_seconds or _PATIENCE
        with closing(self.workbench.target.client(options.isolate, patience)) as client:
            try:
                session, off_device = self._loaded(client, plan)
                errors = self._errors(
                    session, min(_SECONDS, self.job.budget.share(SHARE_OF_BUDGET))
                )
            except ModelError as cause:
                return Emulated(0, math.inf, 0.0, refusal=str(cause.args[0]).rstrip("."))
        usual = self._errors(on_cpu(), math.inf, len(errors))
        return Emulated(len(errors), statistics.mean(errors), statistics.mean(usual), off_device)

    def _loaded(self, client: Client, plan: Plan) -> tuple[WorkerSession, list[str]]:
        """Load the written file. On an NPU, also name the operators that it does not take."""
        workbench = self.workbench
        path, options = workbench.build(plan), workbench.deployed.options
        options = replace(options, device=self.device, shapes={})
        # On a GPU it is normal for the CPU to work out sizes.
        session = client.session(path, replace(options, without_cpu=self.device == "qnn"))
        try:
            client.load(session)
        except RuntimeLostError:
            raise
        except ModelError:
            kernels = client.profile(path, options, workbench.timed_inputs, 0)
            on_cpu = (kernel for kernel in kernels if kernel.device == "cpu")
            names = [f"{kernel.type} {kernel.name}" for kernel in on_cpu]
            return client.session(path, options), names
        return session, []

    def _errors(self, model: Runnable, seconds: float, most: int | None = None) -> list[float]:
        errors, started = list[float](), time.monotonic()
        for sample, expected in self.preview[:most]:
            ((_, outputs),) = infer(model, [sample])
            errors.append(self.error.relative(sample, outputs, expected))
            if len(errors) >= _FEWEST_SAMPLES and time.monotonic() - started > seconds:
                break
        return errors
