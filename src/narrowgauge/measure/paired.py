"""Scores candidates against the float model on one fixed set of samples."""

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
"""A sample's outputs are saved only up to this many bytes, so as not to fill the run folder."""


class ScoreCache(Protocol):
    """The part of a run folder's cache that scoring uses."""

    @property
    def key(self) -> str | None:
        """Return its key, or None if it keeps nothing."""

    def within(self, *parts: Any) -> "ScoreCache": ...

    def get(self, kind: str) -> Any:
        """Return what is kept of this kind, or None."""

    def put(self, kind: str, value: Any) -> None: ...


_PIECE = 32


class ScoreLog:
    """Saves rows in the run folder piece by piece, and replays them in a later run.

    Each piece is named after its first row, so its length tells where the next one starts.
    """

    def __init__(self, cache: ScoreCache, kind: str, batch_size: int) -> None:
        self._cache, self._kind = cache, kind
        self._piece = batch_size * -(-_PIECE // batch_size)  # a resumed run makes the same batches
        self._saved = 0
        self._ahead: deque[Any] = deque()
        self._fresh: list[Any] = []

    def recall(self) -> Any:
        """Return the next row, if an earlier run left it."""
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
    """Where scoring is saved. What the user's own metric makes never is, but its inputs may be."""

    records: ScoreCache
    outputs: ScoreCache


@dataclass(kw_only=True)
class ResumableScores(Scores):
    """Scores that are saved as they come."""

    batch_size: int
    log: ScoreLog
    outputs: ScoreLog


class PairedSet:
    """A fixed set of samples on which any number of candidates are scored against float.

    The float model runs once for each sample, and its outputs wait on disk while there is room.
    """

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
        self._log = ScoreLog(caches.records, "reference", batch_size)
        self._outputs = ScoreLog(caches.outputs, "reference", batch_size)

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
        """Start the scores of the candidate with this digest."""
        size = batch_size or self._batch_size
        log, outputs = (
            ScoreLog(cache.within(candidate, size), "scores", size) for cache in self._caches
        )
        return ResumableScores(
            self.metrics, self._groups, batch_size=size, log=log, outputs=outputs
        )

    def score_reference(
        self,
        count: int,
        advance: Callable[[], None] = lambda: None,
        enough: Callable[[int], bool] = lambda done: False,
    ) -> None:
        """Make sure of the float model's records for the first `count` samples."""
        while self.references_known < count and (row := self._log.recall()):
            self._note_reference(*row)
            advance()
        with _saving(self._log, self._outputs):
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
        while scores.count < count and (recalled := scores.log.recall()):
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

        with _saving(self._log, self._outputs, scores.log, scores.outputs):
            for sample, outputs in _replayed(scores.outputs, session, samples(), scores.batch_size):
                reference = waiting.popleft()
                observed = [metric.observe(sample, outputs, reference) for metric in self.metrics]
                measured = (observed, *self.gate.error.measure(sample, outputs, reference))
                scores.rows.append(Row(self._float_records(scores.count), *measured))
                scores.log.add(measured)
                advance()
                if enough(scores.count):
                    break

    def _float_records(self, position: int) -> list[Any]:
        return [records[position] for records in self.reference_records]

    def _references(self, start: int, stop: int) -> Iterator[tuple[Sample, Outputs]]:
        """Yield these samples with the float model's outputs.

        Earlier ones must have their records.
        """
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
                self._log.add((observed, outputs if small and self._keeps_outputs else None))
                self._note_reference(observed, None)
            self._cache(position, outputs)
            yield sample, outputs

    def _note_reference(self, observed: list[Any], outputs: Outputs | None) -> None:
        if outputs is not None:
            self._cache(self.references_known, outputs)
        for records, record in zip(self.reference_records, observed, strict=True):
            records.append(record)

    def _cache(self, position: int, outputs: Outputs) -> None:
        if position not in self._slots and not any(
            output.dtype.hasobject for output in outputs.values()
        ):
            with suppress(NoRoomError):
                self._slots[position] = {name: self._spool.put(outputs[name]) for name in outputs}


@contextmanager
def _saving(*logs: ScoreLog) -> Iterator[None]:
    """Save the logs at the end, and also if the link to a device is lost between two batches."""
    try:
        yield
    except OptionError:
        for log in logs:
            log.save()
        raise
    for log in logs:
        log.save()


def _replayed(
    log: ScoreLog, session: Callable[[], Runnable], samples: Iterable[Sample], batch_size: int
) -> Iterator[tuple[Sample, Outputs]]:
    """Yield samples and outputs as `infer` does, using an earlier run's as far as they go."""
    samples = iter(samples)
    for first in samples:
        if (outputs := log.recall()) is not None:
            yield first, outputs
            continue
        for sample, outputs in infer(session(), chain([first], samples), batch_size):
            log.add(outputs)
            yield sample, outputs
