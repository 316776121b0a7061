"""Writes, loads and times the candidates of a generative model."""

import gc
import shutil
import time
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from narrowgauge.calibration import cache_keys
from narrowgauge.calibration.contract import Job
from narrowgauge.calibration.replica import runs_alike
from narrowgauge.calibration.stopwatch import CANDIDATE, DEFAULT, FLOAT, Stopwatch, Timer
from narrowgauge.data.passages import Passage
from narrowgauge.data.samples import Sample
from narrowgauge.device.worker import return_freed_memory
from narrowgauge.errors import DataError, ModelError
from narrowgauge.execution.client import Client
from narrowgauge.execution.generators import WorkerGenerator, generate
from narrowgauge.execution.run_folder import Cache
from narrowgauge.execution.tasks import Control
from narrowgauge.generation.passage_runner import PassageRunner, time_generators
from narrowgauge.graph.tensor import Array
from narrowgauge.measure import divergence
from narrowgauge.measure.generation import TimedRequest
from narrowgauge.measure.timing import TimingMethod, Timings
from narrowgauge.platforms.choice import WEB
from narrowgauge.quantize.folder_plan import AudioTrim, FolderPlan, MatrixPlan
from narrowgauge.quantize.plan import digest_of
from narrowgauge.scratch import writing_scratch

SECONDS_EACH = 1.0
"""The seconds for which each model is timed."""

_SAME = 2e-3
"""Log-probabilities differ by up to this when sums are only taken in another order."""
_FEW_STEPS = 9
"""A reply that is long enough to tell the time for each token."""
_BRIEF_TIMING_SHARE = 0.06
"""The most of a time budget that one timing within the search may take."""


def tidy_memory() -> None:
    """Free dropped graphs, whose reference cycles hold on to their weights until collected."""
    gc.collect()
    return_freed_memory()


def _control(model: WorkerGenerator, passage: Passage) -> Control:
    log_probabilities = generate(divergence.padded_batch, [model], passage)
    return Control(Sample(passage.name, {}), {"log_probabilities": log_probabilities})


def _gives(model: WorkerGenerator, passage: Passage, expected: Array, within: float) -> bool:
    """Say whether a passage's log-probabilities are as expected, within a tolerance."""
    actual = generate(divergence.padded_batch, [model], passage)
    return actual.shape == expected.shape and bool(np.abs(actual - expected).max() <= within)


class BuiltFolder:
    """A Plan, whose files are written to scratch once something needs them."""

    def __init__(self, workbench: "FolderWorkbench", plan: FolderPlan, is_trial: bool) -> None:
        self._is_trial = is_trial
        self.plan, self._workbench, digest = plan, workbench, digest_of(plan)
        self.folder, self.cache = workbench.scratch / digest, workbench.cache.within(digest)
        self._loaded: dict[tuple[int, Client, bool], WorkerGenerator] = {}

    def written(self, names: Sequence[str]) -> Path:
        """Write those of these model files that are missing, and return the folder."""
        if missing := [name for name in names if not (self.folder / name).exists()]:
            workbench, started = self._workbench, time.monotonic()
            with writing_scratch(workbench.scratch):
                workbench.model.source.write(self.plan, self.folder, missing, self._is_trial)
            tidy_memory()
            workbench.seconds_to_write = max(workbench.seconds_to_write, time.monotonic() - started)
        return self.folder

    def load(
        self, route: int = 0, client: Client | None = None, in_f32: bool = False
    ) -> WorkerGenerator:
        """Load it as a user would, where it will run, unless the arguments say otherwise."""
        key = route, client or self._workbench.client, in_f32
        if key not in self._loaded:
            self.unload()
            model, files = self._workbench.model, self._workbench.model.source.layout.routes[route]
            folder = self.written(list(files.values()))
            at_default = DEFAULT in self._workbench.stopwatch.rivals and not in_f32
            self._loaded[key] = model.load(key[1], folder, files, default_precision=at_default)
        return self._loaded[key]

    def unload(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].unload()

    def discard(self) -> None:
        self.unload()
        shutil.rmtree(self.folder, ignore_errors=True)


