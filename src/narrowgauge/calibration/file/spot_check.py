"""Compares a model file with float on a few samples, for --no-search."""

from collections.abc import Callable, Mapping

import numpy as np

from narrowgauge.calibration.contract import SpotCheck
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.data.streams import refuse_blank_state
from narrowgauge.errors import ModelError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs, Runnable, infer
from narrowgauge.measure.metric import Preview, only_tensors
from narrowgauge.measure.output_error import OutputError
from narrowgauge.measure.probes import USUAL_TOLERANCE, Probes
from narrowgauge.measure.scores import Row, Scores
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import Plan
from narrowgauge.terminal import some

SAMPLES = 8

_DOMAIN_LIMITED = {
    *("div", "divide", "reciprocal", "log", "sqrt", "rsqrt", "pow", "power", "exp"),
    *("acos", "acosh", "asin", "atanh", "lpnormalization", "normalizel2"),
}
"""These operator types give NaN or infinity if rounding pushes a value out of their domain."""
_NAMES_SHOWN = 3


def of_file(
    workbench: Workbench,
    plan: Plan,
    preview: Preview,
    error_for: Callable[[Preview], OutputError],
    state: Mapping[str, str] | None,
) -> SpotCheck:
    """Measure the Plan's output error. Raise if it does not run, or gives NaN where float does not.

    `state` has the ports of a state that the samples do not carry on.
    """
    preview = _measurable(preview)
    session = workbench.load(plan)
    try:
        outputs = _finite_outputs(workbench, plan, session, preview)
        if not preview[0][1]:
            return SpotCheck(len(preview), 0.0)
        # Where the float model itself gives NaN, there is nothing to compare with.
        preview = [(sample, _without_nan(expected)) for sample, expected in preview]
        error = error_for(preview)
        rows = [
            Row([], [], *error.measure(sample, _without_nan(output), expected))
            for (sample, expected), output in zip(preview, outputs, strict=True)
        ]
        samples = [sample for sample, _ in preview]
        probes = Probes(workbench.reference, samples, error, USUAL_TOLERANCE, samples[0], state)
        if state is not None and not probes.carries_state:
            refuse_blank_state(state, samples)
        scores, checks = Scores([], rows=rows), probes.state_checks(session)
        return SpotCheck(len(rows), scores.error, sqnr_db=scores.sqnr_db, checks=checks)
    finally:
        session.client.unload(session)


def _measurable(preview: Preview) -> Preview:
    """Keep the outputs that are numbers. ONNX's sequences and maps are refused."""
    tensors = only_tensors(preview[0][1])
    names = [name for name, value in tensors.items() if value.dtype.kind in "biuf"]
    return [(sample, {name: outputs[name] for name in names}) for sample, outputs in preview]


def _without_nan(outputs: Outputs) -> Outputs:
    return {name: np.where(np.isnan(value), 0, value) for name, value in outputs.items()}


def _finite_outputs(
    workbench: Workbench, plan: Plan, session: Runnable, preview: Preview
) -> list[Outputs]:
    """Run the quantized model, and raise if it fails or gives NaN where float does not."""
    try:
        results = list(infer(session, [sample for sample, _ in preview]))
    except ModelError as cause:
        raise ModelError(
            "The quantized model does not run, so nothing was written. Leave the layer at "
            f"fault in float with --exclude or --exclude-type.\n{cause}"
        ) from cause
    for (sample, expected), (_, outputs) in zip(preview, results, strict=True):
        for name in expected:
            if _is_worse(outputs[name], expected[name]):
                raise ModelError(
                    f"The quantized model gives NaN or infinity in {name!r} for {sample.name}, "
                    "and the float model does not, so nothing was written. "
                    + _advice(workbench.source.network, plan)
                )
    return [outputs for _, outputs in _measurable(results)]


def _not_finite(values: Array) -> Array:
    return ~np.isfinite(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)


def _is_worse(values: Array, expected: Array) -> bool:
    """Say whether the values hold a NaN or an infinity that the expected ones do not."""
    if values.shape != expected.shape:
        return bool(_not_finite(values).any() and not _not_finite(expected).any())
    new_nan = np.isnan(values) & ~np.isnan(expected)
    return bool((new_nan | (_not_finite(values) & ~_not_finite(expected))).any())


def _advice(network: Network, plan: Plan) -> str:
    """Name the quantized layers that probably cause a NaN, and the flags that exclude them."""
    search = "Leave out --no-search, so that the search finds the layers to keep in float"
    nearest: dict[str, list[str]] = {}  # for each tensor, the last quantized layers before it
    suspects: dict[str, list[str]] = {}
    for layer in network.layers:
        before = list(
            dict.fromkeys(name for tensor in layer.inputs for name in nearest.get(tensor, ()))
        )
        if before and layer.type.lower() in _DOMAIN_LIMITED:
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
