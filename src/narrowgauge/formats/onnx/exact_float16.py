"""Writes a float16 model for the CPU, with each result rounded as float16 arithmetic would.

The CPU provider computes most float16 operators in float32, and drops the casts between them. So
it would hide an overflow.
"""

from pathlib import Path

import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import ModelEditor, attribute, is_standard
from narrowgauge.formats.onnx.quantizing.widening import widen_all
from narrowgauge.formats.onnx.read import load_model
from narrowgauge.formats.onnx.save import save_model
from narrowgauge.formats.onnx.weights import map_external_weights

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_GIVE_NO_FLOATS = ("Shape", "Size", "QuantizeLinear")


def write_rounded(model_file: Path, path: Path) -> None:
    """Write a copy in float32 that rounds every float16 value. Its ports keep their types."""
    model = load_model(model_file)
    map_external_weights(model)
    editor, results = ModelEditor(model), _float16_results(model)
    widen_all(model)
    for value in results:
        maker = value.producer()
        assert maker is not None
        narrow = editor.add(None, "Cast", [value], f"{maker.name}/float16", to=_HALF)
        wide = editor.add(None, "Cast", narrow.outputs, f"{maker.name}/rounded", to=_SINGLE)
        model.graph.remove([narrow, wide])
        maker.append([narrow, wide])
        editor.hand_over(value, wide.outputs[0], spare=[narrow])
    save_model(model, path, external=True)


def _float16_results(model: ir.Model) -> list[ir.Value]:
    """List the values that are computed in float16.

    Types are followed by hand, since inference stops at a runtime's own operators.
    """
    given = (value for graph in model.graphs() for value in graph.initializers.values())
    in_float16 = {value for value in (*given, *model.graph.inputs) if value.dtype is _HALF}
    constants, results = set(in_float16) - set(model.graph.inputs), list[ir.Value]()
    for node in model.graph.all_nodes():
        operands = [value for value in node.inputs if value is not None]
        if is_standard(node, "Cast"):
            is_narrow = attribute(node, "to") == _HALF
        else:
            is_narrow = not (in_float16.isdisjoint(operands) or is_standard(node, *_GIVE_NO_FLOATS))
        if all(value in constants or value.is_initializer() for value in operands):
            constants.update(node.outputs)
        if is_narrow:
            in_float16.update(node.outputs)
            # Rounding between QDQ nodes would only keep them from fusing.
            if not is_standard(node, "DequantizeLinear"):
                results += [value for value in node.outputs if value not in constants]
    return results
