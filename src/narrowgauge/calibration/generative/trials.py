"""Writing, loading and timing the candidates of a generative model."""

import gc
import shutil
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from narrowgauge.calibration import agreement, cache_keys
from narrowgauge.calibration.runner import DEFAULT
from narrowgauge.comparison.generation import FLOAT, OTHER, PassageRunner, Timed
from narrowgauge.data.passages import Passage
from narrowgauge.errors import DataError, ModelError
from narrowgauge.execution.client import Client
from narrowgauge.execution.generators import WorkerGenerator, generate
from narrowgauge.execution.run_folder import Cache, RunFolder
from narrowgauge.execution.worker import return_freed_memory
from narrowgauge.graph.tensor import Array
from narrowgauge.measure import divergence
from narrowgauge.measure.generation import TimedRequest
from narrowgauge.quantize.folder_plan import FolderPlan, MatrixPlan
from narrowgauge.quantize.plan import digest_of

_SAME = 2e-3
"""Log-probabilities differ by up to this when sums are only taken in another order."""
_ALIKE = 0.02
"""And by up to this between two machines, without changing what a search would find."""
_FEW_STEPS = 9
"""A reply that is long enough to tell the time for each token."""


def tidy_memory() -> None:
    """A graph is full of cycles, which hold on to its weights until they are collected."""
    gc.collect()
    return_freed_memory()


def _gives(model: WorkerGenerator, passage: Passage, expected: Array, within: float) -> bool:
    found = generate(divergence.padded_batch, [model], passage)
    return found.shape == expected.shape and bool(np.abs(found - expected).max() <= within)


class Candidate:
    """A Plan, whose files are written to scratch once something needs them."""

    def __init__(self, trials: "FolderTrials", plan: FolderPlan, is_trial: bool) -> None:
        self._is_trial = is_trial
        self.plan, self._trials, digest = plan, trials, digest_of(plan)
        self.folder, self.cache = trials.scratch / digest, trials.cache.within(digest)
        self._loaded: dict[tuple[int, Client], WorkerGenerator] = {}

    def written(self, names: Sequence[str]) -> Path:
        if missing := [each for each in names if not (self.folder / each).exists()]:
            self._trials.model.source.write(self.plan, self.folder, missing, self._is_trial)
            tidy_memory()
        return self.folder

    def load(self, route: int = 0, client: Client | None = None) -> WorkerGenerator:
        """Where it will run, unless another client is given."""
        client = client or self._trials.client
        if (route, client) not in self._loaded:
            self.unload()
            model, files = self._trials.model, self._trials.model.source.layout.routes[route]
            folder = self.written(list(files.values()))
            self._loaded[route, client] = model.load(client, folder, files)
        return self._loaded[route, client]

    def unload(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].unload()

    def discard(self) -> None:
        self.unload()
        shutil.rmtree(self.folder, ignore_errors=True)


class FolderTrials:
    def __init__(
        self,
        runner: PassageRunner,
        client: Client,
        scratch: Path,
        folder: RunFolder,
        standard: bool,
    ) -> None:
        self.runner, self.model, self.client, self.scratch = runner, runner.model, client, scratch
        self._folder, self._standard = folder, standard
        self.reference = self.model.load(client, trusted=True)
        self.twin = self.reference
        """The same, or the float model on this machine, for statistics and the search's scores."""
        self.rewrites: tuple[str, ...] = ()

    def look_for_twin(self, local: Client, passage: Passage) -> None:
        """`local` is this machine's client, where the models are to run on a device."""
        expected = generate(divergence.padded_batch, [self.reference], passage)
        twin = self.model.load(local, trusted=True)
        if agreement.holds_here(local, lambda: _gives(twin, passage, expected, _ALIKE)):
            self.twin = twin

    @cached_property
    def cache(self) -> Cache:
        """For all that this code learns of this model, on this runtime and CPU."""
        model = self.model
        setting = cache_keys.setting_of(model.machine, model.runtime, model.options)
        return cache_keys.model_cache(self._folder, (model.source.sha256, model.decoding), setting)

    def candidate(
        self,
        layers: Mapping[str, MatrixPlan],
        rewrites: tuple[str, ...] | None = None,
        is_trial: bool = True,
    ) -> Candidate:
        plan = FolderPlan(
            folder_sha256=self.model.source.sha256,
            rewrites=self.rewrites if rewrites is None else rewrites,
            standard_operators=self._standard,
            layers=dict(layers),
        )
        return Candidate(self, plan, is_trial)

    def choose_rewrites(self, passage: Passage, request: TimedRequest) -> Timed | None:
        """The boldest that leave the outputs as they are, unless they measure slower.

        Gives their timing beside the original.
        """
        for rewrites in self.model.source.rewrites:
            fused = self.candidate({}, rewrites)
            agrees = partial(self._agrees, fused, passage)
            try:
                if not fused.cache.within(passage).once("scores", agrees):
                    continue
                timed = self.timed({FLOAT: None, OTHER: fused}, request, briefly=True)
            except (ModelError, DataError):  # the runtime is too old for it, say
                continue
            finally:
                fused.discard()
            if not timed.timings.ratio(OTHER, FLOAT).slower:
                self.rewrites = rewrites
                return timed
        return None

    def _agrees(self, fused: Candidate, passage: Passage) -> bool:
        expected = generate(divergence.padded_batch, [self.reference], passage)
        routes = reversed(range(len(self.model.source.layout.routes)))
        return all(_gives(fused.load(route), passage, expected, _SAME) for route in routes)

    def timed(
        self,
        candidates: Mapping[str, Candidate | None],
        request: TimedRequest,
        briefly: bool = False,
    ) -> Timed:
        """None stands for the original: under the name DEFAULT, at the runtime's own precision."""
        if briefly:
            request = request._replace(reply_length=min(request.reply_length, _FEW_STEPS))
        cache = self.cache.within([each and each.cache.key for each in candidates.values()])
        at_default = self.model.load(self.client, trusted=True, default_precision=True)

        def models() -> list[WorkerGenerator]:
            originals = {FLOAT: self.reference, DEFAULT: at_default}
            return [each.load() if each else originals[name] for name, each in candidates.items()]

        try:
            return self.runner.timed(list(candidates), models, cache, request)
        finally:
            at_default.unload()

    @property
    def rivals(self) -> list[str]:
        """The ways to run the original, all of which a finalist must beat."""
        precision = self.model.runtime.default_precision(self.model.options.device)
        return [FLOAT] + [DEFAULT] * (precision != "float32")
