"""A Worker on a device, as its client sees it. It outlasts crashes, dropped links and reboots.

Files and sessions that a request needs are put there first, so any request can be sent again.
"""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from narrowgauge.data.corpus import Recording
from narrowgauge.data.passages import ReadRecording
from narrowgauge.device import plain_data, store, wire
from narrowgauge.device.supervisor import ENDED, REPLY, REQUEST
from narrowgauge.errors import InternalError, ModelError, NarrowgaugeError, RuntimeLostError
from narrowgauge.execution.client import SessionNumber, WorkerSession
from narrowgauge.execution.process import crashed, hung
from narrowgauge.execution.remote.address import Address
from narrowgauge.execution.remote.callbacks import RECORDS, Callbacks
from narrowgauge.execution.remote.link import DroppedError, Link, LinkError, UnreachableError
from narrowgauge.execution.run_folder import key_of
from narrowgauge.execution.spreading import files_of
from narrowgauge.scratch import scratch_folder
from narrowgauge.terminal import printable

LASTING, FLEETING = 0, 1
"""The device's processes: the one that holds sessions, and one for a single call."""

SECONDS_TO_RETURN = 120.0
"""A lost device is waited for this long, which is enough for a board to start again."""
_SECONDS_TO_LOG_IN = 120.0
_DROPS_TO_BLAME, _MOST_DROPS = 3, 20
_FILE_PIECE = 2**22
_SECONDS_TO_TIDY = 10.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Made:
    """Stands for what the function gives on the device."""

    function: Callable[..., Any]
    arguments: Sequence[Any] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class _Session:
    """What it takes to restore a session on the device."""

    arguments: tuple[Any, ...]
    patience: float
    folders: frozenset[str]
    """The folders of its files, in the device's cache."""
    steps: list[Any] = field(default_factory=list)
    """The inputs since its state was last reset."""
    is_there: bool = True


class _NoRoomError(Exception):
    pass


class _RestartedError(Exception):
    """The process had ended before the request came."""


