"""Turns an IR that computes in float16 into one that computes in float32."""

from narrowgauge.formats.openvino.document import IrDocument, data_of, outputs_of, subgraphs_of
from narrowgauge.formats.openvino.quantizing.editor import LayerEditor
from narrowgauge.formats.openvino.quantizing.prepared import Prepared

_SOURCES = ("Parameter", "Const")
_TYPE_OPTIONS = ("destination_type", "output_type")


def widen_float16(model: Prepared) -> IrDocument | None:
    """Return the widened IR, or None if it does not compute in float16.

    Its inputs, outputs and stored weights keep their types. Weights that are only compressed to
    float16, as `ovc` leaves them, need no widening.
    """
    layers = model.document.root.findall("layers/layer")
    computed = (element for element in layers if element.attrib["type"] != "Const")
    if all(element.find("output/port[@precision='FP16']") is None for element in computed):
        return None
    if any(subgraphs_of(element) or "variable_id" in data_of(element) for element in layers):
        return None
    editor = LayerEditor(model.document)
    network = editor.network
    for id, layer in list(network.layers.items()):
        if layer.attrib["type"] == "Result":
            source = network.sources[target := editor.target(id, 0)]
            if network.port(source).get("precision") == "FP16" and (
                editor.type_of(source[0]) not in _SOURCES
            ):
                narrow = editor.convert(source, f"{layer.get('name')}/narrowed", "FLOAT16")
                editor.connect(narrow, target)
                editor.move_names(source, narrow)
    for id in [int(element.attrib["id"]) for element in layers]:
        layer = network.layers[id]
        for end, port in outputs_of(layer).items():
            if port.get("precision") != "FP16":
                continue
            readers = [port for port in editor.readers(end) if editor.type_of(port[0]) != "Result"]
            if layer.attrib["type"] in _SOURCES:
                end = editor.convert(end, f"{layer.get('name')}/widened")
            else:
                port.set("precision", "FP32")
                options = data_of(layer)
                options |= {key: "f32" for key in _TYPE_OPTIONS if options.get(key) == "f16"}
            for target in readers:
                editor.connect(end, target)
    return editor.finish()
