"""A row for each sample, saved in pieces as the rows come."""

from collections import deque
from typing import Any, Protocol


class Keeper(Protocol):
    @property
    def key(self) -> str | None:
        """None where it keeps nothing."""

    def within(self, *parts: Any) -> "Keeper": ...

    def get(self, kind: str) -> Any:
        """None where nothing is kept."""

    def put(self, kind: str, value: Any) -> None: ...


_PIECE = 32


class Trail:
    """Each piece is named after its first row, and so tells where the next one starts."""

    def __init__(self, keeper: Keeper, kind: str, batch_size: int) -> None:
        self._keeper, self._kind = keeper, kind
        self._piece = batch_size * -(-_PIECE // batch_size)  # a resumed run makes the same batches
        self._saved = 0
        self._ahead: deque[Any] = deque()
        self._fresh: list[Any] = []

    def recall(self) -> Any:
        """The next row, if an earlier run left it."""
        if not self._ahead and not self._fresh:
            self._ahead.extend(self._keeper.within(self._saved).get(self._kind) or ())
            self._saved += len(self._ahead)
        return self._ahead.popleft() if self._ahead else None

    def add(self, row: Any) -> None:
        if self._keeper.key is None:
            return
        if self._ahead:
            self._ahead.popleft()
            return
        self._fresh.append(row)
        if len(self._fresh) == self._piece:
            self.save()

    def save(self) -> None:
        if self._fresh:
            self._keeper.within(self._saved).put(self._kind, self._fresh)
            self._saved, self._fresh = self._saved + len(self._fresh), []
