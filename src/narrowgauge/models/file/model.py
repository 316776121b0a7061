"""The Model that is one file."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from narrowgauge import formats
from narrowgauge.data.samples import Samples
from narrowgauge.data.shapes import Shapes
from narrowgauge.delivery import Delivery
from narrowgauge.errors import DataError
from narrowgauge.execution.client import Client
from narrowgauge.execution.machine import Machine
from narrowgauge.execution.spreading import spread
from narrowgauge.execution.timing_inputs import SampleOpener
from narrowgauge.graph import Port
from narrowgauge.measure.inference import Runnable, infer
from narrowgauge.models.file.runner import FileRunner
from narrowgauge.options.commands import ApplyOptions, CompareOptions
from narrowgauge.options.context import Context
from narrowgauge.options.groups import Data, ModelOptions
from narrowgauge.options.metrics import PREVIEW, metrics_to_report
from narrowgauge.options.samples import open_samples, sample_opener
from narrowgauge.options.target import Target, choose_target

if TYPE_CHECKING:
    from narrowgauge.accuracy_checker.job import CheckerJob
    from narrowgauge.benchmarking.subject import Conditions, Subject
    from narrowgauge.calibration.contract import Calibrator, Job
    from narrowgauge.calibration.destination import Written
    from narrowgauge.execution.cluster import Cluster
    from narrowgauge.models.contract import Pair


@dataclass(frozen=True)
class ModelFile:
    """A model file. Each command's code is imported only when that command runs."""

    name: str
    path: Path
    options: ModelOptions
    machine: Machine
    config: "CheckerJob | None" = None
    """The Accuracy Checker config that it came from, which gives its samples and metrics."""

    @cached_property
    def format(self) -> str:
        return formats.detect(self.path)

    @cached_property
    def target(self) -> Target:
        return choose_target(self.path, self.options, self.machine)

    def on(self, runtime: str | None, threads: int | None) -> Self:
        return replace(self, options=replace(self.options, runtime=runtime, threads=threads))

    def sample_opener(self, data: Data | None) -> SampleOpener | None:
        """Return what opens the data, or else a config's samples, once the shapes are known."""
        if data is not None or (config := self.config) is None:
            return sample_opener(data, self.name, self.options)

        def open_config(ports: Sequence[Port], shapes: Shapes) -> AbstractContextManager[Samples]:
            return config.open(ports).samples

        return open_config

    @contextmanager
    def runner(
        self, data: Data | None, context: Context, cluster: "Cluster | None" = None
    ) -> Iterator[FileRunner]:
        session = self._loaded(cluster)
        if self.config:
            task = self.config.open(session.inputs)
            with task.samples as samples:
                yield FileRunner(self.name, session, samples, task.metrics, self.config, context)
            return
        assert data is not None
        with open_samples(
            data, session.inputs, self.name, self.options, None, session.outputs
        ) as samples:
            if not samples.labelled:
                raise DataError(
                    "The data has no labels to score against. Pass --labels, or measure the model "
                    "against its float original with `narrowgauge compare`."
                )
            positions = np.linspace(0, len(samples) - 1, min(PREVIEW, len(samples))).astype(int)
            preview = list(infer(session, samples.read(positions)))
            metrics = metrics_to_report(samples, preview, self.name, self.options)
            yield FileRunner(self.name, session, samples, metrics, None, context)

    @contextmanager
    def beside(self, other: Self, options: CompareOptions, context: Context) -> Iterator["Pair"]:
        from narrowgauge.models.file.pair import FilePair

        with ExitStack() as stack:
            yield FilePair(self, other, options, context, stack)

    @contextmanager
    def calibrator(self, job: "Job") -> Iterator["Calibrator"]:
        from narrowgauge.calibration.file.opening import open_calibrator

        with ExitStack() as stack:
            yield open_calibrator(job, self.name, self.path, self.options, self.config, stack)

    def subject(self, conditions: "Conditions") -> "Subject":
        from narrowgauge.models.file.subject import FileSubject

        return FileSubject(self, conditions)

    def apply(self, plan: Path, options: ApplyOptions, delivery: Delivery) -> "Written":
        from narrowgauge.calibration.file.replay import replay

        return replay(self.name, self.path, options, plan, delivery)

    def _loaded(self, cluster: "Cluster | None") -> Runnable:
        runtime, load_options = self.target.runtime, self.target.load_options
        if cluster is None:
            return runtime.load(self.path, load_options)
        client = Client(runtime.name, isolated=False)
        return spread(cluster, client.session(self.path, load_options))
