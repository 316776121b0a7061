"""Holds what all readers share: reading ahead, fingerprints, and a list of what was skipped."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from narrowgauge.data.samples import Boxes, Mask, Sample, TargetImage
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array
from narrowgauge.terminal import some

READ_AHEAD = 8


@dataclass(frozen=True)
class Skipped:
    """A sample that was left out, and why."""

    name: str
    reason: str


class SeenImage(NamedTuple):
    """An image as the model sees it."""

    pixels: Array
    """Its values, as height by width by channels."""
    rest: bytes
    """A hash of the other inputs. Only samples that agree in those can be near copies."""


class Dataset(ABC):
    """Implements `Samples` for one source. Leaving its `with` block removes its scratch files."""

    def __init__(self) -> None:
        self.labels: Sequence[Any] | None = None
        self.label_texts: Sequence[str] | None = None
        self.labels_unasked = False
        """Whether the labels only lay with the data, and the user did not name them."""
        self.class_names: tuple[str, ...] | None = None
        self.named_groups: list[Sequence[Hashable]] = []
        """For each way in which the user groups the samples, a name for each, or None."""
        self.sample_files: Sequence[Path] = ()
        """Each sample's own file, if they have one."""
        self.skipped: list[Skipped] = []
        self.files: list[Path] = []
        self.resources = ExitStack()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fingerprint(self, index: int) -> bytes:
        """Hash a sample's decoded content, whatever its name, label and file format."""

    @abstractmethod
    def prepare(self, index: int) -> Sample:
        """Return a sample without its label."""

    def load(self, index: int) -> Sample:
        """Return a sample with its label."""
        sample = self.prepare(index)
        written = {"label_text": self.label_texts[index]} if self.label_texts else {}
        return replace(sample, label=self.label(index), details={**sample.details, **written})

    @property
    def labelled(self) -> bool:
        return self.labels is not None

    def label(self, index: int) -> Any:
        return None if self.labels is None else self.labels[index]

    def read(self, indices: Iterable[int]) -> Iterator[Sample]:
        """Yield the samples, while a thread prepares the next few."""
        worker = ThreadPoolExecutor(1, thread_name_prefix="narrowgauge-data")
        ahead: deque[Future[Sample]] = deque()
        try:
            for index in indices:
                ahead.append(worker.submit(self.load, int(index)))
                if len(ahead) > READ_AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            # Not waiting: an abandoned reader may be collected on the worker's own thread.
            worker.shutdown(wait=False, cancel_futures=True)

    def likenesses(self) -> Iterator[tuple[Hashable, SeenImage | None]]:
        """Yield, for each sample, a key that its copies share, and its image if it has one."""
        return ((self.fingerprint(index), None) for index in range(len(self)))

    def group_names(self) -> Sequence[Sequence[Hashable]]:
        """Return the user's ways to group the samples, or else those that the data implies."""
        return self.named_groups

    def groups(self) -> list[int]:
        """Number the samples so that copies, near copies and the user's groups share a number."""
        from narrowgauge.data.groups import joint_groups  # only a search needs its imports

        return joint_groups(self)[0]

    def digest(self, indices: Sequence[int] | None = None) -> str:
        """Hash the samples, their order, their labels, and how the first is prepared."""
        indices = range(len(self)) if indices is None else indices
        first = self.load(indices[0])
        whole = hashlib.sha256(hash_arrays(first.inputs) + bytes([first.second is None]))
        for index in indices:
            whole.update(self.fingerprint(index) + _hash_label(self.label(index)))
            if self.label_texts:
                whole.update(_hash_label(self.label_texts[index]))
        return whole.hexdigest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.resources.close()


def hash_arrays(arrays: Mapping[str, Array]) -> bytes:
    """Return a SHA-256 of the names, types, shapes and values, whatever the mapping's order."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.digest()


def _hash_label(label: Any) -> bytes:
    """Hash a label of any kind by its content."""
    if isinstance(label, Mask | TargetImage):
        label = label.read()
    if isinstance(label, Boxes):
        return hash_arrays({k: np.asarray(v) for k, v in vars(label).items() if v is not None})
    return hash_arrays({"": label}) if isinstance(label, np.ndarray) else repr(label).encode()


def report_skipped(samples: Dataset) -> None:
    """Warn of what was left out, or refuse if that is everything."""
    names = some(f"{skipped.name} ({skipped.reason})" for skipped in samples.skipped)
    if not len(samples):
        raise DataError(
            f"None of the samples can be used: {names}." if names else "The data holds no samples."
        )
    if samples.skipped:
        count = len(samples.skipped)
        logging.getLogger(__name__).warning(
            "Skipped %d of %d samples: %s.", count, count + len(samples), names
        )
