"""A generative model's sessions, put together where they are loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from narrowgauge import runtimes
from narrowgauge.data.decoding import Decoding
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.generation import Generator, Phases, TimedRequest, answer_timed, batch_of
from narrowgauge.runtimes.contract import LoadOptions, Runtime, Session

Result = TypeVar("Result")


def with_generators(
    sessions: Sequence[Session],
    models: Sequence[tuple[Sequence[str], Decoding]],
    work: Callable[..., Result],
    *arguments: Any,
) -> Result:
    """Call `work` with a Generator for each model, which takes a session for each of its roles."""
    unused = iter(sessions)
    generators = [
        Generator({role: next(unused) for role in roles}, decoding) for roles, decoding in models
    ]
    return work(generators, *arguments)


def first_decoder_inputs(generator: Generator, request: TimedRequest) -> dict[str, Array]:
    """Return what the decoder is fed for the first token of the request's prompt."""
    generator.start(batch_of(request.prompt[:1]), generator.encode(request.source))
    return generator.fed


@dataclass(frozen=True)
class FolderDeployment:
    """What a fresh process needs to give a first token."""

    runtime: str
    files: Mapping[str, Path]
    options: LoadOptions
    decoding: Decoding
    request: TimedRequest

    def sessions(self, runtime: Runtime) -> dict[str, Session]:
        """Load each file, and return the sessions by role."""
        return {role: runtime.load(file, self.options) for role, file in self.files.items()}

    def load(self) -> "_FirstToken":
        generator = Generator(self.sessions(runtimes.get(self.runtime)), self.decoding)
        return _FirstToken(generator, self.request._replace(reply_length=1))


@dataclass(frozen=True)
class _FirstToken:
    generator: Generator
    request: TimedRequest

    def run(self, inputs: Mapping[str, Array]) -> Phases:
        return answer_timed(self.generator, self.request)
