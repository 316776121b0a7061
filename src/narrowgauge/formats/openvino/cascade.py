"""Joins IRs into a cascade, in which an If passes the unsure rows on to the next stage."""

import hashlib
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from narrowgauge.errors import ModelError
from narrowgauge.formats.batch_rows import takes_fewer_rows
from narrowgauge.formats.openvino.document import (
    End,
    IrDocument,
    load_document,
    save_document,
)
from narrowgauge.formats.openvino.quantizing.editor import LayerEditor
from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.plan import Stage, gate_constant, stage_prefix

_OPEN = [-1]


def join(files: Sequence[Path], stages: Sequence[Stage], path: Path) -> None:
    """Write the cascade of these models. `stages` has the gate of each but the last."""
    whole = load_document(files[-1])
    for number in reversed(range(len(stages))):
        whole = _in_front(load_document(files[number]), whole, stages[number], number)
    stored: dict[bytes, Array] = {}
    for layer, content in whole.constants.items():  # equal bytes are saved once if they are shared
        whole.constants[layer] = stored.setdefault(hashlib.sha256(content.data).digest(), content)
    save_document(whole, path)


def write_with_gates(model: Path, least_gaps: Mapping[int, float], path: Path) -> int:
    """Copy a cascade with other gates for these stages. Return how many of them it has."""
    document, wanted = load_document(model), {gate_constant(n): g for n, g in least_gaps.items()}
    gates = [layer for layer in document.constants if layer.get("name") in wanted]
    for layer in gates:
        document.constants[layer] = np.array([wanted[layer.attrib["name"]]], "f").view(np.uint8)
    save_document(document, path)
    return len(gates)


def _in_front(document: IrDocument, rest: IrDocument, stage: Stage, number: int) -> IrDocument:
    """Return the whole cascade, with `rest` as the branch for what the first is unsure of."""
    front, later, prefix = LayerEditor(document), LayerEditor(rest), stage_prefix(number)
    inputs = _paired(front, later, "Parameter")
    outputs = _paired(front, later, "Result")
    earlier = [_port_of(front, own) for own, _ in outputs]
    gated = next(end for end in earlier if stage.output in _names(front, end) or len(earlier) == 1)
    _set_apart(front, prefix, keep={*earlier, *(front.output(own) for own, _ in inputs)})
    shapes = (later.sizes(later.output(own)) for _, own in inputs)
    is_open = takes_fewer_rows(
        [[None if size == "-1" else int(size) for size in shape] for shape in shapes]
    )
    if stage.hands_over:
        inputs.append(_taken_over(front, later, stage.hands_over, number))
    least_gap = front.constant(gate_constant(number), np.array(stage.least_gap, np.float32))
    unsure = _unsure_rows(front, gated, least_gap, f"{prefix}gate")
    axis = front.constant(f"{prefix}gate/axis", np.array(0))
    any_unsure = front.add("ReduceLogicalOr", f"{prefix}gate/any", [unsure, axis], [], "BOOL")
    fed = [any_unsure, unsure, *earlier, *(front.output(own) for own, _ in inputs)]
    branch = front.add("If", f"{prefix}gate/If", fed)
    layer, results = front.network.layers[branch[0]], list[End]()
    ports = layer.findall("output")[0]
    ports.clear()
    for slot, (end, (result, _)) in enumerate(zip(earlier, outputs, strict=True), len(fed)):
        ports.append(port := deepcopy(front.network.port(end)))
        port.set("id", str(slot))
        front.network.port(end).attrib.pop("names", None)
        results.append((branch[0], slot))
        front.set_input(result, 0, results[-1])

    given = _going_on(
        later, [own for _, own in inputs], [own for _, own in outputs], prefix, is_open
    )
    sure = LayerEditor(_only_ports(front, earlier))
    passed = list(sure.network.layers)
    returned = [sure.add_result(sure.output(parameter)) for parameter in passed]
    slots = [slot for _, slot in results]
    bodies = {"then": later.finish(), "else": sure.finish()}
    _map_ports(
        layer,
        "then",
        dict(enumerate(given, 1)),
        dict(zip(slots, (own for _, own in outputs), strict=True)),
    )
    _map_ports(layer, "else", dict(enumerate(passed, 2)), dict(zip(slots, returned, strict=True)))
    for side, body in bodies.items():
        parts = (part for part in body.root if part.tag in ("layers", "edges"))
        SubElement(layer, f"{side}_body").extend(list(parts))
    whole = front.finish()
    return IrDocument(whole.root, whole.constants | bodies["then"].constants)


def _taken_over(
    front: LayerEditor, later: LayerEditor, operator: str, number: int
) -> tuple[int, int]:
    """Give the later stages a Parameter in place of this operator, which the front has run.

    Return the ids of the front's layer and of that Parameter.
    """

    def find(editor: LayerEditor, *names: str) -> int:
        for id, layer in editor.network.layers.items():
            if layer.get("name") in names:
                return id
        raise ModelError(f"The stages of the cascade have no operator {operator!r} in common.")

    result = later.output(find(later, operator, stage_prefix(number + 1) + operator))
    precision, name = later.network.port(result).attrib["precision"], f"{operator}/given"
    port_type, sizes = _port_type(later, result), later.sizes(result)
    later.hand_over(
        result, given := later.add("Parameter", name, [], sizes, precision, **port_type)
    )
    return find(front, stage_prefix(number) + operator), given[0]


