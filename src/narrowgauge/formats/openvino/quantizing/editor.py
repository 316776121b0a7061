"""Adds, rewires and removes the layers of an IR."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from itertools import count
from xml.etree.ElementTree import Element, SubElement

import ml_dtypes
import numpy as np

from narrowgauge.formats.openvino.document import (
    End,
    IrDocument,
    IrGraph,
    id_of,
    outputs_of,
    subgraphs_of,
)
from narrowgauge.formats.openvino.elements import ELEMENT_TYPES, PRECISIONS
from narrowgauge.graph.tensor import Array

_ROOTS = ("Parameter", "Result", "Assign")
_OPSETS = {
    **dict.fromkeys(("CumSum", "NonZero", "ScatterUpdate", "ShapeOf", "ShuffleChannels"), "opset3"),
    **dict.fromkeys(("Gather", "If", "Slice", "SoftMax"), "opset8"),
    **dict.fromkeys(("Interpolate", "TopK"), "opset11"),
}


class LayerEditor:
    """Edits a copy of an IR, which shares the original's weights. The layers keep their ids."""

    def __init__(self, document: IrDocument) -> None:
        self._root, self._constants = _copied(document.root, document.constants)
        self._files = document.files
        self._stored: dict[bytes, Array] = {}
        self._enter(self._root)

    def _enter(self, element: Element) -> None:
        """Index the layers and edges of the root or of one subgraph."""
        self.network = IrGraph(element)
        self._ids = count(max(self.network.layers) + 1)
        self._names = {layer.get("name") for layer in self.network.layers.values()}
        self._subgraphs: dict[tuple[int, str], LayerEditor] = {}
        self._targets: dict[End, dict[End, None]] = defaultdict(dict)
        """Every input port that each output port has ever fed."""
        for target, source in self.network.sources.items():
            self._targets[source][target] = None

    def subgraph(self, layer: int, tag: str) -> "LayerEditor":
        """Return an editor for one of a layer's subgraphs, in the same copy."""
        if (layer, tag) not in self._subgraphs:
            self._subgraphs[layer, tag] = inner = copy(self)
            inner._enter(self.network.layers[layer].findall(tag)[0])
        return self._subgraphs[layer, tag]

    def target(self, layer: int, slot: int) -> End:
        """Return the layer's input port at this position."""
        return layer, id_of(self.network.layers[layer].findall("input/port")[slot])

    def output(self, layer: int) -> End:
        return next(iter(outputs_of(self.network.layers[layer])))

    def set_option(self, layer: int, key: str, value: str) -> None:
        element = self.network.layers[layer]
        if (data := element.find("data")) is None:
            element.insert(0, data := Element("data"))
        data.set(key, value)

    def readers(self, end: End) -> list[End]:
        """List the input ports that this output port feeds."""
        return [target for target in self._targets[end] if self.network.sources.get(target) == end]

    def type_of(self, layer: int) -> str:
        return self.network.layers[layer].attrib["type"]

    def sizes(self, end: End) -> list[str]:
        return [element.text or "-1" for element in self.network.port(end).iterfind("dim")]

    def resize(self, end: End, axis: int, size: int) -> None:
        self.network.port(end).findall("dim")[axis].text = str(size)
        for target in self.readers(end):
            self.connect(end, target)

    def connect(self, source: End, target: End) -> None:
        """Feed an input port from an output port, whose type and shape it takes."""
        self.network.sources[target] = source
        self._targets[source][target] = None
        port = self.network.layers[target[0]].find(f"input/port[@id='{target[1]}']")
        assert port is not None
        port.set("precision", self.network.port(source).get("precision", "UNSPECIFIED"))
        _set_sizes(port, self.sizes(source))

    def set_input(self, layer: int, slot: int, source: End) -> None:
        """Connect a layer's input. An optional one that follows the last is added."""
        element = self.network.layers[layer]
        if slot == len(element.findall("input/port")):
            taken = max(id_of(port) for port in element.iterfind("*/port"))
            SubElement(element.findall("input")[0], "port", id=str(taken + 1))
        self.connect(source, self.target(layer, slot))

    def hand_over(self, old: End, new: End) -> None:
        """Give `new`, which may be computed from `old`, the readers and the names of `old`."""
        for target in self.readers(old):
            if target[0] != new[0]:
                self.connect(new, target)
        self.move_names(old, new)

    def move_names(self, old: End, new: End) -> None:
        if names := self.network.port(old).attrib.pop("names", None):
            self.network.port(new).set("names", names)

    def add(
        self,
        type: str,
        name: str,
        inputs: Sequence[End],
        sizes: Sequence[int | str] | None = None,
        precision: str = "FP32",
        **data: str,
    ) -> End:
        """Add a layer with one output, which by default has its first input's shape."""
        layer = self._layer(type, name, inputs, data)
        port = SubElement(
            SubElement(layer, "output"), "port", id=str(len(inputs)), precision=precision
        )
        _set_sizes(port, self.sizes(inputs[0]) if sizes is None else sizes)
        return self.output(id_of(layer))

    def split(
        self, name: str, source: End, axis: End, parts: int, sizes: Sequence[int | str]
    ) -> list[End]:
        """Add a Split into equal parts of these sizes, and return its outputs."""
        layer = self._layer("Split", name, [source, axis], {"num_splits": str(parts)})
        ports = SubElement(layer, "output")
        for part in range(parts):
            _set_sizes(SubElement(ports, "port", id=str(2 + part), precision="FP32"), sizes)
        return list(outputs_of(layer))

    def duplicate(self, layer: int) -> int:
        """Add a copy of the layer, with its subgraphs as edited so far, and return its id."""
        original = self.network.layers[layer]
        for subgraph in subgraphs_of(original):
            self.subgraph(layer, subgraph.tag)._store()
        copied, constants = _copied(original, self._constants)
        self._constants.update(constants)
        id = next(self._ids)
        copied.attrib.update(id=str(id), name=f"{original.get('name')}_{id}")
        for port in copied.iterfind("output/port"):
            port.attrib.pop("names", None)
        self.network.layers[id] = copied
        for slot, source in enumerate(self.network.inputs_of(original)):
            self.set_input(id, slot, source)
        return id

    def _store(self) -> None:
        for subgraph in self._subgraphs.values():
            subgraph._store()
        self.network.store()

    def second_output(self, first: End, precision: str) -> End:
        """Add one more output, of the same shape, to the layer that gives `first`."""
        ports = self.network.layers[first[0]].findall("output")[0]
        port = SubElement(ports, "port", id=str(first[1] + 1), precision=precision)
        _set_sizes(port, self.sizes(first))
        return first[0], first[1] + 1

    def convert(self, source: End, name: str, type_name: str = "FLOAT32") -> End:
        element, precision = ELEMENT_TYPES[type_name], PRECISIONS[type_name]
        return self.add("Convert", name, [source], None, precision, destination_type=element)

    def add_result(self, source: End, name: str = "") -> int:
        """Add a Result, and return its id. One in a subgraph needs no name."""
        if name:
            self.network.port(source).set("names", name)
        return id_of(self._layer("Result", name or "result", [source], {}))

    def constant(self, name: str, values: Array) -> End:
        """Add a constant, or reuse an equal one, so that shared weights stay shared."""
        type_name = values.dtype.name.upper()
        data = _bytes_of(values)
        end = self.add(
            "Const",
            name,
            [],
            values.shape,
            PRECISIONS[type_name],
            element_type=ELEMENT_TYPES[type_name],
            shape=",".join(map(str, values.shape)),
        )
        stored = self._stored.setdefault(hashlib.sha256(data.data).digest(), data)
        self._constants[self.network.layers[end[0]]] = stored
        return end

    def finish(self) -> IrDocument:
        """Return the edited IR, without the layers that nothing reads any more."""
        for subgraph in self._subgraphs.values():
            subgraph.finish()
        network = self.network
        kept = {id for id in network.layers if self.type_of(id) in _ROOTS}
        waiting = list(kept)
        while waiting:
            makers = {id for id, _ in network.inputs_of(network.layers[waiting.pop()])}
            waiting += makers - kept
            kept |= makers
        network.layers = {id: layer for id, layer in network.layers.items() if id in kept}
        network.sources = {end: source for end, source in network.sources.items() if end[0] in kept}
        network.store()
        return IrDocument(self._root, self._constants, self._files)

    def _layer(self, type: str, name: str, inputs: Sequence[End], data: dict[str, str]) -> Element:
        """Add a layer with a unique name and these inputs, and no outputs yet."""
        id = next(self._ids)
        name = f"{name}_{id}" if name in self._names else name
        self._names.add(name)
        layer = Element(
            "layer", id=str(id), name=name, type=type, version=_OPSETS.get(type, "opset1")
        )
        self.network.layers[id] = layer
        if data:
            SubElement(layer, "data", data)
        if inputs:
            ports = SubElement(layer, "input")
            for slot, source in enumerate(inputs):
                SubElement(ports, "port", id=str(slot))
                self.connect(source, (id, slot))
        return layer


def _copied(
    element: Element, constants: Mapping[Element, Array]
) -> tuple[Element, dict[Element, Array]]:
    """Copy a tree, and give the bytes of each Const layer in the copy."""
    copied = deepcopy(element)
    layers = zip(element.iter("layer"), copied.iter("layer"), strict=True)
    return copied, {new: constants[old] for old, new in layers if old in constants}


def _set_sizes(port: Element, sizes: Sequence[int | str]) -> None:
    others = [child for child in port if child.tag != "dim"]
    port[:] = []
    for size in sizes:
        SubElement(port, "dim").text = str(size)
    port.extend(others)


def _bytes_of(values: Array) -> Array:
    """Return values as an IR stores them, with 4-bit ones packed in pairs."""
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if values.dtype == ml_dtypes.int4:  # group sizes are even, so no value is left over
        return np.asarray(data[0::2] & 15 | data[1::2] << 4, np.uint8)
    return data
