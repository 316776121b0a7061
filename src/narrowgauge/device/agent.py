"""A worker process on a device. It does as its client says, and answers with data."""

import socket
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from narrowgauge import runtimes
from narrowgauge.device import wire
from narrowgauge.device.supervisor import ALIVE, HEADER, REPLY, REQUEST, read_exactly
from narrowgauge.device.worker import DONE, Worker, outcome
from narrowgauge.errors import ModelError
from narrowgauge.measure.timing import Timings

T = TypeVar("T")


class _Agent:
    """Serves one client's requests to a Worker, and makes the callbacks that they need."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._worker = Worker(partial(self.send, ALIVE, []))
        self._own: dict[str, Callable[..., Any]] = {
            "function": self.resolve,
            "callback": lambda name: partial(self._call_back, name),
            "made": called,
            "number": int,
            "path": Path,
            "session": self._worker.sessions.__getitem__,
        }

    def resolve(self, name: str) -> Callable[..., Any]:
        """Return the function or class that a name in a message stands for."""
        if name in self._own:
            return self._own[name]
        module, _, within = name.partition(":")
        return reduce(getattr, within.split("."), import_module(module))  # type: ignore[return-value]

    def until_reply(self) -> Any:
        """Answer requests, until the client replies to one of ours."""
        while True:
            kind, _, _, size = HEADER.unpack(read_exactly(self._link.recv, HEADER.size, int))
            payload = read_exactly(self._link.recv, size, int)
            if kind == REPLY:
                return wire.unpacked(payload, self.resolve)
            status, answer = outcome("The runtime", partial(self._answer, payload))
            self.send(REPLY, answer if status == DONE else _packed((answer, [])))

    def _answer(self, payload: bytes) -> list[memoryview]:
        method, arguments = wire.unpacked(payload, self.resolve)
        answer = getattr(self._worker, method)(*arguments)
        return _packed((answer, answer.disturbances if isinstance(answer, Timings) else []))

    def _call_back(self, name: str, *arguments: Any) -> Any:
        """Return what the callback of this name gives at the client."""
        self.send(REQUEST, _packed((name, arguments)))
        answer = self.until_reply()
        if isinstance(answer, ModelError):
            raise answer
        return answer

    def send(self, kind: int, pieces: Sequence[memoryview]) -> None:
        self._link.sendall(HEADER.pack(kind, 0, 0, sum(map(len, pieces))))
        for piece in pieces:
            self._link.sendall(piece)


def _packed(value: Any) -> list[memoryview]:
    def take_apart(part: Any) -> tuple[str, Sequence[Any]]:
        return ("path", [str(part)]) if isinstance(part, Path) else wire.common_parts(part)

    return wire.packed(value, take_apart)


def serve(link: socket.socket) -> None:
    """Answer the client's requests until the process is ended."""
    _Agent(link).until_reply()


def called(function: Callable[..., T], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> T:
    """Call a function with keywords, which a request cannot carry by itself."""
    return function(*arguments, **keywords)


def why_missing(runtime: str) -> str:
    """Say why a runtime cannot be imported, or return "" if it can."""
    try:
        import_module(f"{runtimes.__name__}.{runtime}")
    except Exception as cause:  # one that was built for another NumPy raises what it likes
        return f"{type(cause).__name__}: {cause}"
    return ""


def of_runtime(runtime: str, member: str, *arguments: Any) -> Any:
    """Return an adapter's attribute, or what its method gives, or None if it has neither."""
    attribute = getattr(runtimes.get(runtime), member, None)
    return attribute(*arguments) if callable(attribute) else attribute
