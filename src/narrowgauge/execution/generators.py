"""A generative model's sessions in a worker, where whole passages and requests are run."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import TypeVar

from narrowgauge.data.decoding import Decoding
from narrowgauge.device.requests import with_generators
from narrowgauge.execution.client import Client
from narrowgauge.measure.generation import DECODER, ENCODER
from narrowgauge.runtimes.contract import LoadOptions, Settings

T = TypeVar("T")


class WorkerGenerator:
    """A generative model in a worker, whose files are loaded when they are needed."""

    def __init__(
        self,
        client: Client,
        folder: Path,
        route: Mapping[str, str],
        options: LoadOptions,
        decoding: Decoding,
        trusted: bool = False,
    ) -> None:
        self.client, self.folder, self.decoding = client, folder, decoding
        self.sessions = {
            role: client.session(folder / name, options, trusted) for role, name in route.items()
        }

    @property
    def settings(self) -> Settings:
        return self.sessions[DECODER].settings

    def on_one_thread(self) -> "WorkerGenerator":
        """Return the same model, to be loaded with a single thread."""
        single = copy(self)
        single.sessions = {role: own.on_one_thread() for role, own in self.sessions.items()}
        return single

    def with_encoder(self, file: Path) -> "WorkerGenerator":
        """Return a model with another encoder, which shares this one's loaded decoder."""
        other, own = copy(self), self.sessions[ENCODER]
        other.sessions = {**self.sessions, ENCODER: self.client.session(file, own.options)}
        return other

    def unload(self) -> None:
        for session in self.sessions.values():
            self.client.unload(session)


def generate(
    work: Callable[..., T], models: Sequence[WorkerGenerator], *arguments: object, more: float = 0
) -> T:
    """Call `work(generators, *arguments)` in the worker that holds all these models."""
    sessions = [session for model in models for session in model.sessions.values()]
    makeup = [(list(model.sessions), model.decoding) for model in models]
    result: T = models[0].client.together(
        sessions, with_generators, makeup, work, *arguments, more=more
    )
    return result
