"""A `torch.nn.Module` as the model: exported by PyTorch itself, and checked against the module."""

import inspect
import io
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowgauge import runtimes
from narrowgauge.calibration.output_paths import output_for
from narrowgauge.data.shapes import ShapeSpec, parse_shapes
from narrowgauge.data.text_tables import TEXT_SUFFIXES
from narrowgauge.delivery import Origin, Output
from narrowgauge.errors import ModelError, NarrowgaugeError, OptionError
from narrowgauge.execution.lending import with_lent_code
from narrowgauge.files import sha256_of
from narrowgauge.graph.tensor import Array, Port
from narrowgauge.options.calibrate import CalibrateOptions
from narrowgauge.options.groups import DataOptions
from narrowgauge.options.samples import NUMPY_SUFFIXES, open_samples
from narrowgauge.runtimes.contract import LoadOptions

if TYPE_CHECKING:
    from narrowgauge.calibration.contract import Job

_RELATIVE_ERROR = 1e-3
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_FLOAT, _INTEGER = np.dtype("float32"), np.dtype("int64")


def is_module(model: object) -> bool:
    """Say whether it is a `torch.nn.Module`, without importing torch for anything else."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def exported(job: "Job") -> CalibrateOptions:
    """Export the job's module beside its output, and return the options for that file."""
    options, delivery = job.options, job.delivery
    format = "openvino" if options.runtime_name == "openvino" else "onnx"
    stem = Path(type(options.model).__name__)
    output = output_for(stem, format, options.output, options.output_dir)
    export = output.with_suffix(".float.onnx")

    def deliver(write: Callable[[Path], None]) -> None:
        def write_and_check(draft: Path) -> None:
            """Write the export, unless the output beside it stands for another module."""
            write(draft)
            files = sorted(draft.parent.iterdir(), key=lambda file: (file != draft, file))
            delivery.check(Output(output, Origin("calibrate", sha256_of(*files)), has_plan=True))

        delivery.deliver(Output(export), write_and_check)

    with job.progress.step("Exporting the module"):
        data = export_module(options.model, options.data, options.shape, options, deliver)
    return replace(options, model=export, data=data, output=output, output_dir=None)


def export_module(
    module: Any,
    data: Any,
    shape: ShapeSpec | None,
    options: DataOptions,
    deliver: Callable[[Callable[[Path], None]], object],
) -> Any:
    """Export the module, traced on the first sample, and give the data back whole.

    `deliver` gets the function that writes the file.
    """
    torch = import_module("torch")
    head = data
    if isinstance(data, Iterator):  # it can be gone through only once
        head = list(itertools.islice(data, 1))
        data = itertools.chain(head, data)
    with _evaluating(module), torch.no_grad():
        ports = _ports(module, head, shape, options)
        unlabelled = DataOptions.among(options, labels="none")
        with open_samples(head, ports, None, unlabelled, parse_shapes(shape, ports)) as samples:
            sample = samples.load(0).inputs
        # The exporter takes a size of 1 for a constant.
        example = {name: np.concatenate([array, array]) for name, array in sample.items()}

        def write(file: Path) -> None:
            _export(module, example, file)
            _check(module, sample, file)

        deliver(write)
    return data


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


def _parameters(module: Any) -> list[str]:
    if schema := getattr(module.forward, "schema", None):  # TorchScript
        return [argument.name for argument in schema.arguments[1:]]
    return list(inspect.signature(module.forward).parameters)


def _ports(module: Any, data: Any, shape: ShapeSpec | None, options: DataOptions) -> list[Port]:
    """Work out the module's inputs from the kind of data, since a module does not declare them."""
    parameters = _parameters(module)
    if options.tokenizer is not None:
        names = [name for name in _TEXT_INPUTS if name in parameters] or parameters[:1]
        return [Port(name, _INTEGER, (None, None)) for name in names]
    if options.preprocess is not None:
        ports = [Port(parameters[0], _FLOAT, (None, 3, None, None))]
    else:
        ports = _array_ports(module, *_first_item(data, options), asks=shape is None)
    sizes = parse_shapes(shape, [Port(port.name, port.dtype, None) for port in ports])
    return [
        Port(port.name, port.dtype, (None, *sizes[port.name][1:])) if port.name in sizes else port
        for port in ports
    ]


def _first_item(data: Any, options: DataOptions) -> tuple[Any, bool | None]:
    """Return the first inputs, and whether they are a batch, or None if the data does not tell."""
    if options.reader is not None:
        raise OptionError("With a torch.nn.Module, give what the reader yields as `data` itself.")
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if path.suffix.lower() not in NUMPY_SUFFIXES or not path.is_file():
            needed = "tokenizer" if path.suffix.lower() in TEXT_SUFFIXES else "preprocess"
            raise OptionError(
                f"With a torch.nn.Module, {path} needs `{needed}`, or must be an .npy or .npz file."
            )
        try:
            return np.load(path, mmap_mode="r"), True
        except (OSError, ValueError, EOFError) as cause:
            raise OptionError(f"Cannot read {path} as NumPy arrays: {cause}.") from cause
    if isinstance(data, Mapping) or hasattr(data, "shape"):
        return data, True
    kinds = import_module("torch.utils.data")
    item = next(iter(data), None)
    item = item[0] if isinstance(item, tuple | list) and item else item  # the rest is the label
    if isinstance(data, kinds.DataLoader) and data.batch_sampler is not None:
        return item, True
    return item, False if isinstance(data, kinds.Dataset) else None


