"""A model file in a benchmark: loaded under its hints, and timed by single runs."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from narrowgauge import formats
from narrowgauge.benchmarking.exits import paths_through
from narrowgauge.benchmarking.hinting import deploy, insist
from narrowgauge.benchmarking.subject import Conditions
from narrowgauge.data.shapes import Shapes, batch_size, fits, parse_shapes
from narrowgauge.device.timed_work import requests_for, runner_for
from narrowgauge.errors import DataError, ModelError, OptionError
from narrowgauge.execution.timing_inputs import Feed, shapes_of, timing_feeds, work_depends_on_data
from narrowgauge.formats.cascades import is_cascade
from narrowgauge.graph import Port
from narrowgauge.measure.timing import TimingMethod, Timings, runs_per_second, time_interleaved
from narrowgauge.report.benchmark import DefaultPrecision
from narrowgauge.runtimes.contract import Kernel, Session

if TYPE_CHECKING:
    from narrowgauge.models.file.model import ModelFile

_log = logging.getLogger(__name__)

_AT_DEFAULT, _SLOWEST = " at its default precision", " on its slowest path"


class FileSubject:
    """The Subject of a model file."""

    def __init__(self, model: "ModelFile", conditions: Conditions) -> None:
        self.model, self.short_name, self._conditions = model, model.path.name, conditions
        graph = formats.load(model.path, model.options.weights)
        batch = conditions.batch or (model.config.batch if model.config else None)
        self.work_varies = work_depends_on_data(op.type for op in graph.operators)
        self._feeds, self.has_real_inputs = self._feeds_for(graph.inputs, batch)
        self.shapes = shapes_of(self._feeds[0])
        self.batch = batch or _batch_of(graph.inputs, self.shapes)
        self._hinted = deploy(
            model.path,
            graph,
            conditions.hints,
            model.options,
            model.machine,
            conditions.scratch,
            self.shapes,
        )
        self._session = self._loaded(graph.inputs)
        self.runtime, self.settings = self._hinted.runtime, self._session.settings
        self.kernels = self._profiled()
        # A session that is asked for a GPU may still leave some layers, or all, to the CPU.
        used = (
            name for kernel in self.kernels if kernel.layers for name in kernel.device.split("+")
        )
        self.device = "+".join(dict.fromkeys(used)) or self.settings.device
        self._hint_outcomes = self._hinted.outcomes(self.kernels)
        insist(self._hint_outcomes, conditions.options.strict)
        deployment = self._hinted.deployment
        self.cold_start = model.machine.cold_start(deployment, self.short_name, self._feeds[0])
        self._default_precision = self.runtime.default_precision(deployment.parts[0].options.device)
        self._paths = None
        if is_cascade(graph) and len(deployment.parts) == 1:
            self._paths = paths_through(deployment, model.machine, self._feeds, conditions.scratch)

    def time_in_turns(
        self, subjects: Mapping[str, Self], seconds_each: float, iterations: int | None
    ) -> Timings:
        machine, calls = self.model.machine, {}
        for name, subject in subjects.items():
            calls[name] = machine.make(runner_for, subject._session, subject._feeds)
        for name, subject in subjects.items():
            if subject._default_precision != "float32":
                session = machine.load(subject._hinted.deployment.at_default_precision())
                calls[name + _AT_DEFAULT] = machine.make(runner_for, session, subject._feeds)
            if subject._paths:
                slowest = subject._paths.slowest
                calls[name + _SLOWEST] = machine.make(runner_for, slowest, subject._feeds)
        method = TimingMethod(seconds_each * len(calls), iterations, exhaust=True)
        return machine.call(time_interleaved, calls, method)

    def own_figures(self, name: str, timings: Timings) -> dict[str, Any]:
        machine, requests, timing = self.model.machine, self._conditions.requests, timings[name]
        rate, at_default = 1000 / timing.mean_ms, None
        if requests > 1:
            calls = machine.make(requests_for, self._session, self._feeds, requests)
            rate = machine.call(runs_per_second, calls, sum(timing.runs) / 1000)
        if narrower := timings.get(name + _AT_DEFAULT):
            at_default = DefaultPrecision(
                precision=self._default_precision, median_ms=narrower.median_ms
            )
        return {
            "requests": requests,
            "throughput": self.batch * rate,
            "default_precision": at_default,
            "hints": self._hint_outcomes,
            "exits": self._paths.exits if self._paths and self.has_real_inputs else (),
            "slowest_ms": timings[name + _SLOWEST].median_ms if self._paths else None,
        }

    def _feeds_for(self, ports: Sequence[Port], batch: int | None) -> tuple[list[Feed], bool]:
        """Return the inputs to time it on, and whether they are real samples."""
        options, config = self._conditions.options, self.model.config
        shapes = parse_shapes(options.shape or (config.shapes if config else None), ports)
        opener = self.model.sample_opener(options.data)
        try:
            return timing_feeds(ports, shapes, batch, opener, self.work_varies), opener is not None
        except DataError as error:
            if options.data is not None or config is None:
                raise
            # A config names a dataset for its accuracy, which timing can do without.
            _log.warning("The inputs are generated, as the config's cannot be read. %s", error)
            return timing_feeds(ports, shapes, batch, None), False

    def _loaded(self, ports: Sequence[Port]) -> Session:
        is_rebatched = any(not fits(self.shapes[port.name], port) for port in ports)
        fixed = f"{self.short_name} has a fixed batch size and cannot take {self.batch}"
        fix = "Export it with an open batch axis."
        try:
            session = self._hinted.load()
            outputs = session.run(self._feeds[0]).values()
        except ModelError as cause:
            if is_rebatched:
                raise OptionError(f"{fixed}. {fix}\n{cause}") from cause
            raise
        if is_rebatched and not any(output.shape[:1] == (self.batch,) for output in outputs):
            raise OptionError(f"{fixed}: its outputs do not follow. {fix}")
        return session

    def _profiled(self) -> Sequence[Kernel]:
        try:
            return self._hinted.profile(self._feeds[0])
        except ModelError as error:
            if self._hinted.has_hints:
                raise
            _log.warning("No profile, so the precision is unknown. %s", error)
            return ()


def _batch_of(ports: Sequence[Port], shapes: Shapes) -> int:
    with_rows = {name: shape for name, shape in shapes.items() if len(shape) > 1}
    return batch_size(ports, with_rows) or next((shape[0] for shape in with_rows.values()), 1)
