"""Brings the values of tensors in subgraphs out to the top level, for a probe."""

from collections.abc import Container, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from narrowgauge.formats.openvino.document import End, id_of, subgraphs_of
from narrowgauge.formats.openvino.elements import PRECISIONS
from narrowgauge.formats.openvino.quantizing.editor import LayerEditor
from narrowgauge.formats.openvino.quantizing.prepared import Prepared
from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.subgraphs import END_OF_SHAPE, NO_ENTRY

_OPEN = [-1]
_ELEMENT_TYPES = {"FP32": "f32", "I64": "i64"}
_TRIP_COUNT = 0
"""The position of the trip count among a Loop's inputs."""


def logs_of(model: Prepared, editor: LayerEditor, wanted: Container[str]) -> dict[str, End]:
    """Return, at the level of `model`, a log of each wanted tensor that lies in a subgraph."""
    outer_logs: dict[str, End] = {}
    for caller, subgraphs in model.subgraphs.items():
        id = model.ids[caller]
        for tag, subgraph in subgraphs.items():
            if subgraph.only_stores:
                counts = _runs_inside(editor, id, tag, subgraph, wanted)
                outer_logs |= {
                    name: _blank_entries(editor, count) for name, count in counts.items()
                }
                continue
            inner = editor.subgraph(id, tag)
            own = {
                name: _entry(inner, end) for name, end in subgraph.ends.items() if name in wanted
            }
            if logs := own | logs_of(subgraph, inner, wanted):
                outer = _out_of(editor, id, tag, list(logs.values()), subgraph)
                outer_logs.update(zip(logs, outer, strict=True))
    return outer_logs


def _runs_inside(
    editor: LayerEditor, id: int, tag: str, subgraph: Prepared, wanted: Container[str]
) -> dict[str, End]:
    """Count the runs of a subgraph that takes no logs, and of the subgraphs inside it."""
    inner = editor.subgraph(id, tag)
    counts = {subgraph.witness: _integer(inner, 1)} if subgraph.witness in wanted else {}
    for caller, subgraphs in subgraph.subgraphs.items():
        for inner_tag, deeper in subgraphs.items():
            counts |= _runs_inside(inner, subgraph.ids[caller], inner_tag, deeper, wanted)
    if editor.type_of(id) == "If":
        totals = _from_branch(editor, id, tag, [*counts.values()], np.zeros(1, np.int64))
    else:
        zero = _integer(editor, 0)
        sums = [_carry(editor, id, inner, zero, "Add", count) for count in counts.values()]
        totals = [_last_value(editor, id, inner, carried) for carried in sums]
    return dict(zip(counts, totals, strict=True))


def _blank_entries(editor: LayerEditor, count: End) -> End:
    """Make a log of so many scalars. Each takes two elements: the end of its shape, and itself."""
    length = editor.add("Add", "log", [count, count], [1], "I64")
    end = editor.constant("log", np.array(END_OF_SHAPE, np.float32))
    scalars = editor.add("Broadcast", "log", [end, length], _OPEN, mode="numpy")
    return editor.add("Concat", "log", [_mark(editor, NO_ENTRY), scalars], _OPEN, axis="0")


def _entry(editor: LayerEditor, tensor: End) -> End:
    sizes = editor.add("ShapeOf", "log", [tensor], _OPEN, "I64", output_type="i64")
    parts = [editor.convert(sizes, "log"), _mark(editor, END_OF_SHAPE), _shaped(editor, tensor)]
    return editor.add("Concat", "log", parts, _OPEN, axis="0")


