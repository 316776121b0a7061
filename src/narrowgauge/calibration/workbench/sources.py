"""Opens a model as the quantizer's Source."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from narrowgauge import formats, runtimes
from narrowgauge.errors import ModelError, NarrowgaugeError, OptionError
from narrowgauge.execution.client import Client
from narrowgauge.execution.lending import with_lent_code
from narrowgauge.formats.detection import TITLES
from narrowgauge.formats.limits import reading
from narrowgauge.passes.rewrites import rewritten
from narrowgauge.quantize.network import QUANTIZED
from narrowgauge.quantize.source import FOLD_QUANTIZED_WEIGHTS, Source
from narrowgauge.runtimes.contract import LoadOptions
from narrowgauge.runtimes.failures import our_fault, reason


def open_source(
    model: Path,
    weights: Path | None,
    output_format: str,
    rewrites: Collection[str],
    only_these: bool = False,
    extensions: tuple[Path, ...] = (),
) -> Source:
    """Open a model and apply the platform's rewrites or, with `only_these`, just a Plan's."""
    format = formats.detect(model)
    if weights is not None and format != "openvino":
        raise OptionError(f"Only OpenVINO IR takes --weights, and {model} is not. Leave it out.")
    with reading(model), _preparing(model, format, weights, extensions):
        source = _opened(model, weights, format, output_format, rewrites, only_these, extensions)
        _refuse_quantized(source, model)
        return rewritten(source, rewrites)


def _refuse_quantized(source: Source, model: Path) -> None:
    layers = source.network.layers
    has_more = any(layer.weights for layer in layers) or FOLD_QUANTIZED_WEIGHTS in source.rewrites
    if not has_more and any(layer.obstacle == QUANTIZED for layer in layers):
        raise ModelError(
            f"{model} is already quantized: none of its weights are left in float. "
            "Calibrate the float model that it was made from."
        )


def _opened(
    model: Path,
    weights: Path | None,
    format: str,
    output_format: str,
    rewrites: Collection[str],
    only_these: bool,
    extensions: tuple[Path, ...],
) -> Source:
    if format == output_format == "openvino":
        from narrowgauge.formats.openvino.document import load_document
        from narrowgauge.formats.openvino.quantizing.source import IrSource

        return IrSource(load_document(model, weights), rewrites)
    if (format, output_format) == ("onnx", "openvino"):
        return _onnx_as_ir(model, rewrites, extensions)
    if format == output_format == "onnx":
        from narrowgauge.formats.onnx.quantizing.source import OnnxSource

        return OnnxSource(model, rewrites, only_these)
    if format == output_format and format in ("tflite", "circle"):
        from narrowgauge.formats.tflite.quantizing.source import TfliteSource

        return TfliteSource(model, rewrites, only_these)
    raise OptionError(
        f"{model.name} is {TITLES[format]}, which cannot be calibrated into {output_format}. "
        "Give the output the model's own suffix."
    )


@contextmanager
def _preparing(
    model: Path, format: str, weights: Path | None, extensions: tuple[Path, ...]
) -> Iterator[None]:
    """Tell a damaged file from a fault in our rewrites, by asking the runtime to load it."""
    try:
        yield
    except (NarrowgaugeError, OSError, MemoryError):
        raise
    except Exception as cause:
        if not _loads(model, format, LoadOptions(weights=weights, extensions=extensions)):
            raise
        what = f"making it failed ({type(cause).__name__}: {reason(cause)})."
        raise our_fault(model, "prepared copy", what) from cause


def _loads(model: Path, format: str, options: LoadOptions) -> bool:
    """Say whether a runtime loads the model, in a subprocess, since a damaged file can crash it."""
    runtime = next(name for name, entry in runtimes.RUNTIMES.items() if format in entry.formats)
    if not runtimes.installed(runtime):
        return False
    with closing(Client(runtime, isolated=True)) as client:
        try:
            client.load(client.session(model, with_lent_code(format, options), trusted=True))
        except NarrowgaugeError:
            return False
    return True


def _onnx_as_ir(model: Path, rewrites: Collection[str], extensions: tuple[Path, ...]) -> Source:
    runtimes.get("openvino")  # names the install command, if it is missing
    from narrowgauge.formats.openvino.quantizing.source import IrSource

    def convert(output: Path) -> tuple[dict[str, str], tuple[Path, ...]]:
        # This runs in a process that then ends, since both readers keep much of the memory they
        # take.
        with closing(Client("openvino", isolated=True)) as client:
            return client.call(write_as_ir, model, extensions, output)

    return IrSource.converted(convert, rewrites)


def write_as_ir(
    model: Path, extensions: tuple[Path, ...], output: Path
) -> tuple[dict[str, str], tuple[Path, ...]]:
    """Convert ONNX to IR. Return the operator behind each ONNX name, and the ONNX model's files."""
    from narrowgauge.formats.onnx.read import graph_of, load_model
    from narrowgauge.formats.onnx.weights import external_files
    from narrowgauge.runtimes.openvino.adapter import write_ir

    with reading(model):
        graph = graph_of(loaded := load_model(model))
        origins = {
            graph.tensors[index].tensor_name: operator.name
            for operator in graph.operators
            for index in operator.outputs
            if index >= 0
        } | {operator.name: operator.name for operator in graph.operators}
        files = (model, *sorted(map(Path, external_files(loaded))))
    write_ir(model, extensions, output)
    return origins, files