def _array_ports(module: Any, item: Any, is_batch: bool | None, asks: bool) -> list[Port]:
    parameters = _parameters(module)
    if isinstance(item, Mapping):
        named = {key: item[key] for key in item if key not in ("label", "labels")}
        item = next(iter(named.values())) if len(named) == 1 else named
    arrays = item if isinstance(item, Mapping) else {parameters[0]: item}
    if not arrays or not all(hasattr(array, "shape") for array in arrays.values()):
        raise OptionError(
            "A torch.nn.Module needs samples that are arrays, images with `preprocess`, or "
            "texts with `tokenizer`."
        )
    order = sorted(arrays, key=lambda key: [*parameters, key].index(key))
    readings = [
        [Port(key, _dtype(arrays[key]), (None, *arrays[key].shape[skip:])) for key in order]
        for skip in (1, 0)
    ]
    first = next(iter(arrays.values()))
    if is_batch is None and asks and len(first.shape) > 1:
        is_batch, is_sample = (_takes(module, ports) for ports in readings)
        if is_batch and is_sample and len(first) > 1:
            raise OptionError(
                f"An item of `data` has the shape {list(first.shape)}, which the module takes "
                "both as a batch and as one sample. Give `shape`, the shape of a batch of one."
            )
    return readings[0 if is_batch else 1]


def _dtype(array: Any) -> np.dtype[Any]:
    name = str(array.dtype).removeprefix("torch.")
    return _FLOAT if "float" in name else np.dtype(name)


def _takes(module: Any, ports: list[Port]) -> bool:
    sizes = {port: [size or 1 for size in port.shape or ()] for port in ports}
    try:
        _call(module, {port.name: np.zeros(sizes[port], port.dtype) for port in ports})
    except Exception:  # the user's code may raise anything
        return False
    return True


def _arguments(module: Any, inputs: Mapping[str, Array]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    torch = import_module("torch")
    device = next((parameter.device for parameter in module.parameters()), "cpu")
    return _split(
        module, {key: torch.tensor(array, device=device) for key, array in inputs.items()}
    )


def _split(module: Any, named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split the inputs into positional and keyword ones, since `forward` may take `*args`."""
    leading = list(itertools.takewhile(named.__contains__, _parameters(module)))
    return tuple(named.pop(name) for name in leading), named


def _call(module: Any, inputs: Mapping[str, Array]) -> Any:
    positional, named = _arguments(module, inputs)
    return module(*positional, **named)


def _export(module: Any, example: Mapping[str, Array], file: Path) -> None:
    torch = import_module("torch")
    positional, named = _arguments(module, example)
    settings: dict[str, Any] = {"kwargs": named, "input_names": list(example), "verbose": False}
    traced, is_script = module, isinstance(module, torch.jit.ScriptModule)
    if find_spec("onnxscript") and not is_script:
        batch = torch.export.ShapesCollection()
        for tensor in (*positional, *named.values()):
            batch[tensor] = {0: torch.export.Dim.AUTO}
        settings |= {
            "dynamo": True,
            "dynamic_shapes": batch.dynamic_shapes(module, positional, named),
        }
    else:  # the older exporter, which needs nothing but torch
        settings |= {"dynamo": False, "dynamic_axes": {name: {0: "batch"} for name in example}}
        if not is_script and len(_parameters(module)) > len(positional):
            traced = _taking_only(module, list(example))
            positional, settings["kwargs"] = (*positional, *named.values()), {}
    with _blamed(module), warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        _call(module, example)  # its own error is clearer than the exporter's
        torch.onnx.export(traced, positional, str(file), **settings)


def _taking_only(module: Any, names: list[str]) -> Any:
    """Wrap the module to take only these inputs.

    The older exporter passes every default by position, which transformers' models reject.
    """

    def forward(*tensors: Any) -> tuple[Any, ...]:
        positional, named = _split(module, dict(zip(names, tensors, strict=True)))
        return tuple(_tensors(module(*positional, **named)))

    outer = import_module("torch").nn.Module()
    outer.model, outer.forward = module, forward
    return outer.eval()


def _check(module: Any, sample: Mapping[str, Array], file: Path) -> None:
    """Raise unless the exported file gives the module's outputs, since the verdict is about the
    file.
    """
    session = runtimes.get("onnxruntime").load(file, with_lent_code("onnx", LoadOptions(threads=1)))
    actual = list(session.run({port.name: sample[port.name] for port in session.inputs}).values())
    with _blamed(module):
        expected = [tensor.numpy(force=True) for tensor in _tensors(_call(module, sample))]
    if len(actual) != len(expected) or not all(map(_agree, actual, expected)):
        raise ModelError(
            f"The ONNX export of {type(module).__name__} gives other outputs than the module. "
            "Remove what is random or depends on Python values, or export it yourself."
        )


def _agree(actual: Array, expected: Array) -> bool:
    values = expected.astype(np.float64)
    tolerance = _RELATIVE_ERROR * np.abs(values[np.isfinite(values)]).max(initial=0)
    return actual.shape == values.shape and np.allclose(
        actual, values, 0, tolerance, equal_nan=True
    )


def _tensors(output: Any) -> Iterator[Any]:
    if isinstance(output, Mapping | tuple | list):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(item)
    elif hasattr(output, "numpy"):
        yield output


@contextmanager
def _blamed(module: Any) -> Iterator[None]:
    try:
        yield
    except NarrowgaugeError:
        raise
    except Exception as cause:  # the user's code may raise anything
        first_line = str(cause.__cause__ or cause).strip().partition("\n")[0]
        raise ModelError(
            f"PyTorch cannot export {type(module).__name__} on the first sample: {first_line}. "
            "Check the data and `shape`, or export it yourself with torch.onnx.export."
        ) from cause
