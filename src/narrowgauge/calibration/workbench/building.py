"""Builds Plans into files, and loads and times them beside the float model."""

import gc
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from narrowgauge import formats
from narrowgauge.calibration.cache_keys import micro_version, setting_of
from narrowgauge.calibration.stopwatch import DEFAULT, FLOAT, Stopwatch, Timer
from narrowgauge.calibration.workbench.stages import Draft
from narrowgauge.data.samples import Samples
from narrowgauge.device.worker import return_freed_memory
from narrowgauge.execution.client import Client, WorkerSession
from narrowgauge.execution.machine import Machine
from narrowgauge.execution.run_folder import Cache
from narrowgauge.execution.spreading import spread
from narrowgauge.files import bytes_in_folder
from narrowgauge.formats.beside import release_all
from narrowgauge.formats.cascades import join_stages
from narrowgauge.formats.detection import SUFFIXES
from narrowgauge.graph import Graph
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Runnable
from narrowgauge.measure.timing import TimingMethod, Timings
from narrowgauge.options.target import Target
from narrowgauge.platforms import litert
from narrowgauge.quantize.float16 import NARROW_TO_FLOAT16
from narrowgauge.quantize.plan import Plan, Structure
from narrowgauge.quantize.source import Source
from narrowgauge.runtimes.contract import Kernel, LoadOptions, Runtime
from narrowgauge.scratch import writing_scratch

if TYPE_CHECKING:
    from narrowgauge.execution.cluster import Cluster

SECONDS_EACH = 0.4
"""The seconds for which each model is timed at first.

Where doubt remains, it is timed for longer.
"""

_FILES_KEPT = 8
_WORTH_COLLECTING = 2**25
_LARGE_MODEL = 2**27