def _out_of(
    editor: LayerEditor, id: int, tag: str, logs: Sequence[End], subgraph: Prepared
) -> list[End]:
    """Give each of a subgraph's logs as one more output of its caller."""
    type, inner = editor.type_of(id), editor.subgraph(id, tag)
    if type == "If":
        results = _from_branch(editor, id, tag, logs, np.array([NO_ENTRY], np.float32))
    elif type == "TensorIterator":
        results = _stacked(editor, id, inner, logs)
    elif _may_grow(subgraph):
        results = _appended(editor, id, inner, logs)
    else:
        results = _stacked(editor, id, inner, _padded_alike(editor, id, inner, logs))
    return [_shaped(editor, result) for result in results]


def _from_branch(
    editor: LayerEditor, id: int, tag: str, vectors: Sequence[End], otherwise: Array
) -> list[End]:
    """Give these vectors of one branch as outputs, for which the other branch gives `otherwise`."""
    layer, precision = editor.network.layers[id], PRECISIONS[otherwise.dtype.name.upper()]
    sizes = editor.subgraph(id, tag).sizes(vectors[0]) if vectors else ()
    results = _new_outputs(editor, id, len(vectors), sizes, precision)
    for branch in (subgraph.tag for subgraph in subgraphs_of(layer)):
        side = editor.subgraph(id, branch)
        for vector, (_, port) in zip(vectors, results, strict=True):
            given = side.add_result(vector if branch == tag else side.constant("log", otherwise))
            _map(layer, branch.replace("body", "port_map"), "output", port, given)
    return results


def _stacked(editor: LayerEditor, id: int, inner: LayerEditor, logs: Sequence[End]) -> list[End]:
    """Give each log as a row for each step. All steps' logs must be equally long."""
    results = _new_outputs(editor, id, len(logs), [-1, -1], "FP32")
    for log, (_, port) in zip(logs, results, strict=True):
        row = inner.add_result(_shaped(inner, log, 1))
        _map(editor.network.layers[id], "port_map", "output", port, row, axis="0")
    return results


def _may_grow(subgraph: Prepared) -> bool:
    """Say whether a subgraph concatenates along an open axis, as it would to extend its state."""
    for graph in subgraph.with_subgraphs.subgraphs:
        for concat in (operator for operator in graph.operators if operator.type == "Concat"):
            shape = graph.tensors[concat.outputs[0]].shape
            if not shape or shape[concat.options["axis"]] is None:
                return True
    return False


def _appended(editor: LayerEditor, id: int, inner: LayerEditor, logs: Sequence[End]) -> list[End]:
    """Carry each log, and append to it at each step, which copies all of it.

    This is for a Loop whose state grows, beside which OpenVINO 2026.5 stacks rows wrongly.
    """
    nothing = _mark(editor, NO_ENTRY)
    carried = [_carry(editor, id, inner, nothing, "Concat", log, axis="0") for log in logs]
    return [_last_value(editor, id, inner, log) for log in carried]


def _padded_alike(
    editor: LayerEditor, id: int, inner: LayerEditor, logs: Sequence[End]
) -> list[End]:
    """Pad each log to one length for all steps of a Loop, so that the Loop can stack them.

    The Loop carries the greatest lengths so far. A copy of it runs first, only to find them,
    and the Loop itself starts from what the copy found. The copy also counts the steps, since
    OpenVINO makes room for as many rows as the trip count allows, however soon the Loop ends.
    """
    count = len(logs)
    lengths = [inner.add("ShapeOf", "log", [log], [1], "I64", output_type="i64") for log in logs]
    now = inner.add("Concat", "log", lengths, [count], "I64", axis="0")
    zeros = editor.constant("log", np.zeros(count, np.int64))
    longest = _carry(editor, id, inner, zeros, "Maximum", now)
    steps = _carry(editor, id, inner, _integer(editor, 0), "Add", _integer(inner, 1))

    rehearsal = editor.duplicate(id)
    _drop_outputs(editor.network.layers[rehearsal])
    for carried, slot in ((longest, longest.slot), (steps, _TRIP_COUNT)):
        editor.set_input(id, slot, _last_value(editor, rehearsal, inner, carried))

    missing = inner.add("Subtract", "log", [longest.value, now], [count], "I64")
    filler = inner.constant("log", np.array(NO_ENTRY, np.float32))
    axis, padded = inner.constant("log", np.array(0, np.int64)), []
    for position, log in enumerate(logs):
        inputs = [missing, _integer(inner, position), axis]
        amount = inner.add("Gather", "log", inputs, [1], "I64", batch_dims="0")
        padding = inner.add("Broadcast", "log", [filler, amount], _OPEN, mode="numpy")
        padded.append(inner.add("Concat", "log", [log, padding], _OPEN, axis="0"))
    return padded


