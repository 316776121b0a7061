"""Bringing the values of tensors in bodies out to the top level, for a probe."""

from collections.abc import Container
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from narrowgauge.formats.openvino.document import End, bodies_of, id_of
from narrowgauge.formats.openvino.quantizing.editor import Editor
from narrowgauge.formats.openvino.quantizing.prepared import Prepared
from narrowgauge.quantize.bodies import END_OF_SHAPE, NO_ENTRY

_OPEN = [-1]


def logs_of(model: Prepared, editor: Editor, wanted: Container[str]) -> dict[str, End]:
    """At the level of `model`, the log of each wanted tensor that lies further in."""
    found = {}
    for caller, bodies in model.bodies.items():
        id = model.ids[caller]
        for tag, body in ((tag, each) for tag, each in bodies.items() if not each.only_stores):
            inner = editor.body(id, tag)
            own = {name: _entry(inner, end) for name, end in body.ends.items() if name in wanted}
            for name, log in (own | logs_of(body, inner, wanted)).items():
                found[name] = _out_of(editor, id, tag, log)
    return found


def _entry(editor: Editor, tensor: End) -> End:
    sizes = editor.add("ShapeOf", "log", [tensor], _OPEN, "I64", output_type="i64")
    parts = [editor.convert(sizes, "log"), _mark(editor, END_OF_SHAPE), _shaped(editor, tensor)]
    return editor.add("Concat", "log", parts, _OPEN, axis="0")


def _out_of(editor: Editor, id: int, tag: str, log: End) -> End:
    layer, inner = editor.network.layers[id], editor.body(id, tag)
    result = id, 1 + max(map(id_of, layer.iterfind("*/port")))
    port = SubElement(layer.findall("output")[0], "port", id=str(result[1]), precision="FP32")
    SubElement(port, "dim").text = "-1"
    if layer.attrib["type"] == "If":
        for branch in (each.tag for each in bodies_of(layer)):
            side = editor.body(id, branch)
            own = side.add_result(log if branch == tag else _mark(side, NO_ENTRY))
            _map(layer, branch.replace("body", "port_map"), "output", result[1], own)
    elif layer.attrib["type"] == "Loop":  # carried, since its steps may differ in size
        so_far = inner.add("Parameter", "log", [], _OPEN, shape="?", element_type="f32")
        joined = inner.add_result(inner.add("Concat", "log", [so_far, log], _OPEN, axis="0"))
        editor.set_input(id, slot := len(layer.findall("input/port")), _mark(editor, NO_ENTRY))
        _map(layer, "port_map", "input", slot, so_far[0])
        _map(layer, "port_map", "output", result[1], joined)
        edge = {"from-layer": str(joined), "to-layer": str(so_far[0])}
        SubElement(_child(layer, "back_edges"), "edge", edge)
    else:
        row = inner.add_result(_shaped(inner, log, 1))
        _map(layer, "port_map", "output", result[1], row, axis="0")
        SubElement(port, "dim").text = "-1"
    return _shaped(editor, result)


def _map(layer: Element, tag: str, side: str, outer: int, inner: int, **more: str) -> None:
    entry = {"external_port_id": str(outer), "internal_layer_id": str(inner), **more}
    SubElement(_child(layer, tag), side, entry)


def _child(layer: Element, tag: str) -> Element:
    return SubElement(layer, tag) if (found := layer.find(tag)) is None else found


def _mark(editor: Editor, value: float) -> End:
    return editor.constant("log", np.array([value], np.float32))


def _shaped(editor: Editor, tensor: End, *leading: int) -> End:
    target = editor.constant("log", np.array([*leading, -1], np.int64))
    return editor.add("Reshape", "log", [tensor, target], [*leading, -1], special_zero="false")