def _paired(front: LayerEditor, later: LayerEditor, kind: str) -> list[tuple[int, int]]:
    """Pair two stages' Parameters or Results: by their tensors' names, or else in order."""
    ours, theirs = (
        [id for id in e.network.layers if e.type_of(id) == kind] for e in (front, later)
    )
    named = {name: id for id in theirs for name in _names(later, _port_of(later, id))}
    partners = [
        next((named[name] for name in _names(front, _port_of(front, id)) if name in named), other)
        for id, other in zip(ours, theirs, strict=True)
    ]
    return list(zip(ours, partners, strict=True))


def _port_of(editor: LayerEditor, layer: int) -> End:
    """Return a Parameter's output port, or the port that feeds a Result."""
    if editor.type_of(layer) == "Parameter":
        return editor.output(layer)
    return editor.network.sources[editor.target(layer, 0)]


def _names(editor: LayerEditor, end: End) -> list[str]:
    return [name for name in editor.network.port(end).get("names", "").split(",") if name]


def _set_apart(editor: LayerEditor, prefix: str, keep: set[End]) -> None:
    """Give a stage's layers names of their own, and leave tensor names only on these ports."""
    kept = {editor.network.port(end) for end in keep}
    for layer in editor.network.layers.values():
        if layer.attrib["type"] not in ("Parameter", "Result"):
            layer.set("name", prefix + layer.attrib["name"])
        for port in set(layer.iterfind("output/port")) - kept:
            port.attrib.pop("names", None)


def _unsure_rows(editor: LayerEditor, scores: End, least_gap: End, name: str) -> End:
    """Build a flag for each row whose two best scores are too close, or NaN."""

    def constant(value: object) -> End:
        return editor.constant(f"{name}/constant", np.array(value, np.int64))

    shape = constant([0, -1])
    rows = editor.add(
        "Reshape", name, [editor.convert(scores, name), shape], [-1, -1], special_zero="true"
    )
    two = editor.add("TopK", name, [rows, constant(2)], [-1, 2], axis="1", mode="max", sort="value")
    editor.second_output(two, "I32")
    best, second = (
        editor.add("Gather", name, [two, constant(place), constant(1)], _OPEN) for place in (0, 1)
    )
    gap = editor.add("Subtract", name, [best, second])
    is_sure = editor.add("GreaterEqual", name, [gap, least_gap], None, "BOOL")
    return editor.add("LogicalNot", name, [is_sure], None, "BOOL")


def _going_on(
    later: LayerEditor, inputs: list[int], results: list[int], prefix: str, is_open: bool
) -> list[int]:
    """Make the later stages answer only the unsure rows. Return the branch's Parameters."""
    name = f"{prefix}unsure"
    unsure = later.add("Parameter", name, [], _OPEN, "BOOL", shape="?", element_type="boolean")
    zero, flat = (later.constant(name, np.array(value)) for value in (0, [-1]))
    places = later.add("NonZero", name, [unsure], [1, -1], "I64", output_type="i64")
    rows = later.add("Reshape", name, [places, flat], _OPEN, "I64", special_zero="false")
    for end in map(later.output, inputs):
        later.network.port(end).attrib.pop("names", None)
        if is_open:
            precision = later.network.port(end).attrib["precision"]
            later.hand_over(end, later.add("Gather", name, [end, rows, zero], None, precision))
    earlier = []
    for result in results:
        answers = _port_of(later, result)
        later.network.port(answers).attrib.pop("names", None)
        later.network.layers[result].attrib.pop("output_names", None)
        precision, sizes = later.network.port(answers).attrib["precision"], later.sizes(answers)
        earlier.append(
            first := later.add(
                "Parameter", name, [], sizes, precision, **_port_type(later, answers)
            )
        )
        if is_open:
            merged = later.add("ScatterUpdate", name, [first, rows, answers, zero], None, precision)
        else:
            column = later.constant(name, np.array([-1] + [1] * (len(sizes) - 1)))
            flags = later.add("Reshape", name, [unsure, column], None, "BOOL", special_zero="false")
            merged = later.add("Select", name, [flags, answers, first], sizes, precision)
        later.set_input(result, 0, merged)
    return [unsure[0], *(parameter for parameter, _ in earlier), *inputs]


def _port_type(editor: LayerEditor, end: End) -> dict[str, str]:
    """Return the attributes of a Parameter that takes this port's tensor."""
    element = editor.network.port(end).attrib["precision"].replace("FP", "f").lower()
    return {"shape": ",".join(editor.sizes(end)).replace("-1", "?"), "element_type": element}


def _only_ports(editor: LayerEditor, ends: Sequence[End]) -> IrDocument:
    """Build a network of nothing but a Parameter for each of these tensors."""
    layers = SubElement(root := Element("net"), "layers")
    for id, end in enumerate(ends):
        layer = SubElement(
            layers, "layer", id=str(id), name=f"sure_{id}", type="Parameter", version="opset1"
        )
        SubElement(layer, "data", _port_type(editor, end))
        precision = editor.network.port(end).attrib["precision"]
        port = SubElement(SubElement(layer, "output"), "port", id="0", precision=precision)
        for size in editor.sizes(end):
            SubElement(port, "dim").text = size
    return IrDocument(root, {})


def _map_ports(layer: Element, side: str, inputs: dict[int, int], outputs: dict[int, int]) -> None:
    """Tie an If's ports to the Parameters and Results of one of its branches."""
    entries = SubElement(layer, f"{side}_port_map")
    for tag, inner_by_outer in (("input", inputs), ("output", outputs)):
        for outer, inner in inner_by_outer.items():
            SubElement(entries, tag, external_port_id=str(outer), internal_layer_id=str(inner))