def _drop_outputs(loop: Element) -> None:
    """Remove a Loop's outputs. Its `purpose` entries, which end it, stay."""
    _child(loop, "output").clear()
    port_map = _child(loop, "port_map")
    port_map[:] = [entry for entry in port_map if entry.tag == "input" or entry.get("purpose")]


class _Carried(NamedTuple):
    """A value in a Loop's body, the id of its Result, and the Loop's input that starts it."""

    value: End
    result: int
    slot: int


def _carry(
    editor: LayerEditor,
    id: int,
    inner: LayerEditor,
    start: End,
    type: str,
    operand: End,
    **data: str,
) -> _Carried:
    """Carry a vector through a Loop, and combine it with `operand` by this type at each step."""
    layer, (size,) = editor.network.layers[id], inner.sizes(operand)
    precision = inner.network.port(operand).attrib["precision"]
    declared = {"shape": size.replace("-1", "?"), "element_type": _ELEMENT_TYPES[precision]}
    before = inner.add("Parameter", "log", [], [size], precision, **declared)
    after = inner.add(type, "log", [before, operand], [size], precision, **data)
    result, slot = inner.add_result(after), len(layer.findall("input/port"))
    editor.set_input(id, slot, start)
    _map(layer, "port_map", "input", slot, before[0])
    edge = {"from-layer": str(result), "to-layer": str(before[0])}
    SubElement(_child(layer, "back_edges"), "edge", edge)
    return _Carried(after, result, slot)


def _last_value(editor: LayerEditor, id: int, inner: LayerEditor, carried: _Carried) -> End:
    """Add an output to a Loop that gives a carried value after the last step."""
    precision = inner.network.port(carried.value).attrib["precision"]
    (output,) = _new_outputs(editor, id, 1, inner.sizes(carried.value), precision)
    _map(editor.network.layers[id], "port_map", "output", output[1], carried.result)
    return output


def _new_outputs(
    editor: LayerEditor, id: int, count: int, sizes: Sequence[int | str], precision: str
) -> list[End]:
    """Add output ports to a layer, and return them."""
    layer = editor.network.layers[id]
    first = 1 + max(map(id_of, layer.iterfind("*/port")))
    for number in range(first, first + count):
        port = SubElement(layer.findall("output")[0], "port", id=str(number), precision=precision)
        for size in sizes:
            SubElement(port, "dim").text = str(size)
    return [(id, number) for number in range(first, first + count)]


def _map(layer: Element, tag: str, side: str, outer: int, inner: int, **more: str) -> None:
    entry = {"external_port_id": str(outer), "internal_layer_id": str(inner), **more}
    SubElement(_child(layer, tag), side, entry)


def _child(layer: Element, tag: str) -> Element:
    return SubElement(layer, tag) if (element := layer.find(tag)) is None else element


def _mark(editor: LayerEditor, value: float) -> End:
    return editor.constant("log", np.array([value], np.float32))


def _integer(editor: LayerEditor, value: int) -> End:
    return editor.constant("log", np.array([value], np.int64))


def _shaped(editor: LayerEditor, tensor: End, *leading: int) -> End:
    target = editor.constant("log", np.array([*leading, -1], np.int64))
    return editor.add("Reshape", "log", [tensor, target], [*leading, -1], special_zero="false")
