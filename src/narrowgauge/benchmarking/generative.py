"""Timing the folders of generative models: whole requests, the first token, and the rest."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowgauge import runtimes
from narrowgauge.benchmarking.cold_start import cold_start
from narrowgauge.benchmarking.subject import latency_of, precision_of, speedup_of
from narrowgauge.data.decoding import Decoding
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.generation import (
    DECODER,
    Generator,
    Phases,
    TimedRequest,
    answer_timed,
    batch_of,
)
from narrowgauge.measure.timing import Timings
from narrowgauge.options.folders import GenerativeModel
from narrowgauge.report.benchmark import LayerTime, TimedModel
from narrowgauge.runtimes.contract import Kernel, LoadOptions, Runtime, Session


@dataclass(frozen=True)
class _Deployment:
    """What a fresh process needs to give a first token."""

    runtime: str
    files: Mapping[str, Path]
    options: LoadOptions
    decoding: Decoding
    request: TimedRequest

    def sessions(self, runtime: Runtime) -> dict[str, Session]:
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


def _first_inputs(generator: Generator, request: TimedRequest) -> dict[str, Array]:
    """The decoder's, for one token."""
    generator.start(batch_of(request.prompt[:1]), generator.encode(request.source))
    return generator.fed


class FolderSubject:
    """A folder that is loaded, and has run once."""

    def __init__(self, model: GenerativeModel, request: TimedRequest) -> None:
        source, self.model, self.request = model.source, model, request
        files = {role: source.root / name for role, name in source.layout.routes[0].items()}
        deployment = _Deployment(model.runtime.name, files, model.options, model.decoding, request)
        sessions = deployment.sessions(model.runtime)
        self.generator = model.machine.make(Generator, sessions, model.decoding)
        self._settings = sessions[DECODER].settings
        fed = model.machine.call(_first_inputs, self.generator, request)
        self._kernels: Sequence[Kernel] = ()
        with suppress(ModelError):  # a model that cannot be profiled may still run
            self._kernels = model.runtime.profile(files[DECODER], model.options, fed)
        self._cold = cold_start(model.machine, deployment, model.name, {})

    def row(
        self, name: str, timings: Timings, percentile: float | None, profile: bool
    ) -> TimedModel:
        timing, request, runtime = timings[name], self.request, self.model.runtime
        phases = Phases(*timing.phases)
        (load, first, memory), baseline = self._cold, next(iter(timings))
        source = {} if request.source is None else {"encoder": request.source.shape}
        return TimedModel(
            name=name,
            model=self.model.name,
            runtime=runtime.name,
            runtime_version=runtime.version,
            device=self._settings.device,
            threads=self._settings.threads,
            streams=self._settings.streams,
            precision=precision_of(self._kernels),
            inputs="generated" if self.model.given.get("data") is None else "real",
            shapes={
                **source,
                "prompt": (1, len(request.prompt)),
                "reply": (1, request.reply_length),
            },
            batch=1,
            load_ms=load,
            first_inference_ms=first,
            peak_memory_mb=memory,
            warm_up_runs=timing.warm_up.runs,
            steady=timing.warm_up.steady,
            iterations=len(timing.runs),
            latency_ms=latency_of(timing, percentile),
            requests=1,
            throughput=1000 / timing.mean_ms,
            first_token_ms=phases.first_token,
            tokens_per_second=phases.tokens_per_second,
            speedup=None if name == baseline else speedup_of(timings.ratio(name, baseline)),
            baseline=None if name == baseline else baseline,
            default_precision=None,
            hints=(),
            profile=tuple(LayerTime(**vars(each)) for each in self._kernels if profile),
        )


def timed_requests(models: Sequence[GenerativeModel], data: Any) -> list[TimedRequest]:
    """For each model, one of the same lengths. Its tokens are the model's own."""
    requests = [
        each.timed_request(each.read(data).passages if data is not None else ()) for each in models
    ]
    if len({(each.prompt_length, each.reply_length) for each in requests}) > 1:
        raise OptionError(
            "These models have room for different requests. Give one that suits them all with "
            "--prompt-length and --reply-length, or time them one by one."
        )
    return requests
