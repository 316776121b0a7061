"""Keeping a model that gives NaN from being written, where no search has scored it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from narrowgauge.calibration.runner import TrialRunner
from narrowgauge.data.samples import Sample
from narrowgauge.errors import ModelError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import infer
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import Plan
from narrowgauge.terminal import some

SAMPLES = 8

_TOUCHY = {
    *("div", "divide", "reciprocal", "log", "sqrt", "rsqrt", "pow", "power", "exp"),
    *("acos", "acosh", "asin", "atanh", "lpnormalization", "normalizel2"),
}
"""Types that a value rounded to zero, below it or upward can send out of their domain."""
_NAMES_SHOWN = 3


def require_finite(runner: TrialRunner, path: Path, plan: Plan, samples: Iterable[Sample]) -> None:
    """Raise unless the model in `path` runs, and is finite wherever the float model is."""
    with runner.written(path, runner.deployed) as session:
        for sample in samples:
            try:
                ((_, outputs),) = infer(session, [sample])
            except ModelError as cause:
                raise ModelError(
                    "The quantized model does not run, so nothing was written. Leave the layer at "
                    f"fault in float with --exclude or --exclude-type.\n{cause}"
                ) from cause
            doubtful = {name: each for name, each in outputs.items() if _not_finite(each).any()}
            # The float model may have been unloaded, so it runs only when it is needed.
            for _, expected in infer(runner.reference, [sample] if doubtful else []):
                for name, values in doubtful.items():
                    if _is_worse(values, expected[name]):
                        raise ModelError(
                            f"The quantized model gives NaN or infinity in {name!r} for "
                            f"{sample.name}, and the float model does not, so nothing was written. "
                            + _advice(runner.source.network, plan)
                        )


def _not_finite(values: Array) -> Array:
    return ~np.isfinite(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)


def _is_worse(values: Array, expected: Array) -> bool:
    if values.shape != expected.shape:
        return not _not_finite(expected).any()
    new_nan = np.isnan(values) & ~np.isnan(expected)
    return bool((new_nan | (_not_finite(values) & ~_not_finite(expected))).any())


def _advice(network: Network, plan: Plan) -> str:
    search = "Leave out --no-search, so that the search finds the layers to keep in float"
    nearest: dict[str, list[str]] = {}  # for each tensor, the last quantized layers before it
    suspects: dict[str, list[str]] = {}
    for layer in network.layers:
        before = list(dict.fromkeys(name for at in layer.inputs for name in nearest.get(at, ())))
        if before and layer.type.lower() in _TOUCHY:
            suspects[f"{layer.type} {layer.name!r}"] = before
        is_source = layer.is_heavy and layer.name in plan.layers
        nearest |= dict.fromkeys(layer.outputs, [layer.name] if is_source else before)
    if not suspects:
        return f"{search}, or name them with --exclude."
    flags = " ".join(f"--exclude {name!r}" for name in next(iter(suspects.values()))[:_NAMES_SHOWN])
    return (
        f"The likely cause is a rounded value that reaches {some(suspects, _NAMES_SHOWN)}. "
        f"{search}, or try {flags}."
    )
