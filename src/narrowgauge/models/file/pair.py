"""Two versions of a model file, compared as a whole and layer by layer."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from narrowgauge.comparison import diagnosis, scoring
from narrowgauge.comparison.layer_study import LAYER_SAMPLES, LayerStudy, study_layers
from narrowgauge.comparison.ports import AlignedModel
from narrowgauge.comparison.sides import Side
from narrowgauge.comparison.times import conversion_ms, timed_side_by_side
from narrowgauge.data.samples import Sample, spread_positions
from narrowgauge.data.shapes import parse_shapes
from narrowgauge.data.streams import is_reset, refuse_blank_state, state_ports
from narrowgauge.execution.timing_inputs import feeds_to_time, inputs_to_time, work_depends_on_data
from narrowgauge.invocation import flags_of
from narrowgauge.measure.checks import Check
from narrowgauge.measure.inference import infer
from narrowgauge.measure.open_axes import Batching, batch_notes, longest_sample, timed_batch
from narrowgauge.measure.probes import MOST_SAMPLES, Probes, tolerance_of
from narrowgauge.measure.scores import Scores
from narrowgauge.measure.timing import Timing, Timings
from narrowgauge.models.contract import FLOAT, OTHER, Details
from narrowgauge.options.commands import CompareOptions
from narrowgauge.options.context import Context
from narrowgauge.options.groups import ModelOptions
from narrowgauge.options.metrics import PREVIEW, open_gate
from narrowgauge.options.samples import open_samples
from narrowgauge.options.target import reads, runtimes_for
from narrowgauge.report.comparison import ComparedModel
from narrowgauge.report.gallery import GalleryCollector
from narrowgauge.report.layers import Evidence, by_own_error
from narrowgauge.runtimes.contract import NOISE_OPERATORS, Kernel
from narrowgauge.runtimes.devices import emulation_note, is_emulated
from narrowgauge.scratch import scratch_folder

if TYPE_CHECKING:
    from narrowgauge.models.file.model import ModelFile

_WORST_LISTED = 10
_ROUNDED = (
    "The CPU computes float16 in float32, so the model was also scored with each result rounded "
    "to float16, as on a GPU. The figures are for the worse of the two."
)


class FilePair:
    """The Pair of two model files. The stack closes their samples."""

    def __init__(
        self,
        float_model: "ModelFile",
        other_model: "ModelFile",
        options: CompareOptions,
        context: Context,
        stack: ExitStack,
    ) -> None:
        self._options, self._progress, self._format = options, context.progress, float_model.format
        self._float, self._other = (
            Side(model.name, model.path, model.target) for model in (float_model, other_model)
        )
        parts = self._float.cutter.graph.subgraphs
        operator_types = {operator.type for part in parts for operator in part.operators}
        for side in (self._float, self._other):
            side.target = side.target.with_same_noise(operator_types)
        session, name = self._float.session, float_model.name
        shapes = parse_shapes(options.shape, session.inputs)
        assert options.data is not None
        self._samples = samples = stack.enter_context(
            open_samples(options.data, session.inputs, name, options, shapes, session.outputs)
        )
        context.delivery.protect(samples.files)
        self._example = inputs_to_time(session, samples, {})
        self._in_f32 = self._aligned = AlignedModel(session, self._other.session, self._example)
        self._as_deployed = self._other
        if other_model.target.has_narrower_default:
            self._as_deployed = replace(
                self._other, target=self._other.target.at_default_precision()
            )
            self._aligned = AlignedModel(session, self._as_deployed.session, self._example)
        self._as_on_a_gpu = self._with_float16_rounding(other_model, stack)
        preview = list(infer(session, samples.read(spread_positions(len(samples), PREVIEW))))
        self.gate = open_gate(samples, preview, name, options)
        self.has_threshold = self.gate.has_threshold(options.threshold)
        self._gallery = None
        if context.report and context.report.shows_samples:
            self._gallery = GalleryCollector(samples, name, preview, self.gate.metrics)
        varies = work_depends_on_data(operator_types)
        keeps_padding = options.max_length is not None
        self._feeds = feeds_to_time(session, samples, shapes, None, keeps_padding, varies)
        self._timed = self._feeds[len(self._feeds) // 2]
        previewed = [sample for sample, _ in preview]
        self._batching = Batching.of(
            session, previewed, options.batch_size, timed_batch(self._timed)
        )
        self._probes = self._probes_from(previewed)
        self._passes: list[tuple[Scores, int]] = []
        """Each way of running the other model, by its scores and its batch size."""

    def scores(self) -> list[Scores]:
        samples, self._batch_sizes = self._samples, self._batching.sizes_for(self._aligned)
        ways = [(self._aligned, size) for size in self._batch_sizes or [1]]
        if self._aligned is not self._in_f32:  # as on a CPU without the narrower type
            ways.insert(0, (self._in_f32, ways[-1][1]))
        if self._as_on_a_gpu:
            ways.insert(0, (self._as_on_a_gpu, ways[-1][1]))
        for model, size in ways:
            everything = samples.read(range(len(samples)))
            results = scoring.paired(self._float.session, model, everything, size)
            gallery = self._gallery if (model, size) == ways[-1] else None
            with self._progress.step("Scoring both models", len(samples)) as advance:
                scores = scoring.scored(self.gate, samples.groups(), results, gallery, advance)
            self._passes.append((scores, size))
        return [scores for scores, _ in self._passes]

    def checks(self) -> list[Check]:
        return self._probes.checks(lambda: self._aligned)

    def timings(self) -> Timings:
        return timed_side_by_side(self._float, self._as_deployed, self._aligned, self._feeds)

    def details(self, worst: Scores, timings: Timings, has_lost: bool) -> Details:
        chosen = spread_positions(len(self._samples), self._options.layer_samples or LAYER_SAMPLES)
        study = study_layers(
            self._float,
            self._other,
            self._in_f32,
            self._example,
            self._timed,
            self._samples,
            chosen,
            self.gate.error,
            self._progress,
        )
        is_faster = timings.ratio(OTHER, FLOAT).faster
        findings = [
            *diagnosis.accuracy_findings(study.layers, has_lost),
            *diagnosis.speed_findings(study, is_faster),
        ]
        findings.sort(key=lambda finding: finding.kind == "sound")
        is_good = is_faster and not has_lost and all(f.kind == "sound" for f in findings)
        worst_size = next(size for scores, size in self._passes if scores is worst)
        latencies = {"Float": timings[FLOAT].runs, self._other.path.name: timings[OTHER].runs}
        galleries = [self._gallery.changes()] if self._gallery else []
        return Details(
            _described(self._float, timings[FLOAT], study.float_kernels),
            _described(self._other, timings[OTHER], study.kernels),
            (*self._batching.holds_for(self._batch_sizes), *self._probes.holds_for),
            {
                "layers": study.layers,
                "worst_layers": [layer.name for layer in by_own_error(study.layers)][
                    :_WORST_LISTED
                ],
                "unmatched": study.unmatched,
                "diagnosis": findings,
                "next_command": self._benchmark_command() if is_good else self._calibrate_command(),
                "layer_samples": len(chosen),
            },
            (*batch_notes(self._batch_sizes, worst_size), *_notes(study), *self._notes()),
            Evidence(study.layers, study.histograms, findings, latencies, galleries),
        )

    def _with_float16_rounding(self, model: "ModelFile", stack: ExitStack) -> AlignedModel | None:
        """Load a float16 model so that it overflows as on a GPU, which the CPU provider hides."""
        target = self._other.target
        is_widened = (target.runtime.name, target.load_options.device) == ("onnxruntime", "cpu")
        tensors = self._other.cutter.graph.main.tensors if is_widened else ()
        if not any(tensor.dtype == "float16" for tensor in tensors):
            return None
        from narrowgauge.formats.onnx.exact_float16 import write_rounded

        write_rounded(model.path, copy := stack.enter_context(scratch_folder()) / model.path.name)
        rounded = Side(model.name, copy, target)
        return AlignedModel(self._float.session, rounded.session, self._example)

    def _notes(self) -> Iterator[str]:
        if self._as_on_a_gpu:
            yield _ROUNDED
        target = self._other.target
        if is_emulated(target.runtime, target.load_options.device):
            yield emulation_note(target.load_options.device)

    def _probes_from(self, previewed: Sequence[Sample]) -> Probes:
        session, samples = self._float.session, self._samples
        longest = longest_sample(session.inputs, samples)
        probes = Probes(
            session,
            previewed[:MOST_SAMPLES],
            self.gate.error,
            tolerance_of(self.gate, self.gate.limits(self._options.threshold)),
            previewed[0] if longest is None else samples.load(longest),
            self._uncarried_state(previewed),
        )
        if probes.state and not probes.carries_state and self.has_threshold:
            refuse_blank_state(probes.state, previewed)
        return probes

    def _uncarried_state(self, samples: Sequence[Sample]) -> Mapping[str, str] | None:
        """Return the state's ports: none for variables, and None if nothing is left to carry."""
        if is_reset(self._options.state) or samples[0].stream:
            return None
        session, main = self._float.session, self._float.cutter.graph.main
        ports = state_ports(session.inputs, session.outputs, samples)
        has_variables = any(tensor.is_variable for tensor in main.tensors) or any(
            operator.is_stateful and operator.type not in NOISE_OPERATORS
            for operator in main.operators
        )
        return ports if ports or has_variables else None

    def _benchmark_command(self) -> str:
        given = self._options.given()
        shared = {key: given.get(key) for key in ("runtime", "device", "threads", "shape", "on")}
        models = self._float.name, self._other.name
        return shlex.join(["narrowgauge", "benchmark", *models, *flags_of(shared)])

    def _calibrate_command(self) -> str:
        options, runtime = self._options, self._other.target.runtime.name
        is_another = reads(runtime, self._format) and runtime != runtimes_for(self._format)[0]
        flags = {
            "data": options.data if isinstance(options.data, str | os.PathLike) else "PATH",
            **ModelOptions.among(options).given(),
            "shape": options.shape,
            "batch_size": options.batch_size,
            "threshold": options.threshold,
            "runtime": runtime if is_another else None,
        }
        return shlex.join(["narrowgauge", "calibrate", self._float.name, *flags_of(flags)])


def _described(side: Side, timing: Timing, kernels: Sequence[Kernel]) -> ComparedModel:
    return ComparedModel(
        model=side.name,
        runtime=side.target.runtime.name,
        runtime_version=side.target.runtime.version,
        device=side.session.settings.device,
        threads=side.session.settings.threads,
        size=side.size,
        latency_ms=timing.median_ms,
        conversion_ms=conversion_ms(kernels),
        profiled_ms=sum(kernel.milliseconds for kernel in kernels),
    )


def _notes(study: LayerStudy) -> list[str]:
    notes = list(study.notes)
    if rescaled := sum(layer.rescaled for layer in study.layers):
        notes.append(
            f"In {rescaled} of the layers the channels are rescaled, and the next layers undo it. "
            "That is not counted as error."
        )
    return notes