@dataclass
class Workbench:
    """Holds a model file's float model, and builds, loads and times candidates beside it."""

    source: Source
    model_sha256: str
    target: Target
    deployed: WorkerSession
    """The float model on the target, where candidates are timed and the holdout is scored."""
    reference: WorkerSession
    """The float model that gives statistics and the search's scores: `deployed`, or its local
    replica.
    """
    scratch: Path
    feeds: Sequence[Mapping[str, Array]]
    """The inputs that models are timed on, from the smallest to the largest."""
    iterations: int | None
    cache: Cache
    """The cache for what is learned on the machine of `reference`."""
    cluster: "Cluster | None"
    restructure: Callable[[Source, Structure], Source]
    """Runs the passes of structural moves."""
    feeds_for: Callable[[Samples], Sequence[Mapping[str, Array]]]
    """Makes such feeds from other samples."""
    draft: Draft | None = None
    losses: list[str] = field(default_factory=list)
    """A message for each candidate that crashed or hung the runtime."""
    scored_on_device: bool = False
    """Whether the search scored on the device, because the local replica's errors differed."""
    seconds_to_build: float = 0.0
    """The longest that writing a candidate has taken."""
    _built: dict[str, Path] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._changed: tuple[Structure | None, Source] = None, self.source

    @property
    def machine(self) -> Machine:
        return self.target.machine

    @property
    def runtime(self) -> Runtime:
        return self.target.runtime

    @property
    def model(self) -> Path:
        return self.reference.model

    @property
    def timed_inputs(self) -> Mapping[str, Array]:
        """Return the timed feed of middling size."""
        return self.feeds[len(self.feeds) // 2]

    @cached_property
    def stopwatch(self) -> Stopwatch:
        rivals = [FLOAT, *self._default_precision]
        return Stopwatch(rivals, self.iterations, self.target.is_on_cpu_clock)

    @property
    def has_replica(self) -> bool:
        return self.reference is not self.deployed

    @cached_property
    def deployed_cache(self) -> Cache:
        """Return the cache for what is learned on the target machine."""
        if not self.has_replica:
            return self.cache
        return self.cache.within(setting_of(self.machine, self.runtime, self._options))

    @property
    def float_size(self) -> int:
        return sum(file.stat().st_size for file in self.source.files)

    @property
    def has_default_precision(self) -> bool:
        """Say whether the float model competes in a narrower type too, such as bf16."""
        return bool(self._default_precision)

    def source_for(self, structure: Structure | None) -> Source:
        """Return the float model with these structural changes. The last one is kept."""
        if structure is not None and self._changed[0] is not structure:
            self._changed = None, self.source
            self._changed = structure, self.restructure(self.source, structure)
        return self.source if structure is None else self._changed[1]

    def build(self, plan: Plan) -> Path:
        """Write the Plan's model to scratch, unless it is still there, and return its path."""
        digest = plan.digest()
        path = self._built.pop(digest, None)
        if path is None:
            started = time.monotonic()
            self.set_reference_aside()
            with self._writing(digest) as path:
                self.write(plan, path)
            if self.float_size > _WORTH_COLLECTING:
                gc.collect()  # the edited graph is a cycle, and holds a copy of the weights
            self.seconds_to_build = max(self.seconds_to_build, time.monotonic() - started)
        self._built[digest] = path
        if len(self._built) > _FILES_KEPT:
            shutil.rmtree(self._built.pop(next(iter(self._built))).parent, ignore_errors=True)
        return path

    def write(self, plan: Plan, path: Path) -> None:
        """Write the Plan's model at this path."""
        if plan.stages:
            join_stages(plan, [self.build(model) for model in plan.models()], path)
        elif self.draft and plan.model_sha256 != self.model_sha256:
            self.draft.source.write(plan, path)
        else:
            self.source_for(plan.structure).write(plan, path)

    def size(self, plan: Plan) -> int:
        """Return the bytes of the Plan's files."""
        return self.cache.within(plan.digest()).once(
            "size", lambda: bytes_in_folder(self.build(plan).parent)
        )

    def load(
        self, plan: Plan, beside: WorkerSession | None = None, in_f32: bool = False
    ) -> WorkerSession:
        """Load it as a user would, at the runtime's default precision, unless `in_f32` is set."""
        path, beside = self.build(plan), beside or self.deployed
        if NARROW_TO_FLOAT16 in plan.rewrites and beside.options.device == "cpu":
            path = self._rounded(path)
        _free_own_memory()
        at_default = self.has_default_precision and not in_f32
        options = replace(beside.options, weights=None, default_precision=at_default)
        if plan.platform in (litert.MICRO.name, litert.ETHOS_U.name):
            # The reference kernels round as a microcontroller does, and XNNPACK's do not.
            options = replace(
                options, methods={"": "direct"}, on_micro=self.has_micro(plan.platform)
            )
        return beside.client.session(path, options)

    def _rounded(self, path: Path) -> Path:
        """Write the copy of a float16 model that the CPU scores. Only the latest is kept."""
        from narrowgauge.formats.onnx.exact_float16 import write_rounded

        name = f"rounded-{path.parent.name}"
        for earlier in set(self.scratch.glob("rounded-*")) - {self.scratch / name}:
            shutil.rmtree(earlier, ignore_errors=True)
        with self._writing(name) as copy:
            if not copy.exists():
                write_rounded(path, copy)
        return copy

    def has_micro(self, platform: str) -> bool:
        """Say whether TFLite Micro itself scores the candidates. It takes no delegates."""
        is_wanted = platform == litert.MICRO.name and not self._options.extensions
        return is_wanted and micro_version() is not None

    def for_samples(self, session: WorkerSession) -> Runnable:
        """Return what runs the samples: the cluster if there is one, and otherwise the session."""
        return spread(self.cluster, session) if self.cluster else session

    @contextmanager
    def probe(
        self, tensors: Collection[str], source: Source | None = None, as_deployed: bool = False
    ) -> Iterator[tuple[WorkerSession, Mapping[str, str]]]:
        """Load the float model or an edited copy with these tensors as outputs.

        Yield the session, and each tensor's port name.
        """
        with self._writing("probe") as path:
            ports = (source or self.source).write_probe(tensors, path)
        _free_own_memory()
        watched = frozenset(ports.values()) - {port.name for port in self.reference.outputs}
        beside = self.deployed if as_deployed else self.reference
        options = replace(beside.options, weights=None, lean=not as_deployed, fleeting=watched)
        session = beside.client.session(path, options, trusted=source in (None, self.source))
        try:
            yield session, ports
        finally:
            beside.client.unload(session)
        shutil.rmtree(path.parent, ignore_errors=True)

    def part(
        self, name: str, given: Collection[str], wanted: Collection[str]
    ) -> tuple[Path, Mapping[str, str]]:
        """Write a part of the float model. Return its path, and each tensor's port name."""
        with self._writing(name) as path:
            return path, self.source.write_part(given, wanted, path)

    def output_tensors(self) -> dict[str, str]:
        """Return the source's tensor name for each of the runtime's output ports."""
        ports, tensors = (
            [output.name for output in self.reference.outputs],
            self.source.network.outputs,
        )
        is_alike = len(tensors) != len(ports) or set(ports) <= self.source.view().outputs
        return dict(zip(ports, ports if is_alike else tensors, strict=True))

    def set_reference_aside(self, for_good: bool = False) -> None:
        """Free the float model's memory, unless it is small and would soon be loaded again."""
        if for_good or self.float_size > _LARGE_MODEL:
            for session in (self.reference, self.deployed, *self._default_precision.values()):
                session.client.unload(session)
        self.reference.client.tidy()

    def profile(
        self, path: Path | None, runs: int = 5, feed: Mapping[str, Array] | None = None
    ) -> Sequence[Kernel]:
        """Profile a model, or for None the float one, by default on the feed of middling size."""
        self.set_reference_aside(for_good=True)
        _free_own_memory()
        options = replace(self._options, default_precision=self.has_default_precision)
        options = options if path is None else replace(options, weights=None)
        return self._client.profile(path or self.model, options, feed or self.timed_inputs, runs)

    @contextmanager
    def written(self, path: Path, beside: WorkerSession) -> Iterator[WorkerSession]:
        """Yield a session on a written model, which holds its file no longer than this."""
        session = beside.client.session(path, replace(beside.options, weights=None))
        try:
            yield session
        finally:
            beside.client.unload(session)

    def original(self) -> Graph:
        """Read the user's file, as `inspect` shows it."""
        return formats.load(self.model, self._options.weights)

    def timer(
        self, candidates: Mapping[str, WorkerSession], feeds: Sequence[Mapping[str, Array]] = ()
    ) -> Timer:
        """Return a Timer for these candidates and the float model, on these or the usual feeds."""
        feeds = feeds or self.feeds
        sessions = {FLOAT: self.deployed, **self._default_precision, **candidates}

        def timed(names: Sequence[str], method: TimingMethod) -> Timings:
            chosen = {name: sessions[name] for name in names}
            if not method.on_cpu_clock or self.deployed.settings.threads == 1:
                return self._client.time(chosen, feeds, method)
            if self.float_size > _LARGE_MODEL:
                for session in chosen.values():
                    self._client.unload(session)
            single = {name: session.on_one_thread() for name, session in chosen.items()}
            try:
                return self._client.time(single, feeds, method)
            finally:
                for session in single.values():
                    self._client.unload(session)

        return timed

    def timing_cache(self, *subject: object) -> Cache:
        return self._timing_cache.within(*subject)

    @property
    def _client(self) -> Client:
        return self.deployed.client

    @property
    def _options(self) -> LoadOptions:
        return self.deployed.options

    @cached_property
    def _timing_cache(self) -> Cache:
        return self.deployed_cache.within(self.feeds, self.iterations)

    @cached_property
    def _default_precision(self) -> dict[str, WorkerSession]:
        """Return the float model at the runtime's default precision, if that is not f32."""
        if not self.target.has_narrower_default:
            return {}
        options = replace(self._options, default_precision=True)
        return {DEFAULT: self._client.session(self.model, options, trusted=True)}

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        """Yield a path for a model, in a scratch folder of its own."""
        with writing_scratch(self.scratch):
            (self.scratch / name).mkdir(exist_ok=True)
            yield self.scratch / name / f"model{SUFFIXES[self.source.format]}"


def _free_own_memory() -> None:
    """Give back the memory of the weights that were read, before a runtime takes its share."""
    release_all()
    return_freed_memory()
