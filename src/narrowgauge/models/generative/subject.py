"""A generative model in a benchmark: timed by whole requests, the first token, and the rest."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from narrowgauge.benchmarking.subject import Conditions
from narrowgauge.data.shapes import Shapes
from narrowgauge.device.requests import FolderDeployment, first_decoder_inputs
from narrowgauge.device.worker import return_freed_memory
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.measure.generation import DECODER, Generator, Phases, time_requests
from narrowgauge.measure.timing import TimingMethod, Timings
from narrowgauge.runtimes.contract import Kernel, Session

if TYPE_CHECKING:
    from narrowgauge.models.generative.model import GenerativeFolder


class FolderSubject:
    """The Subject of a generative model."""

    work_varies = False

    batch = 1

    def __init__(self, model: "GenerativeFolder", conditions: Conditions) -> None:
        checkpoint, data = model.checkpoint, conditions.options.data
        machine, load_options = model.machine, model.target.load_options
        self.model, self.short_name, self.runtime = model, model.name, model.target.runtime
        if conditions.requests > 1 or conditions.hints.streams:
            raise OptionError(
                "A generative model's folder is timed one request at a time. Leave out "
                "--requests, --streams and --objective."
            )
        self.has_real_inputs = data is not None
        passages = () if data is None else checkpoint.read(data).passages
        self._request = request = checkpoint.timed_request(passages)
        self.shapes: Shapes = {
            **({} if request.source is None else {"encoder": request.source.shape}),
            "prompt": (1, len(request.prompt)),
            "reply": (1, request.reply_length),
        }
        route = model.source.layout.routes[0]
        files = {role: model.source.root / name for role, name in route.items()}
        deployment = FolderDeployment(
            self.runtime.name, files, load_options, checkpoint.decoding, request
        )

        def generator_of(sessions: Mapping[str, Session]) -> Generator:
            return machine.make(Generator, sessions, checkpoint.decoding)

        # Each of these steps loads the model, so each one's copy is gone before the next.
        self.cold_start = machine.cold_start(deployment, model.name, {})
        inputs = machine.call(
            first_decoder_inputs, generator_of(deployment.sessions(self.runtime)), request
        )
        return_freed_memory()
        self.kernels: Sequence[Kernel] = ()
        with suppress(ModelError):  # a model that cannot be profiled may still run
            self.kernels = self.runtime.profile(files[DECODER], load_options, inputs)
        return_freed_memory()
        sessions = deployment.sessions(self.runtime)
        self._generator, self.settings = generator_of(sessions), sessions[DECODER].settings
        self.device = self.settings.device

    def time_in_turns(
        self, subjects: Mapping[str, Self], seconds_each: float, iterations: int | None
    ) -> Timings:
        requests = [subject._request for subject in subjects.values()]
        if len({(request.prompt_length, request.reply_length) for request in requests}) > 1:
            raise OptionError(
                "These models have room for different requests. Give one that suits them all with "
                "--prompt-length and --reply-length, or time them one by one."
            )
        generators = [subject._generator for subject in subjects.values()]
        method = TimingMethod(seconds_each * len(subjects), iterations)
        return self.model.machine.call(time_requests, generators, list(subjects), requests, method)

    def own_figures(self, name: str, timings: Timings) -> dict[str, Any]:
        phases = Phases(*timings[name].phases)
        return {
            "requests": 1,
            "throughput": 1000 / timings[name].mean_ms,
            "first_token_ms": phases.first_token,
            "tokens_per_second": phases.tokens_per_second,
            "default_precision": None,
            "hints": (),
        }
