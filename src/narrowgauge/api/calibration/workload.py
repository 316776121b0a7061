"""The samples and metrics of a calibration, from data options or from a config."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from narrowgauge.api.dataset import Data, data_options, open_samples
from narrowgauge.api.metric_choice import MetricOptions, choose_metrics, metric_options
from narrowgauge.data.dataset import Dataset
from narrowgauge.errors import DataError, OptionError
from narrowgauge.files import PathLike
from narrowgauge.measure.custom import UserMetric
from narrowgauge.measure.inference import Runnable
from narrowgauge.measure.metric import Metric, Preview
from narrowgauge.plugins import is_reference, load_function
from narrowgauge.quantize import split
from narrowgauge.quantize.plan import sha256_of

if TYPE_CHECKING:
    from narrowgauge.accuracy_checker.job import Job

_PREPARING = ("preprocess", "max_length", "pairs")


@dataclass(frozen=True)
class Workload:
    calibration: Dataset
    checking: Dataset
    """The search and holdout samples: the same set, unless there is validation data."""
    metrics_for: Callable[[Preview], Sequence[Metric]]
    reading: Any
    """The settings by which a sample becomes the model's inputs."""
    scoring: Callable[[Sequence[Metric]], Any]
    """The settings by which its outputs become records."""

    def preparation(self) -> Any:
        """`reading`, and the tokenizers, processor configs and code that it names."""
        named = {each: None for each in self.files if each.suffix.lower() in (".json", ".py")}
        return self.reading, [sha256_of(each) for each in named if each.is_file()]

    @property
    def files(self) -> list[Path]:
        return [*self.calibration.files, *self.checking.files]

    @property
    def unreadable(self) -> tuple[str, ...]:
        skipped = (*self.calibration.skipped, *self.checking.skipped)
        return tuple(dict.fromkeys(each.name for each in skipped))

    def divide(self, search: bool, seed: int) -> split.Split:
        alone = split.calibration_only(len(self.calibration), seed, search)
        if not search:
            return alone
        fingerprints = [self.checking.fingerprint(index) for index in range(len(self.checking))]
        if self.checking is self.calibration:
            return split.three_ways(fingerprints, seed)
        used = {self.calibration.fingerprint(index) for index in alone.calibration}
        return split.with_validation(alone, used, fingerprints, seed)


def from_data(
    stack: ExitStack,
    data: Data,
    validation: Data | None,
    model: PathLike,
    session: Runnable,
    shapes: Mapping[str, tuple[int, ...]],
    options: Mapping[str, Any],
) -> Workload:
    def opened(source: Data, *without: str) -> Dataset:
        chosen = data_options({key: options[key] for key in options if key not in without})
        return stack.enter_context(
            open_samples(source, session.inputs, model, shapes, outputs=session.outputs, **chosen)
        )

    if validation is None:
        calibration = checking = opened(data)
    else:
        checking = opened(validation)
        try:
            calibration = opened(data, "labels", "label_offset")
        except DataError:  # calibration data needs no labels, and may lack their column
            calibration = opened(data, "labels", "label_offset", "label_column")
    wanted = metric_options(options)
    reading = {key: _as_content(options.get(key)) for key in _PREPARING}, shapes

    def scoring(metrics: Sequence[Metric]) -> Any:
        own = [each.function if isinstance(each, UserMetric) else each.name for each in metrics]
        return own, {key: _as_content(options.get(key)) for key in wanted if key != "metric"}

    return Workload(
        calibration,
        checking,
        lambda seen: choose_metrics(checking, seen, **wanted),
        reading,
        scoring,
    )


def _as_content(option: Any) -> Any:
    return load_function(option, "function") if is_reference(option) else option


def from_config(
    stack: ExitStack, job: "Job", session: Runnable, options: Mapping[str, Any]
) -> Workload:
    for key in (*data_options(options), *MetricOptions.__annotations__):
        if options.get(key):
            raise OptionError(
                f"--{key.replace('_', '-')} cannot be used with -c: the config says how to "
                "read and score the data. --metric-name chooses among its metrics."
            )
    task = job.open(session.inputs)
    samples = stack.enter_context(task.samples)
    dataset = job.pipeline.dataset
    reading = dataset.reader, dataset.preprocessing, job.pipeline.target.launcher.inputs
    scoring = job.pipeline.adapter, dataset.postprocessing, dataset.metrics
    return Workload(samples, samples, lambda seen: task.metrics, reading, lambda _: scoring)
