"""Runs a model on the user's data, under hints, and saves its outputs."""

from pathlib import Path

from narrowgauge import formats
from narrowgauge.benchmarking.hinting import context_of, deploy, insist
from narrowgauge.data.output_archive import OutputArchive
from narrowgauge.data.shapes import parse_shapes
from narrowgauge.delivery import Output
from narrowgauge.execution.timing_inputs import batches
from narrowgauge.files import locate
from narrowgauge.measure.inference import infer
from narrowgauge.options.benchmark import RunOptions
from narrowgauge.options.context import Context
from narrowgauge.options.machine import host_of
from narrowgauge.options.samples import open_samples
from narrowgauge.report.hints import Run, SavedOutput
from narrowgauge.scratch import scratch_folder


def run(options: RunOptions, context: Context) -> Run:
    """Run every sample under the hints, and save the outputs."""
    delivery, path = context.delivery, locate(options.model, "model")
    place, hints = delivery.reserve(Output(Path(options.output).expanduser())), context_of(options)
    graph = formats.load(path, options.weights)
    shapes = parse_shapes(options.shape, graph.inputs) or None
    with scratch_folder() as scratch:
        hinted = deploy(path, graph, hints, options, context.machine, scratch)
        session = hinted.load()
        archive, names = OutputArchive(scratch), []
        data, model = options.data, options.model
        with open_samples(data, graph.inputs, model, options, shapes, graph.outputs) as samples:
            delivery.protect(samples.files)
            kernels = (
                hinted.profile(batches(samples, graph.inputs)[0], runs=1)
                if hinted.has_hints
                else []
            )
            outcomes = hinted.outcomes(kernels)
            insist(outcomes, options.strict)
            with context.progress.step("Running", len(samples)) as advance:
                for sample, outputs in infer(
                    session, samples.read(range(len(samples))), options.batch_size
                ):
                    archive.add(outputs)
                    names.append(sample.name)
                    advance()
        written = {}
        saved = delivery.deliver(place, lambda file: written.update(archive.save(file))).path
    return Run(
        model=str(model),
        runtime=hinted.runtime.name,
        device=session.settings.device,
        output=str(saved),
        outputs=tuple(SavedOutput(name=k, type=v[0], shape=v[1]) for k, v in written.items()),
        samples=len(names),
        sample_names=tuple(names),
        hints=outcomes,
        on=host_of(hinted.machine),
    )
