"""The samples and metrics of a calibration, from data options or from a config."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from narrowgauge.calibration import split
from narrowgauge.data.annotations.yolo import read_data_yaml
from narrowgauge.data.dataset import Dataset
from narrowgauge.data.folders import YAML_SUFFIXES
from narrowgauge.data.samples import spread_positions
from narrowgauge.data.shapes import Shapes
from narrowgauge.data.streams import is_reset
from narrowgauge.errors import DataError, OptionError
from narrowgauge.files import locate
from narrowgauge.measure.gate import TensorGate
from narrowgauge.measure.inference import Runnable
from narrowgauge.measure.metric import Preview
from narrowgauge.measure.output_error import OutputError
from narrowgauge.measure.task import Task
from narrowgauge.options.calibrate import CalibrateOptions
from narrowgauge.options.groups import Data, DataOptions
from narrowgauge.options.metrics import error_of, open_gate
from narrowgauge.options.samples import open_samples

if TYPE_CHECKING:
    from narrowgauge.accuracy_checker.job import CheckerJob

_MOST_TRAINING_IMAGES = 1000


@dataclass(frozen=True)
class Workload:
    """The samples of a calibration, and the way to build its Gate."""

    calibration: Dataset
    checking: Dataset
    """The search and holdout samples: the same set, unless there is validation data."""
    gate_for: Callable[[Preview], TensorGate]
    error_for: Callable[[Preview], OutputError]
    keeps_padding: bool = False
    """The user has said to which length texts are padded."""
    resets_state: bool = False
    """The user has said that any state starts afresh for each sample."""

    @property
    def files(self) -> list[Path]:
        return [*self.calibration.files, *self.checking.files]

    @property
    def unreadable(self) -> tuple[str, ...]:
        skipped = (*self.calibration.skipped, *self.checking.skipped)
        return tuple(dict.fromkeys(sample.name for sample in skipped))

    def divide(self, search: bool, seed: int, wanted: int, longest: int | None) -> split.Split:
        """Split the samples. `wanted` is how many calibration samples a refit could use."""
        checking = self.checking
        alone = split.calibration_only(len(self.calibration), seed, search, wanted)
        if not search:
            return alone
        from narrowgauge.data.groups import joint_groups  # SciPy takes time and memory

        shared = checking is self.calibration
        *others, groups = joint_groups(*([] if shared else [self.calibration]), checking)
        fingerprints = [checking.fingerprint(index) for index in range(len(checking))]
        pool = split.Pool(fingerprints, groups, "query" in checking.load(0).details, longest)
        if shared:
            return split.three_ways(pool, seed, wanted)
        used = split.Pool(
            [self.calibration.fingerprint(index) for index in alone.calibration],
            [others[0][index] for index in alone.calibration],
        )
        return split.with_validation(alone, used, pool, seed)


def from_data(
    stack: ExitStack, model: str, session: Runnable, shapes: Shapes, options: CalibrateOptions
) -> Workload:
    """Open --data and --validation. The stack closes them."""
    data, validation = options.data, options.validation
    assert data is not None

    def opened(source: Data, *without: str) -> Dataset:
        own = DataOptions.among(options, **dict.fromkeys(without))
        return stack.enter_context(
            open_samples(source, session.inputs, model, own, shapes, session.outputs)
        )

    def for_calibration() -> Dataset:
        """Open samples that need no labels or groups, and may lack their columns."""
        unlabelled, groups = ("labels", "label_offset"), ("group_column", "group_by")
        for lacking in ((), ("label_column",), groups):
            with suppress(DataError, OptionError):
                return opened(data, *unlabelled, *lacking)
        return opened(data, *unlabelled, "label_column", *groups)

    if validation is None and options.reader is None and (training := _training_images(data)):
        checking = opened(data)
        without = ("labels", "label_offset", "label_column", "group_column", "group_by")
        calibration = opened(training, *without)
    elif validation is None:
        calibration = checking = opened(data)
    else:
        checking = opened(validation)
        calibration = for_calibration()
    return Workload(
        calibration,
        checking,
        lambda seen: open_gate(checking, seen, model, options),
        lambda seen: error_of(seen, model, options),
        options.max_length is not None,
        is_reset(options.state),
    )


def _training_images(data: Data) -> list[Path]:
    """List some of a data.yaml's `train` images, which calibrate so that all of `val` can check."""
    if not isinstance(data, str | os.PathLike) or Path(data).suffix.lower() not in YAML_SUFFIXES:
        return []
    images = read_data_yaml(locate(data, "data", DataError)).training_images()
    chosen = spread_positions(len(images), min(len(images), _MOST_TRAINING_IMAGES))
    return [images[position] for position in chosen if images[position].is_file()]


def from_config(stack: ExitStack, job: "CheckerJob", session: Runnable) -> Workload:
    """Open the samples and the metrics of an Accuracy Checker config."""
    task = job.open(session.inputs)
    samples = stack.enter_context(task.samples)
    dataset = job.pipeline.dataset
    scoring = job.pipeline.adapter, dataset.postprocessing, dataset.metrics

    def gate_for(seen: Preview) -> TensorGate:
        error = Task(seen).output_error()
        return TensorGate(task.metrics, error, class_names=samples.class_names or (), key=scoring)

    return Workload(
        samples, samples, gate_for, lambda seen: gate_for(seen).error, keeps_padding=True
    )
