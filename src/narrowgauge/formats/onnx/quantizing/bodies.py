"""Reaching into the bodies of If, Loop and Scan."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.constants import bodies_of
from narrowgauge.formats.onnx.quantizing.editor import OPEN, Editor, is_standard, name_of
from narrowgauge.formats.onnx.quantizing.operands import WITH_WEIGHTS
from narrowgauge.formats.onnx.quantizing.simplify import lift_constants
from narrowgauge.formats.onnx.view import graphs_of
from narrowgauge.quantize.bodies import END_OF_SHAPE, NO_ENTRY, Names

_FLOAT = ir.DataType.FLOAT


def open_bodies(model: ir.Model) -> bool:
    """Mark those with heavy layers, and give all that is in them a name of its own."""
    opened = set(_worth_opening(model.graph))
    if not opened:
        return False
    nodes, values = Names(), Names()
    for graph in graphs_of(model):
        graph.meta[OPEN] = graph in opened
        made = (value for node in graph for value in node.outputs if value.name)
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values(), *made)):
            value.name = values.claim(name_of(value))
        for node in graph:
            node.name = nodes.claim(name_of(node))
    lift_constants(model)
    return True


def _worth_opening(graph: ir.Graph) -> Iterator[ir.Graph]:
    for node in graph:
        for body in bodies_of(node) if is_standard(node, "If", "Loop", "Scan") else ():
            if any(map(_may_be_heavy, body.all_nodes())):
                yield body
                # Every step of a Scan must give a log of one length, which a branch would not.
                yield from () if node.op_type == "Scan" else _worth_opening(body)


def _may_be_heavy(node: ir.Node) -> bool:
    if node.op_type == "Gather":
        return node.inputs[0] is not None and node.inputs[0].is_initializer()
    return node.op_type in WITH_WEIGHTS


def _callers(model: ir.Model) -> dict[ir.Graph, ir.Node]:
    return {body: node for node in model.graph.all_nodes() for body in bodies_of(node)}


class Logs:
    """Brings the values of tensors in bodies out to the main graph."""

    def __init__(self, model: ir.Model, editor: Editor) -> None:
        self._editor, self._callers = editor, _callers(model)
        self._end, self._nothing = (
            editor.constant("log", np.array([each], np.float32))
            for each in (END_OF_SHAPE, NO_ENTRY)
        )
        self._flat = editor.constant("log", np.array([-1], np.int64))

    def of(self, values: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
        """The log of each, in the main graph."""
        logs = {name: self._entry(value) for name, value in values.items()}
        for name in logs:
            while (body := logs[name].graph) in self._callers:
                assert isinstance(body, ir.Graph)
                logs[name] = _as_log(self._out_of(self._callers[body], body, logs[name]))
        return logs

    def _entry(self, value: ir.Value) -> ir.Value:
        graph = value.graph
        assert isinstance(graph, ir.Graph)
        shape = self._add(graph, "Cast", self._add(graph, "Shape", value), to=_FLOAT)
        elements = self._add(graph, "Reshape", value, self._flat)
        return self._add(graph, "Concat", shape, self._end, elements, axis=0)

    def _out_of(self, caller: ir.Node, body: ir.Graph, log: ir.Value) -> ir.Value:
        assert caller.graph is not None
        place = len(caller.outputs)
        if caller.op_type == "If":
            for each in bodies_of(caller):
                own = log if each is body else self._add(each, "Identity", self._nothing)
                each.outputs.append(_as_log(own))
        elif caller.op_type == "Loop":  # carried, since its steps may differ in size
            place = len(caller.inputs) - 2
            body.inputs.append(so_far := _as_log(ir.Value()))
            self._editor.rename(so_far, "log")
            body.outputs.insert(1 + place, _as_log(self._add(body, "Concat", so_far, log, axis=0)))
            self._editor.set_input(caller, len(caller.inputs), self._nothing)
        else:
            body.outputs.append(_as_log(log))
            for name in {"scan_output_axes", "scan_output_directions"} & caller.attributes.keys():
                caller.attributes.add(ir.AttrInt64s(name, [*caller.attributes[name].value, 0]))
        return self._add(caller.graph, "Reshape", self._new_output(caller, place), self._flat)

    def _new_output(self, node: ir.Node, place: int) -> ir.Value:
        """Outputs can only be added at the end, so the names after the place move along."""
        node.resize_outputs(len(node.outputs) + 1)
        self._editor.rename(node.outputs[-1], "log")
        for at in range(len(node.outputs) - 1, place, -1):
            self._editor.hand_over(node.outputs[at - 1], node.outputs[at])
        node.outputs[place].type = node.outputs[place].shape = None
        return node.outputs[place]

    def _add(self, graph: ir.Graph, type: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        return self._editor.value(graph, type, inputs, "log", **attributes)


def _as_log(value: ir.Value) -> ir.Value:
    value.type, value.shape = ir.TensorType(_FLOAT), ir.Shape([None])
    return value


def sink_constants(model: ir.Model) -> None:
    """Each goes into the innermost graph around all its readers, where optimizers look for it."""
    callers = _callers(model)

    def way_to(graph: ir.Graph | None) -> list[ir.Graph]:
        assert graph is not None
        return [*way_to(callers[graph].graph), graph] if graph in callers else [graph]

    for value in list(model.graph.initializers.values()):
        ways = (way_to(each) for each in dict.fromkeys(use.node.graph for use in value.uses()))
        shared = [step[0] for step in zip(*ways, strict=False) if len(set(step)) == 1]
        if shared[1:] and not value.is_graph_output():
            del model.graph.initializers[name_of(value)]
            shared[-1].register_initializer(value)
