"""A TFLite or circle file as the quantizer's Source."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import replace
from pathlib import Path

from narrowgauge.errors import ModelError
from narrowgauge.formats.tflite.document import Document, load_document
from narrowgauge.formats.tflite.flatbuffer import changed
from narrowgauge.formats.tflite.quantizing import operators
from narrowgauge.formats.tflite.quantizing.body import Body, Value, body_of
from narrowgauge.formats.tflite.quantizing.canonical import TfliteEditor
from narrowgauge.formats.tflite.quantizing.network import AS_INT8, network_of
from narrowgauge.formats.tflite.quantizing.rewrites import ALWAYS, ON_REQUEST
from narrowgauge.formats.tflite.quantizing.saving import save
from narrowgauge.formats.tflite.quantizing.writer import PORT_TYPES, Writer
from narrowgauge.graph.naming import unique_names
from narrowgauge.quantize.plan import Plan

_INTEGER_EMBEDDINGS = "integer-tables"


class TfliteSource:
    """It quantizes the subgraph that samples run: the first that has a signature."""

    def __init__(self, path: Path, rewrites: Collection[str], only_these: bool = False) -> None:
        """`rewrites` are the platform's options or, with `only_these`, all that a Plan names."""
        self._document = document = load_document(path)
        _refuse_quantized(document, path)
        self.format, self.files = document.format, document.files
        self._bodies = [body_of(document, each) for each in document.model.subgraphs]
        signatures = document.model.signature_defs
        self._main = min((each.subgraph_index for each in signatures), default=0)
        self._others = {each.subgraph_index for each in signatures} - {self._main}
        main = self._bodies[self._main]
        wanted = {*rewrites, *(() if only_these else ALWAYS)}
        if self.format == "circle":
            wanted.discard("global-pool-as-mean")  # onert has the pool in int8, and not the mean
        applied = [
            name
            for name, rewrite in (ALWAYS | ON_REQUEST).items()
            if name in wanted and rewrite(main, self._bodies)
        ]
        main.drop_unused()
        options = (name for name in (*PORT_TYPES, _INTEGER_EMBEDDINGS) if name in wanted)
        self.rewrites = (*applied, *options)
        self.network = network_of(document, main, _INTEGER_EMBEDDINGS not in wanted)

    def view(self) -> TfliteEditor:
        return TfliteEditor(self._bodies[self._main])

    def edited(self, edit: Callable[[TfliteEditor], object], *rewrites: str) -> "TfliteSource":
        twin = copy(self)
        twin._bodies, twin.rewrites = list(self._bodies), (*self.rewrites, *rewrites)
        twin._bodies[self._main] = main = self._bodies[self._main].copy()
        edit(TfliteEditor(main))
        main.drop_unused()
        twin.network = network_of(self._document, main, _INTEGER_EMBEDDINGS not in self.rewrites)
        return twin

    def write_part(
        self, given: Collection[str], wanted: Collection[str], path: Path
    ) -> Mapping[str, str]:
        bodies = list(self._bodies)
        bodies[self._main] = main = bodies[self._main].copy()
        ports = {tensor: f"narrowgauge_{at}" for at, tensor in enumerate((*given, *wanted))}
        ports |= {each: main.values[each].table.name for each in main.inputs}
        # Samples go by the signature's names for the inputs, and the part has no signature.
        for each in reversed(self._document.model.signature_defs):
            if each.subgraph_index == self._main:
                ports |= {main.source_names[e.tensor_index]: e.name for e in each.inputs}
        for tensor, port in ports.items():
            main.values[tensor] = Value(changed(main.values[tensor].table, name=port))
        main.nodes = [node for node in main.nodes if node.name not in given]
        main.inputs, main.outputs = list(dict.fromkeys([*main.inputs, *given])), list(wanted)
        main.drop_unused()
        model = changed(self._document.model, signature_defs=[])
        save(replace(self._document, model=model), bodies, path)
        return ports

    def write_probe(self, tensors: Collection[str], path: Path) -> Mapping[str, str]:
        bodies = list(self._bodies)
        bodies[self._main] = main = bodies[self._main].copy()
        signed = {
            main.source_names[port.tensor_index]: port.name
            for each in reversed(self._document.model.signature_defs)
            if each.subgraph_index == self._main
            for port in each.outputs
        }
        main.outputs += [name for name in tensors if name not in main.outputs]
        if signed:
            added = [name for name in tensors if name not in signed]
            labels = unique_names([*signed.values(), *added], ["tensor"] * len([*signed, *added]))
            more = dict(zip(added, labels[len(signed) :], strict=True))
            ports = signed | more
        else:
            names = [main.values[name].table.name for name in main.outputs]
            labels, more = unique_names(names, ["tensor"] * len(names)), {}
            ports = dict(zip(main.outputs, labels, strict=True))
        save(self._document, bodies, path, {self._main: more})
        return {name: ports[name] for name in tensors}

    def write(self, plan: Plan, path: Path) -> None:
        bodies = list(self._bodies)
        bodies[self._main] = bodies[self._main].copy()
        writer = Writer(bodies[self._main], self.network, plan)
        writer.apply()
        for index in self._others if self.format == "tflite" else ():
            bodies[index] = with_stand_ins(bodies[index], writer.stand_ins)
        save(self._document, bodies, path)


def _refuse_quantized(document: Document, path: Path) -> None:
    for tensor in (each for subgraph in document.model.subgraphs for each in subgraph.tensors):
        parameters = tensor.quantization
        if parameters is None or str(tensor.type).startswith("FLOAT"):
            continue
        if parameters.details or (parameters.scale is not None and parameters.scale.any()):
            raise ModelError(
                f"{path} is already quantized: its tensor {tensor.name!r} is {tensor.type}, with a "
                "scale. Calibrate the float model that it was made from."
            )


def with_stand_ins(original: Body, stand_ins: Mapping[tuple[int, tuple[int, ...]], Value]) -> Body:
    """The subgraph still computes in float, from the integer weights that the file now holds."""
    body = original.copy()
    unpacking = []
    for name, stored in original.stored_constants().items():
        weights = stand_ins.get((stored.buffer, stored.shape))
        if weights and stored.buffer and body.values[name].is_float and name not in body.outputs:
            integers = body.add(name + AS_INT8, weights)
            body.values[name] = replace(body.values[name], data=None, buffer=0)
            version = operators.DEQUANTIZE_BY_CHANNEL
            unpacking.append(body.node("DEQUANTIZE", [integers], name, version))
    replaced = {node.name for node in unpacking}
    body.nodes = [*unpacking, *(node for node in body.nodes if node.name not in replaced)]
    body.drop_unused()
    return body
