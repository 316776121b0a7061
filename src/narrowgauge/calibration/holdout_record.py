"""Records which samples have judged a model before.

Trying settings until one passes wears out the 95% confidence. Samples are known by their content,
so that another seed, length or preprocessing, or a few more samples, do not pass for a new holdout.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from narrowgauge.data.corpus import Recording
from narrowgauge.data.dataset import Dataset
from narrowgauge.data.passages import Passage
from narrowgauge.execution.run_folder import RunFolder, key_of
from narrowgauge.graph.tensor import Array

_KEPT = 4096
"""Only this many of the smallest hashes are kept.

That is a random sample on which two sets agree.
"""
_LEAST_OVERLAP = 0.1
_PHRASE = 8
"""Running text is known by its phrases of this many tokens, wherever its windows are cut."""


class HoldoutRecord:
    """Finds the earlier uses of these samples for this model, and notes this one."""

    def __init__(
        self, folder: RunFolder, model_sha256: str, hashes: Array, question: object
    ) -> None:
        """Read the earlier uses.

        `question` holds the settings: repeating them is no second look.
        """
        self._folder, self._key = folder, folder.cache(model_sha256).key
        self._hashes = np.unique(hashes)[:_KEPT]
        self._question = key_of(question, self._hashes) or key_of(self._hashes) or ""
        marks = folder.marks("holdout", self._key) if self._key else {}
        self._earlier = {name for name, content in marks.items() if self._overlaps(content)}

    @property
    def used_before(self) -> bool:
        return bool(self._earlier)

    @property
    def other_uses(self) -> int:
        """Count the earlier runs that asked something else of these samples."""
        return len(self._earlier - {self._question})

    def note_use(self) -> None:
        """Record this use. It is called before any held-out sample is scored."""
        if self._key:
            self._folder.mark("holdout", self._key, self._question, self._hashes.tobytes())

    def _overlaps(self, content: bytes) -> bool:
        """Say whether an earlier run's hashes overlap with ours enough to be the same holdout."""
        sets = self._hashes, np.frombuffer(content, np.uint64, len(content) // 8)
        known_up_to = min((s[-1] for s in sets if len(s) == _KEPT), default=np.iinfo(np.uint64).max)
        ours, theirs = (hashes[hashes <= known_up_to] for hashes in sets)
        return len(np.intersect1d(ours, theirs)) > _LEAST_OVERLAP * min(len(ours), len(theirs))


def hashes_of_samples(samples: Dataset) -> Array:
    """Hash each sample as it is stored, before any preprocessing."""
    if len(samples.sample_files) == len(samples):
        return _hashed(file.read_bytes() for file in samples.sample_files)
    return _hashed(map(samples.fingerprint, range(len(samples))))


def hashes_of_passages(passages: Sequence[Passage]) -> Array:
    """Hash each clip and prompt, and each phrase of running text."""
    hashes, wholes = [], []
    multipliers = _hashed(bytes([place]) for place in range(_PHRASE)) | np.uint64(1)
    for passage in passages:
        if isinstance(passage.source, Recording):
            wholes.append(passage.source.fingerprint)
        elif passage.is_window and len(passage.text) >= _PHRASE:
            tokens = np.array(passage.text, np.uint64) + np.uint64(1)
            hashes.append(np.lib.stride_tricks.sliding_window_view(tokens, _PHRASE) @ multipliers)
        else:
            wholes.append(repr(passage.source or passage.prompt).encode())
    return np.concatenate([*hashes, _hashed(wholes)])


def _hashed(contents: Iterable[bytes]) -> Array:
    digests = b"".join(hashlib.sha256(content).digest()[:8] for content in contents)
    return np.frombuffer(digests, np.uint64)
