"""Scoring candidates against the float model on one fixed set of samples."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol

from narrowgauge.data.samples import Sample, Samples
from narrowgauge.data.spool import GIB, NoRoomError, Slot, Spool
from narrowgauge.errors import OptionError
from narrowgauge.measure.gate import TensorGate
from narrowgauge.measure.inference import Outputs, Runnable, infer
from narrowgauge.measure.scores import Row, Scores

_OUTPUT_CACHE = 4 * GIB
LARGEST_KEPT = 2**18
"""Bytes of one sample's outputs. Larger ones would crowd everything else out of a run folder."""


class ScoreCache(Protocol):
    @property
    def key(self) -> str | None:
        """None where it keeps nothing."""

    def within(self, *parts: Any) -> "ScoreCache": ...

    def get(self, kind: str) -> Any:
        """None where nothing is kept."""

    def put(self, kind: str, value: Any) -> None: ...


_PIECE = 32


class Trail:
    """Each piece is named after its first row, and so tells where the next one starts."""

    def __init__(self, cache: ScoreCache, kind: str, batch_size: int) -> None:
        self._cache, self._kind = cache, kind
        self._piece = batch_size * -(-_PIECE // batch_size)  # a resumed run makes the same batches
        self._saved = 0
        self._ahead: deque[Any] = deque()
        self._fresh: list[Any] = []

    def recall(self) -> Any:
        """The next row, if an earlier run left it."""
        if not self._ahead and not self._fresh:
            self._ahead.extend(self._cache.within(self._saved).get(self._kind) or ())
            self._saved += len(self._ahead)
        return self._ahead.popleft() if self._ahead else None

    def add(self, row: Any) -> None:
        if self._cache.key is None:
            return
        if self._ahead:
            self._ahead.popleft()
            return
        self._fresh.append(row)
        if len(self._fresh) == self._piece:
            self.save()

    def save(self) -> None:
        if self._fresh:
            self._cache.within(self._saved).put(self._kind, self._fresh)
            self._saved, self._fresh = self._saved + len(self._fresh), []


class ScoreCaches(NamedTuple):
    """Where work is saved. Records that the user's code made never are, so its inputs may be."""

    records: ScoreCache
    outputs: ScoreCache


@dataclass(kw_only=True)
class ResumableScores(Scores):
    """Scores that are saved as they come."""

    batch_size: int
    trail: Trail
    outputs: Trail


class PairedSet:
    """The float model runs once for each sample; its outputs wait on disk, while there is room."""

    def __init__(
        self,
        samples: Samples,
        indices: Sequence[int],
        reference: Runnable,
        gate: TensorGate,
        caches: ScoreCaches,
        batch_size: int = 1,
        keeps_outputs: bool = False,
        groups: Sequence[int] | None = None,
    ) -> None:
        """Work is saved as it comes, and what the keepers have is not redone."""
        self.gate, self.metrics = gate, gate.metrics
        self.reference_records: list[list[Any]] = [[] for _ in gate.metrics]
        self._groups = groups
        self._samples = samples
        self._indices = indices
        self._reference = reference
        self._batch_size = batch_size
        self._spool = Spool(_OUTPUT_CACHE)
        self._slots: dict[int, dict[str, Slot]] = {}
        self._caches = caches
        self._keeps_outputs = keeps_outputs
        self._trail = Trail(caches.records, "reference", batch_size)
        self._outputs = Trail(caches.outputs, "reference", batch_size)

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def references_known(self) -> int:
        return len(self.reference_records[0])

    def shorten(self, count: int) -> None:
        self._indices = self._indices[:count]

    def close(self) -> None:
        self._spool.close()

    def new_scores(self, candidate: str, batch_size: int | None = None) -> ResumableScores:
        """`candidate` is a digest of the model that is to be scored."""
        size = batch_size or self._batch_size
        trail, outputs = (
            Trail(cache.within(candidate, size), "scores", size) for cache in self._caches
        )
        return ResumableScores(
            self.metrics, self._groups, batch_size=size, trail=trail, outputs=outputs
        )

    def score_reference(
        self,
        count: int,
        advance: Callable[[], None] = lambda: None,
        enough: Callable[[int], bool] = lambda done: False,
    ) -> None:
        """Have the float model's records of the first `count` samples."""
        while self.references_known < count and (row := self._trail.recall()):
            self._note_reference(*row)
            advance()
        with _saving(self._trail, self._outputs):
            for _ in self._references(self.references_known, count):
                advance()
                if enough(self.references_known):
                    break

    def extend(
        self,
        scores: ResumableScores,
        session: Callable[[], Runnable],
        count: int,
        advance: Callable[[], None],
        enough: Callable[[int], bool] = lambda done: False,
    ) -> None:
        """Score further samples, until there are `count`. Only new ones need the session."""
        count = min(count, len(self))
        while scores.count < count and (recalled := scores.trail.recall()):
            self.score_reference(scores.count + 1)
            scores.rows.append(Row(self._float_records(scores.count), *recalled))
            advance()
        if scores.count >= count:
            return
        waiting: deque[Outputs] = deque()  # itertools.tee would hold dozens of samples

        def samples() -> Iterator[Sample]:
            for sample, outputs in self._references(scores.count, count):
                waiting.append(outputs)
                yield sample

        with _saving(self._trail, self._outputs, scores.trail, scores.outputs):
            for sample, outputs in _replayed(scores.outputs, session, samples(), scores.batch_size):
                reference = waiting.popleft()
                observed = [metric.observe(sample, outputs, reference) for metric in self.metrics]
                measured = (observed, *self.gate.error.measure(sample, outputs, reference))
                scores.rows.append(Row(self._float_records(scores.count), *measured))
                scores.trail.add(measured)
                advance()
                if enough(scores.count):
                    break

    def _float_records(self, position: int) -> list[Any]:
        return [records[position] for records in self.reference_records]

    def _references(self, start: int, stop: int) -> Iterator[tuple[Sample, Outputs]]:
        """Those samples with the float model's outputs. Earlier ones must have their records."""
        known = next(
            (index for index in range(start, stop) if index not in self._slots), max(start, stop)
        )
        for position, sample in enumerate(self._samples.read(self._indices[start:known]), start):
            yield (
                sample,
                {name: self._spool.get(slot) for name, slot in self._slots[position].items()},
            )
        if known >= stop:
            return
        samples = self._samples.read(self._indices[known:stop])
        if known == self.references_known:
            fresh = _replayed(self._outputs, lambda: self._reference, samples, self._batch_size)
        else:  # they did not fit on disk
            fresh = infer(self._reference, samples, self._batch_size)
        for position, (sample, outputs) in enumerate(fresh, known):
            if position == self.references_known:
                observed = [metric.observe(sample, outputs, outputs) for metric in self.metrics]
                small = sum(output.nbytes for output in outputs.values()) <= LARGEST_KEPT
                self._trail.add((observed, outputs if small and self._keeps_outputs else None))
                self._note_reference(observed, None)
            self._cache(position, outputs)
            yield sample, outputs

    def _note_reference(self, observed: list[Any], outputs: Outputs | None) -> None:
        if outputs is not None:
            self._cache(self.references_known, outputs)
        for records, record in zip(self.reference_records, observed, strict=True):
            records.append(record)

    def _cache(self, at: int, outputs: Outputs) -> None:
        if at not in self._slots and not any(output.dtype.hasobject for output in outputs.values()):
            with suppress(NoRoomError):
                self._slots[at] = {name: self._spool.put(outputs[name]) for name in outputs}


@contextmanager
def _saving(*trails: Trail) -> Iterator[None]:
    """Also when the link to a device is lost, which is always between two batches."""
    try:
        yield
    except OptionError:
        for trail in trails:
            trail.save()
        raise
    for trail in trails:
        trail.save()


def _replayed(
    trail: Trail, session: Callable[[], Runnable], samples: Iterable[Sample], batch_size: int
) -> Iterator[tuple[Sample, Outputs]]:
    """As `infer`, but with the outputs that an earlier run left, as far as they go."""
    samples = iter(samples)
    for first in samples:
        if (outputs := trail.recall()) is not None:
            yield first, outputs
            continue
        for sample, outputs in infer(session(), chain([first], samples), batch_size):
            trail.add(outputs)
            yield sample, outputs
