"""`run`: execute a model on the user's data, under hints, and save its outputs."""

from pathlib import Path
from typing import Unpack

from narrowgauge import formats
from narrowgauge.benchmarking.hinting import Hints, context_of, deploy, insist
from narrowgauge.data.output_archive import OutputArchive
from narrowgauge.data.shapes import ShapeSpec, parse_shapes
from narrowgauge.delivery import Delivery, Output
from narrowgauge.errors import OptionError
from narrowgauge.execution.timing_inputs import batches
from narrowgauge.files import PathLike, locate, scratch_folder
from narrowgauge.measure.inference import infer
from narrowgauge.options.declared import (
    DataOptions,
    RuntimeOptions,
    picked,
    positive,
    refuse_unknown,
)
from narrowgauge.options.machine import host_of, opens_machine
from narrowgauge.options.samples import Data, open_samples
from narrowgauge.progress import Progress
from narrowgauge.report.hints import Run, SavedOutput


class RunOptions(RuntimeOptions, DataOptions, total=False):
    pass


@opens_machine
def run(
    model: PathLike,
    data: Data,
    output: PathLike,
    *,
    hints: Hints | None = None,
    target: str | None = None,
    convolution_method: str | None = None,
    strict: bool = False,
    shape: ShapeSpec | None = None,
    batch_size: int = 1,
    force: bool = False,
    progress: str | bool | None = None,
    **options: Unpack[RunOptions],
) -> Run:
    """Run every sample, and save each output under its name with the samples on the first axis."""
    delivery = Delivery.for_command(locals())
    refuse_unknown("run", options, RunOptions)
    shown, path, saved = Progress(progress), locate(model, "model"), Path(output).expanduser()
    if saved.suffix.lower() != ".npz":
        raise OptionError(f"The outputs are saved as NumPy arrays. End {saved.name} in .npz.")
    place = delivery.reserve(Output(saved))
    batch_size = positive(batch_size, "--batch-size")
    context = context_of(hints, target, convolution_method)
    graph = formats.load(path, options.get("weights"))
    shapes = parse_shapes(shape, graph.inputs) or None
    with scratch_folder() as scratch:
        hinted = deploy(path, graph, context, picked(RuntimeOptions, options), scratch)
        session = hinted.load()
        archive, names = OutputArchive(scratch), []
        reading = picked(DataOptions, options)
        with open_samples(data, graph.inputs, model, shapes, graph.outputs, **reading) as samples:
            delivery.protect(samples.files)
            kernels = (
                hinted.profile(batches(samples, graph.inputs)[0], runs=1)
                if hinted.has_hints
                else []
            )
            outcomes = hinted.outcomes(kernels)
            insist(outcomes, strict)
            with shown.step("Running", len(samples)) as advance:
                for sample, outputs in infer(
                    session, samples.read(range(len(samples))), batch_size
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
