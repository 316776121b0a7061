"""Prepares one model on one dataset of a config, ready to run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from narrowgauge.accuracy_checker.config import Pipeline
from narrowgauge.accuracy_checker.document import Folders
from narrowgauge.accuracy_checker.launchers import Input
from narrowgauge.accuracy_checker.preprocessing import chained
from narrowgauge.accuracy_checker.scoring import Chain
from narrowgauge.data.dataset import report_skipped
from narrowgauge.data.image_steps import StagedImage
from narrowgauge.data.images import ImageSamples
from narrowgauge.errors import DataError, ModelError, OptionError
from narrowgauge.files import locate
from narrowgauge.graph.tensor import Array, Port
from narrowgauge.measure.metric import Metric
from narrowgauge.report.evaluation import ReferenceCheck


@dataclass(frozen=True)
class OpenJob:
    """A job's samples and metrics."""

    samples: ImageSamples
    metrics: tuple[Metric, ...]


@dataclass(frozen=True)
class CheckerJob:
    """One model to score on one dataset, as a config says."""

    model: Path
    weights: Path | None
    runtime: str
    device: str
    extension: str | None
    """The library of operators that the config names."""
    extensions_folder: Path | None
    pipeline: Pipeline = field(repr=False)
    folders: Folders = field(repr=False)

    @property
    def name(self) -> str:
        return self.pipeline.target.name

    @property
    def dataset(self) -> str:
        return self.pipeline.dataset.settings.name

    @property
    def extensions(self) -> tuple[Path, ...]:
        """Return the operator library, if the user named its folder. Loading one runs its code."""
        if self.extension is None:
            return ()
        folder = self.extensions_folder
        # Links are not followed: those inside the folder are the user's own.
        path = Path(os.path.normpath((folder or Path()).absolute() / self.extension))
        if folder is None or not path.is_relative_to(os.path.normpath(folder.absolute())):
            raise OptionError(
                f"{self.pipeline.target.launcher.place}: the launcher loads the extension "
                f"{self.extension}, which runs code. If you trust it, name the folder that holds "
                "it with --extensions, or the file with --cpu-extension or --gpu-extension."
            )
        return (locate(path, "extension"),)

    @property
    def batch(self) -> int | None:
        return self.pipeline.target.launcher.batch or self.pipeline.dataset.settings.batch

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        inputs = self.pipeline.target.launcher.inputs
        return {
            declared.name: declared.shape
            for declared in inputs
            if declared.shape and min(declared.shape) > 0
        }

    def open(self, ports: Sequence[Port]) -> OpenJob:
        """Convert the annotations, and prepare the samples for a model with these inputs."""
        dataset = self.pipeline.dataset
        declared = self._declared(ports)
        labels = dataset.converter.convert(self.folders)
        if not labels:
            raise DataError(f"{dataset.converter.place}: the annotations name no images.")
        names = list(labels)
        folder = self.folders.images(dataset.settings.data_source, names, dataset.settings.place)
        names = [names[position] for position in dataset.settings.subset(len(names))]
        extras = [(port, entry) for port, entry in declared if entry.type != "INPUT"]
        samples = ImageSamples(
            [folder / name for name in names],
            [labels[name] for name in names],
            dataset.reader.decode,
            chained(dataset.preprocessing),
            [_with_layout(port, entry) for port, entry in declared],
            partial(_extra_inputs, extras) if extras else None,
        )
        samples.files += [self.pipeline.target.launcher.place.file, *self.folders.used]
        report_skipped(samples)
        chain = Chain(self.pipeline.adapter, dataset.postprocessing)
        metrics = (entry.build(chain).renamed(name) for name, entry in dataset.metrics.items())
        return OpenJob(samples, tuple(metrics))

    def check_references(self, scores: Mapping[str, float]) -> tuple[ReferenceCheck, ...]:
        """Compare the scores, from 0 to 100, of the metrics that have a `reference`."""
        entries = self.pipeline.dataset.metrics
        checks = (entries[name].check(name, score) for name, score in scores.items())
        return tuple(check for check in checks if check)

    def _declared(self, ports: Sequence[Port]) -> list[tuple[Port, Input]]:
        """Pair each of the model's inputs with what the launcher declares about it."""
        launcher = self.pipeline.target.launcher
        declared = {entry.name: entry for entry in launcher.inputs}
        names = [port.name for port in ports]
        if unknown := sorted(declared.keys() - set(names)):
            raise ModelError(
                f"{launcher.place}: the launcher names the input {unknown[0]}, but {self.model} "
                f"has {', '.join(names)}. Correct the name, or use the model that it is for."
            )
        return [(port, declared.get(port.name) or Input(name=port.name)) for port in ports]


def _with_layout(port: Port, declared: Input) -> Port:
    """Return the port, with its channel axis fixed where the model leaves that open."""
    if declared.type != "INPUT" or (port.shape is not None and len(port.shape) != 4):
        return port
    if declared.layout:
        axis = declared.layout.index("C")
    elif declared.shape and len(declared.shape) == 4:
        axis = 1 if declared.shape[1] in (1, 3) else 3
    else:
        return port
    shape = list(port.shape or (None,) * 4)
    shape[axis] = shape[axis] or (declared.shape[axis] if declared.shape else 3)
    return replace(port, shape=tuple(shape))


def _extra_inputs(extras: Sequence[tuple[Port, Input]], image: StagedImage) -> dict[str, Array]:
    """Build the inputs beside the image, which are constants or the image's size."""
    geometry = image.geometry
    info = [*np.rint(np.multiply(geometry.original, geometry.scale)), 1]
    return {
        port.name: np.asarray([info] if entry.value is None else entry.value, port.dtype)
        for port, entry in extras
    }
