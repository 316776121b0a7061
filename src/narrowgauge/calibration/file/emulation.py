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

from narrowgauge.calibration import cache_keys
from narrowgauge.calibration.contract import Job
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.calibration.workbench.trials import layers_of
from narrowgauge.data.dataset import Dataset
from narrowgauge.errors import ModelError, RuntimeLostError
from narrowgauge.execution.client import Client, WorkerSession
from narrowgauge.measure.checks import Check
from narrowgauge.measure.inference import Runnable, infer
from narrowgauge.measure.output_error import OutputError
from narrowgauge.platforms.table import Platform
from narrowgauge.quantize.network import Role
from narrowgauge.quantize.plan import Plan
from narrowgauge.terminal import some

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
    is_whole: bool = False
    """Whether it loaded with the CPU's fallback switched off."""

    def in_words(self, emulator: str) -> str:
        """Say what ran on the emulator of this title."""
        if self.refusal or not math.isfinite(self.error):
            return f"failed on {emulator}"
        tried = f"{self.samples} samples on {emulator}"
        if self.off_device:
            return f"{tried}, which left {len(self.off_device)} of the operators to the CPU"
        return f"{tried}, wholly" if self.is_whole else tried


@dataclass
class Emulation:
    """Runs written models on the emulator, and keeps the outcome for the result."""

    job: Job
    workbench: Workbench
    platform: Platform
    samples: Dataset
    positions: Sequence[int]
    """The samples to try, as far as the time allows. None of them is held out."""
    error: OutputError
    tolerance: float
    outcomes: dict[str, Emulated] = field(default_factory=dict)
    """By the digest of each Plan that was tried."""

    def check(self, plan: Plan, on_cpu: Callable[[], Runnable]) -> Check:
        """Compare the model's error on the emulator with its error on the CPU."""
        digest, title = plan.digest(), TITLES[self.platform.name]
        cache = cache_keys.statistics_cache(self.workbench.cache, self.samples, self.positions)
        cache = cache.within(digest, title, self.error.names)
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
                session, is_whole, off_device = self._loaded(client, plan)
                errors = self._errors(
                    session, min(_SECONDS, self.job.budget.share(SHARE_OF_BUDGET))
                )
            except ModelError as cause:
                return Emulated(0, math.inf, 0.0, refusal=str(cause.args[0]).rstrip("."))
        error, usual = map(statistics.mean, (errors, self._errors(on_cpu(), math.inf, len(errors))))
        return Emulated(len(errors), error, usual, off_device, is_whole=is_whole)

    def _loaded(self, client: Client, plan: Plan) -> tuple[WorkerSession, bool, list[str]]:
        """Load the written file. Also say whether an NPU takes it whole, or what it leaves."""
        workbench, is_npu = self.workbench, self.platform.is_npu
        path, options = workbench.build(plan), workbench.deployed.options
        options = replace(options, device=self.platform.name, shapes={})
        # On a GPU it is normal for the CPU to work out sizes.
        session = client.session(path, replace(options, without_cpu=is_npu))
        try:
            client.load(session)
        except RuntimeLostError:
            raise
        except ModelError:
            kernels = client.profile(path, options, workbench.timed_inputs, 0)
            on_cpu = [kernel for kernel in kernels if kernel.device == "cpu"]
            network = workbench.source.network
            weighted = {layer.name for layer in network.layers if layer.role is Role.WEIGHTED}
            names = [f"{kernel.type} {kernel.name}" for kernel in on_cpu]
            if weighted and weighted <= {name for k in on_cpu for name in layers_of(k, network)}:
                raise ModelError(f"every layer is left to the CPU: {some(names)}") from None
            return client.session(path, options), False, names
        return session, is_npu, []

    def _errors(self, model: Runnable, seconds: float, most: int | None = None) -> list[float]:
        errors, started = list[float](), time.monotonic()
        samples = self.samples.read(self.positions[:most])
        for sample, expected in infer(self.workbench.reference, samples):
            ((_, outputs),) = infer(model, [sample])
            errors.append(self.error.relative(sample, outputs, expected))
            if len(errors) >= _FEWEST_SAMPLES and time.monotonic() - started > seconds:
                break
        return errors
