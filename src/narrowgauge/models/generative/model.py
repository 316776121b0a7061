"""The Model that is a generative model's folder."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from narrowgauge.calibration.destination import Destination, Written, names_for, origin_of_applied
from narrowgauge.calibration.output_paths import folder_for
from narrowgauge.delivery import Delivery, Output
from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import Machine
from narrowgauge.formats.folder_source import FolderSource
from narrowgauge.generation.checkpoint import Checkpoint
from narrowgauge.generation.passage_runner import PassageRunner
from narrowgauge.measure.generation import DECODER
from narrowgauge.models.generative.pair import FolderPair
from narrowgauge.models.generative.runner import FolderRunner
from narrowgauge.models.generative.subject import FolderSubject
from narrowgauge.options.base import Options, flag_of
from narrowgauge.options.commands import ApplyOptions, CompareOptions
from narrowgauge.options.context import Context
from narrowgauge.options.groups import Data, ModelOptions
from narrowgauge.options.target import Target, choose_target
from narrowgauge.platforms.choice import HOST, WEB, platform_name
from narrowgauge.quantize.folder_plan import FolderPlan
from narrowgauge.quantize.plan import read_stored

if TYPE_CHECKING:
    from narrowgauge.benchmarking.subject import Conditions
    from narrowgauge.calibration.contract import Calibrator, Job
    from narrowgauge.execution.cluster import Cluster

_APPLICABLE = {
    *("model", "float_model", "other_model", "plan", "data", "validation"),
    *("tokenizer", "max_length", "text_column", "labels", "label_column", "preprocess", "metric"),
    *("prompt_length", "reply_length", "batch_size"),
    *("on", "runtime", "float_runtime", "device", "threads", "cpu_extension", "gpu_extension"),
    *("threshold", "objective", "strict", "search", "time_budget", "seed", "timing_iterations"),
    *("exclude", "exclude_types", "standard_operators", "allow", "platform"),
    *("run_dir", "run_dir_limit", "isolate", "candidate_timeout"),
    *("benchmark_iterations_count", "seconds", "requests", "latency_percentile", "profile"),
    *("output", "output_dir", "csv", "report", "samples", "report_samples"),
    *("force", "progress", "verbose"),
}
"""The options that a folder takes. A new one is refused until it is listed here."""


def refuse_file_options(options: Options) -> None:
    """Refuse an option that would be passed over, lest it seem to have been followed."""
    for name, value in options.given().items():
        if name == "platform" and platform_name(value) not in (HOST, WEB):
            raise OptionError(
                f"--platform {value} does not apply to a generative model's folder, which takes "
                "only host and web. Leave it out, or name one model file."
            )
        if name not in _APPLICABLE:
            raise OptionError(
                f"{flag_of(name)} does not apply to a generative model's folder. Leave it out, "
                "or name one model file."
            )


@dataclass(frozen=True)
class GenerativeFolder:
    """A decoder, or an encoder with a decoder, as Optimum exports them."""

    name: str
    source: FolderSource
    options: ModelOptions
    machine: Machine

    @property
    def format(self) -> str:
        return self.source.layout.format

    @cached_property
    def target(self) -> Target:
        decoder = self.source.root / self.source.layout.routes[0][DECODER]
        return choose_target(decoder, self.options, self.machine)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.name, self.source, self.options, self.target)

    def on(self, runtime: str | None, threads: int | None) -> Self:
        return replace(self, options=replace(self.options, runtime=runtime, threads=threads))

    @contextmanager
    def runner(
        self, data: Data | None, context: Context, cluster: "Cluster | None" = None
    ) -> Iterator[FolderRunner]:
        corpus, passages = (
            self.checkpoint.read(data),
            PassageRunner(self.checkpoint, context.progress),
        )
        with closing(self.target.client(isolated=False)) as client:
            yield FolderRunner(passages, self.checkpoint.load(client), corpus)

    @contextmanager
    def beside(
        self, other: Self, options: CompareOptions, context: Context
    ) -> Iterator[FolderPair]:
        with ExitStack() as stack:
            yield FolderPair(self.checkpoint, other.checkpoint, options, context.progress, stack)

    @contextmanager
    def calibrator(self, job: "Job") -> Iterator["Calibrator"]:
        from narrowgauge.calibration.generative.opening import open_calibrator  # slow to import

        with ExitStack() as stack:
            yield open_calibrator(job, self.checkpoint, stack)

    def subject(self, conditions: "Conditions") -> FolderSubject:
        return FolderSubject(self, conditions)

    def apply(self, plan: Path, options: ApplyOptions, delivery: Delivery) -> Written:
        source, stored = self.source, read_stored(FolderPlan, plan)
        if stored.folder_sha256 != source.sha256:  # a stored plan may cover one merged decoder
            source = FolderSource(source.root, source.layout.with_one_merged_decoder())
        if stored.folder_sha256 != source.sha256:
            raise OptionError(
                f"The plan {plan} was made for another model than {self.name}. "
                "Give the float folder that was calibrated, or calibrate this one."
            )
        delivery.protect([source.root, *source.model_files])
        path = folder_for(self.name, options.output, None)
        place = Output(path, origin_of_applied(source.sha256, plan, path), is_folder=True)
        renamed = names_for(stored.platform, source.parts)
        return Destination(delivery, place, source.companions(), renamed=renamed).write(
            partial(source.write, stored)
        )
