"""One case of a benchmark: loading it, and gathering its figures."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from narrowgauge import formats
from narrowgauge.benchmarking.cases import Case
from narrowgauge.benchmarking.cold_start import cold_start
from narrowgauge.benchmarking.hinting import deploy, insist
from narrowgauge.data.shapes import Shapes, batch_size, fits, parse_shapes
from narrowgauge.errors import DataError, ModelError, OptionError
from narrowgauge.execution.timed_work import requests_for, runner_for
from narrowgauge.execution.timing_inputs import shapes_of, timing_feeds
from narrowgauge.graph import Port
from narrowgauge.measure.timing import Ratio, Runner, Timing, runs_per_second
from narrowgauge.report.benchmark import Latency, Speedup
from narrowgauge.runtimes.contract import Kernel
from narrowgauge.tuning.context import GraphContext

_log = logging.getLogger(__name__)

_NOTABLE_SHARE = 0.05


class Subject:
    """A case that is loaded, has run once, and has had its hints read back."""

    def __init__(self, case: Case, context: GraphContext, strict: bool, scratch: Path) -> None:
        self.case = case
        graph = formats.load(case.model, case.options.get("weights"))
        shapes = parse_shapes(case.shape, graph.inputs)
        self.has_real_inputs = case.opener is not None
        try:
            self.feeds = timing_feeds(graph.inputs, shapes, case.batch, case.opener)
        except DataError as error:
            if not case.data_is_optional:
                raise
            _log.warning("The inputs are generated, as the config's cannot be read. %s", error)
            self.has_real_inputs = False
            self.feeds = timing_feeds(graph.inputs, shapes, case.batch, None)
        self.shapes = shapes_of(self.feeds[0])
        self.batch = case.batch or _batch_of(graph.inputs, self.shapes)
        self.hinted = deploy(case.model, graph, context, case.options, scratch, self.shapes)
        self._machine = self.hinted.machine
        self._rebatched = any(not fits(self.shapes[port.name], port) for port in graph.inputs)
        self._load()
        self.kernels = self._profile()
        self.outcomes = self.hinted.outcomes(self.kernels)
        insist(self.outcomes, strict)
        self.cold = cold_start(
            self._machine, self.hinted.deployment, case.model.name, self.feeds[0]
        )

    @property
    def runner(self) -> Runner:
        return self._machine.make(runner_for, self.session, self.feeds)

    @property
    def device(self) -> str:
        """A session that is asked for a GPU may still leave some layers, or all, to the CPU."""
        ran = dict.fromkeys(
            n for each in self.kernels if each.layers for n in each.device.split("+")
        )
        return "+".join(ran) or self.session.settings.device

    @property
    def precision(self) -> str:
        return precision_of(self.kernels)

    def at_default_precision(self) -> tuple[str, Runner] | None:
        """Where the runtime would by itself compute floats in another type."""
        device = self.hinted.deployment.parts[0].options.device
        default = self.hinted.runtime.default_precision(device)
        if default == "float32":
            return None
        session = self._machine.load(self.hinted.deployment.at_default_precision())
        return default, self._machine.make(runner_for, session, self.feeds)

    def throughput(self, requests: int, seconds: float) -> float:
        runners = self._machine.make(requests_for, self.session, self.feeds, requests)
        return self.batch * self._machine.call(runs_per_second, runners, seconds)

    def _load(self) -> None:
        fixed = f"{self.case.model.name} has a fixed batch size and cannot take {self.batch}"
        fix = "Export it with an open batch axis."
        try:
            self.session = self.hinted.load()
            outputs = self.session.run(self.feeds[0])
        except ModelError as cause:
            if self._rebatched:
                raise OptionError(f"{fixed}. {fix}\n{cause}") from cause
            raise
        if self._rebatched and not any(x.shape[:1] == (self.batch,) for x in outputs.values()):
            raise OptionError(f"{fixed}: its outputs do not follow. {fix}")

    def _profile(self) -> Sequence[Kernel]:
        try:
            return self.hinted.profile(self.feeds[0])
        except ModelError as error:
            if self.hinted.has_hints:
                raise
            _log.warning("No profile, so the precision is unknown. %s", error)
            return ()


def precision_of(kernels: Sequence[Kernel]) -> str:
    """Shape arithmetic in wide integers does not count."""
    times: Counter[str] = Counter()
    for kernel in kernels:
        if kernel.layers and kernel.precision not in ("int32", "int64", "bool"):
            times[kernel.precision] += 1 + round(kernel.milliseconds * 1e6)
    floor = _NOTABLE_SHARE * times.total()
    notable = [name for name, time in times.most_common() if time >= floor]
    return "+".join(notable) or next((each.precision for each in kernels), "unknown")


def latency_of(timing: Timing, percentile: float | None) -> Latency:
    """The report's figures, with the `percentile` that the user asked for beside the usual ones."""
    return Latency(
        median=timing.median_ms,
        mean=timing.mean_ms,
        p90=timing.percentile(90),
        p99=timing.percentile(99),
        min=min(timing.runs),
        max=max(timing.runs),
        percentiles={f"{percentile:g}": timing.percentile(percentile)} if percentile else {},
    )


def speedup_of(ratio: Ratio) -> Speedup:
    """The ratio as it is reported, with its verdict in words."""
    return Speedup(
        value=ratio.value,
        low=ratio.low,
        high=ratio.high,
        verdict="faster" if ratio.faster else "slower" if ratio.slower else "no clear difference",
    )


def _batch_of(ports: Sequence[Port], shapes: Shapes) -> int:
    tables = {name: shape for name, shape in shapes.items() if len(shape) > 1}
    return batch_size(ports, tables) or next((shape[0] for shape in tables.values()), 1)