class FolderWorkbench:
    """Holds a folder's float model, and builds and times candidates beside it."""

    def __init__(self, job: Job, runner: PassageRunner, client: Client, scratch: Path) -> None:
        self.runner, self.model, self.client, self.scratch = runner, runner.model, client, scratch
        self._job = job
        target = self.model.target
        rivals = [FLOAT, DEFAULT] if target.has_narrower_default else [FLOAT]
        self.stopwatch = Stopwatch(rivals, job.options.timing_iterations, target.is_on_cpu_clock)
        self.seconds_to_write = 0.0
        """The longest that writing a candidate has taken."""
        self.reference = self.model.load(client, trusted=True)
        self.replica = self.reference
        """The float model that gives statistics and the search's scores: a local replica where the
        reference runs on a device, and otherwise the reference itself.
        """
        self.rewrites: tuple[str, ...] = ()
        self.platform = WEB if target.is_web else None
        """The platform whose file names the delivered folder gets, if not the original's."""

    @property
    def is_for_transformers_js(self) -> bool:
        """Say whether the folder must load there, whose runtime is too old for the fusions."""
        return self.platform == WEB or self.model.source.is_for_transformers_js

    def look_for_replica(self, local: Client, passage: Passage) -> None:
        """Use a local replica of the float model if it gives the same outputs as the device's."""
        expected, replica = _control(self.reference, passage), self.model.load(local, trusted=True)
        if runs_alike(local, lambda: [(_control(replica, passage), expected)]):
            self.replica = replica

    @cached_property
    def cache(self) -> Cache:
        """Return the cache for all that this code learns of this model, on this runtime and CPU."""
        model = self.model
        setting = cache_keys.setting_of(
            model.target.machine, model.target.runtime, model.target.load_options
        )
        return cache_keys.model_cache(
            self._job.run_folder, (model.source.sha256, model.decoding), setting
        )

    def built(
        self,
        layers: Mapping[str, MatrixPlan],
        rewrites: tuple[str, ...] | None = None,
        trim: AudioTrim | None = None,
        is_trial: bool = True,
    ) -> BuiltFolder:
        """Return the candidate with these layers. Nothing is written until it is needed."""
        plan = FolderPlan(
            format_version=2 if trim or self.platform else 1,
            folder_sha256=self.model.source.sha256,
            rewrites=self.rewrites if rewrites is None else rewrites,
            standard_operators=self._job.options.standard_operators,
            layers=dict(layers),
            trim=trim,
            platform=self.platform,
        )
        return BuiltFolder(self, plan, is_trial)

    def choose_rewrites(self, passage: Passage, request: TimedRequest) -> Timings | None:
        """Choose the most fusions that keep the outputs and the speed, and return their timing."""
        for rewrites in () if self.is_for_transformers_js else self.model.source.rewrites:
            fused = self.built({}, rewrites)
            agrees = partial(self._agrees, fused, passage)
            try:
                if not fused.cache.within(passage).once("scores", agrees):
                    continue
                timed = self.timed_briefly([FLOAT], {CANDIDATE: fused}, request)
            except (ModelError, DataError):  # the runtime is too old for it, say
                continue
            finally:
                fused.discard()
            # Fusing saves the same time in a quantized model, where it is a far larger share.
            if not timed.ratio(CANDIDATE, FLOAT).slower:
                self.rewrites = rewrites
                return timed
        return None

    def _agrees(self, fused: BuiltFolder, passage: Passage) -> bool:
        """Say whether the fused model gives the original's outputs through every route."""
        expected = generate(divergence.padded_batch, [self.reference], passage)
        routes = reversed(range(len(self.model.source.layout.routes)))
        return all(
            _gives(fused.load(route, in_f32=True), passage, expected, _SAME) for route in routes
        )

    def timed_briefly(
        self, originals: Sequence[str], candidates: Mapping[str, BuiltFolder], request: TimedRequest
    ) -> Timings:
        """Time these forms of the float model and the candidates on a short reply."""
        request = request._replace(reply_length=min(request.reply_length, _FEW_STEPS))
        names, timer = [*originals, *candidates], self.timer(candidates, request)
        keys = [candidate.cache.key for candidate in candidates.values()]
        cache = self.cache.within(names, keys, request, self.stopwatch.iterations)
        most_seconds = self._job.budget.share(_BRIEF_TIMING_SHARE)
        return self.stopwatch.remembered(
            cache, lambda: self.stopwatch.time(timer, names, SECONDS_EACH, most_seconds)
        )

    def timer(self, candidates: Mapping[str, BuiltFolder], request: TimedRequest) -> Timer:
        """Return a Timer for these candidates and the float model."""

        def timed(names: Sequence[str], method: TimingMethod) -> Timings:
            at_default = self.model.load(self.client, trusted=True, default_precision=True)
            originals, extra = {FLOAT: self.reference, DEFAULT: at_default}, [at_default]
            models = {name: originals.get(name) or candidates[name].load() for name in names}
            if method.on_cpu_clock and self.reference.settings.threads != 1:
                for model in models.values():
                    model.unload()
                models = {name: model.on_one_thread() for name, model in models.items()}
                extra += models.values()
            try:
                return time_generators(models, request, method)
            finally:
                for model in extra:
                    model.unload()

        return timed