class RemoteWorker:
    """Sends requests to a device, and reconnects and restores whatever is lost."""

    def __init__(self, address: Address, cache_limit: int) -> None:
        self.address, self.seconds_to_return = address, SECONDS_TO_RETURN
        self.warnings: dict[str, str] = {}
        self._cache_limit = cache_limit
        self._link: Link | None = None
        self._was_connected = self._is_sending_files = False
        self._sessions: dict[int, _Session] = {}
        self._folders: set[str] = set()
        self._sent: dict[str, Path] = {}
        self._callbacks = Callbacks(self._as_file)
        self._stack = ExitStack()

    @property
    def system(self) -> Mapping[str, str]:
        return self._connected().system

    def call(
        self, method: str, arguments: tuple[Any, ...], patience: float, process: int = LASTING
    ) -> Any:
        """Call a method of the Worker. `patience` is the seconds that may pass in silence.

        Only a candidate, which has a time limit, can be blamed for a dropped link. For the float
        model, the run ends.
        """
        if method == "drop":
            return self._drop(*arguments)
        blame, drops = RuntimeLostError if patience < math.inf else LinkError, 0
        for _ in range(_MOST_DROPS):
            try:
                return self._attempt(method, arguments, patience, process)
            except _RestartedError:
                continue
            except _NoRoomError as cause:
                raise blame(f"Cannot store the model on {self.address}, {cause}") from None
            except DroppedError:
                self._warn("dropped", f"The link to {self.address} dropped, and is made anew.")
                if (drops := drops + (not self._is_sending_files)) == _DROPS_TO_BLAME:
                    raise blame(
                        f"The link to {self.address} dropped each time that this model ran. "
                        "It may take too much of the device's memory, or of its power."
                    ) from None
            finally:
                if process == FLEETING and self._link:
                    self._link.end_worker(process)
        raise LinkError(f"The link to {self.address} keeps dropping. Mend it, and run this again.")

    def close(self) -> None:
        """Leave the device with its cache within the limit, and with no process running."""
        with self._stack, suppress(DroppedError, NarrowgaugeError, _RestartedError):
            if self._link and self._sent:
                self._ask("call", (store.make_room, 0, self._cache_limit), _SECONDS_TO_TIDY)
        if self._link:
            self._link.close()
        self._link = None

    def _attempt(
        self, method: str, arguments: tuple[Any, ...], patience: float, process: int
    ) -> Any:
        self._folders, self._is_sending_files = set(), False
        if method == "load":
            self._sessions.pop(arguments[0], None)
        elif method == "resume":
            self._restore(arguments[0], replays=True)
        answer = self._ask(method, arguments, patience, process)
        if method == "load":
            self._sessions[arguments[0]] = _Session(arguments, patience, frozenset(self._folders))
        elif method in ("run", "resume"):
            session = self._sessions[arguments[0]]
            session.steps[None if method == "run" else len(session.steps) :] = [arguments[1]]
        return answer

    def _restore(self, number: int, replays: bool = False) -> None:
        """Load a session that was lost. With `replays`, bring its state back too."""
        session = self._sessions.get(number)
        if session and not session.is_there:
            self._ask("load", (int(number), *session.arguments[1:]), session.patience)
            for inputs in session.steps if replays else ():
                self._ask("resume", (int(number), inputs), session.patience)
            session.is_there = True

    def _drop(self, numbers: Sequence[int]) -> None:
        gone = [
            int(number)
            for number in numbers
            if number in self._sessions and self._sessions.pop(number).is_there
        ]
        with suppress(DroppedError, RuntimeLostError, _RestartedError):  # then they are gone too
            if gone and self._link:
                self._ask("drop", (gone,), math.inf)

    def _ask(
        self, method: str, arguments: tuple[Any, ...], patience: float, process: int = LASTING
    ) -> Any:
        """Send one request, and serve any callbacks until its answer comes."""
        take_apart = partial(self._take_apart, process)
        frame = REQUEST, wire.packed((method, arguments), take_apart)
        while True:
            kind, message = self._exchange(*frame, patience, process)
            if kind != REQUEST:
                break
            with self._whole_or_lost():
                frame = REPLY, wire.packed(self._served(*message), take_apart)
        answer, disturbances = message
        for word, evidence in disturbances:
            text = (
                f"{self.address} was {word} during timing: {evidence}. Its times are less certain."
            )
            self._warn(word, text)
        if isinstance(answer, InternalError):
            answer.args = (f"On {self.address}: {answer}",)
        if isinstance(answer, NarrowgaugeError):
            raise answer
        return answer

    def _exchange(
        self, kind: int, pieces: Sequence[memoryview], patience: float, process: int
    ) -> tuple[int, Any]:
        link = self._connected()
        with self._whole_or_lost():
            kind, payload = link.exchange(kind, process, pieces, patience)
            try:
                first, second = (
                    json.loads(payload) if kind == ENDED else wire.unpacked(payload, self._resolve)
                )
            except plain_data.MALFORMED as cause:
                raise LinkError(
                    f"{self.address} sent something other than an answer ({cause!r}). Check what "
                    "its shell and its Python print."
                ) from cause
        if kind != ENDED:
            return kind, (first, second)
        if process == LASTING:
            self._lose_sessions()
        if first == "idle":
            raise _RestartedError
        runtime = f"The runtime on {self.address}"
        said = link.last_words() if second > 0 else ""
        raise hung(runtime, patience) if first == "hung" else crashed(runtime, second, said)

    @contextmanager
    def _whole_or_lost(self) -> Iterator[None]:
        """Drop the link after any failure, since half a message may be on its way."""
        try:
            yield
        except BaseException:
            if self._link:
                self._link.close(gently=False)
            self._link = None
            self._lose_sessions()
            raise

    def _lose_sessions(self) -> None:
        for session in self._sessions.values():
            session.is_there = False

    def _served(self, name: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return self._callbacks.call(name, arguments)
        except Exception as cause:  # the adapter there says what it was doing
            return cause if type(cause) is ModelError else ModelError(f"{name} failed: {cause!r}.")

    def _resolve(self, name: str) -> Callable[..., Any]:
        return self._sent.__getitem__ if name == "path" else RECORDS[name]

    def _take_apart(self, process: int, value: Any) -> tuple[str, Sequence[Any]]:
        """Encode a value for the device, first sending any file or session that it names."""
        if isinstance(value, WorkerSession):
            self._restore(value.number)
            return "session", [int(value.number)]
        if isinstance(value, SessionNumber):
            self._restore(value)
            return "number", [int(value)]
        if isinstance(value, Path):
            return "path", [self._placed(value, process)]
        if isinstance(value, Made):
            return "made", plain_data.parts_of(value)
        if callable(value) and (callback := self._callbacks.name_of(value)):
            return "callback", [callback]
        if hasattr(value, "__qualname__"):
            return "function", [wire.name_of(value)]
        return wire.common_parts(ReadRecording(value.read()) if type(value) is Recording else value)

    def _placed(self, model: Path, process: int) -> str:
        """Send a model with the files that it needs, and return its path on the device."""
        files = files_of(model)
        manifest = {name: (store.sha256(file), file.stat().st_size) for name, file in files.items()}
        self._folders.add(key := str(key_of(manifest)))
        kept = [
            *self._folders,
            *(held for session in self._sessions.values() for held in session.folders),
        ]

        def call(*arguments: Any) -> Any:
            return self._ask("call", arguments, math.inf, process)

        self._is_sending_files = True
        for _ in range(3):  # what was taken up may turn out to be damaged
            folder, wanted, obstacle = call(store.prepare, key, manifest, self._cache_limit, kept)
            for name, offset, data in _pieces(files, wanted):
                if obstacle := call(store.write, key, name, offset, data):
                    break
            if obstacle or not wanted:
                break
        self._is_sending_files = False
        if obstacle or wanted:
            raise _NoRoomError(
                f"in {folder.rpartition('/')[0]}: {obstacle or 'it arrives damaged'}. "
                "Free some space, or set XDG_CACHE_HOME there."
            )
        self._sent[path := f"{folder}/{model.name}"] = model
        return path

    def _as_file(self, content: bytes) -> Made:
        self._stack.close()  # the one before has been read
        file = self._stack.enter_context(scratch_folder()) / "model"
        file.write_bytes(content)
        return Made(store.content, [file])

    def _connected(self) -> Link:
        if self._link is None and not self._was_connected:
            self._link, self._was_connected = Link(self.address, _SECONDS_TO_LOG_IN), True
        deadline, pause = time.monotonic() + self.seconds_to_return, 0.25
        while self._link is None:
            try:
                self._link = Link(self.address, max(deadline - time.monotonic(), 10))
            except UnreachableError as cause:
                if time.monotonic() + pause > deadline:
                    raise LinkError(
                        f"The link was lost, and stayed down for {self.seconds_to_return:g} s. "
                        f"{cause} Then run the same command again: calibrate resumes."
                    ) from None
                time.sleep(pause)
                pause = min(2 * pause, 5)
        return self._link

    def _warn(self, kind: str, text: str) -> None:
        """Log a warning, once for each kind."""
        if kind not in self.warnings:
            self.warnings[kind] = printable(text)
            _log.warning("%s", self.warnings[kind])


def _pieces(
    files: Mapping[str, Path], wanted: Mapping[str, int]
) -> Iterator[tuple[str, int, bytes]]:
    for name, start in wanted.items():
        with files[name].open("rb") as file:
            file.seek(start)
            for offset in range(start, files[name].stat().st_size or 1, _FILE_PIECE):
                yield name, offset, file.read(_FILE_PIECE)
