"""Brings the values of tensors in the subgraphs of If, Loop and Scan out, for a probe."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.constants import subgraphs_of
from narrowgauge.formats.onnx.quantizing.editor import ModelEditor
from narrowgauge.quantize.subgraphs import END_OF_SHAPE, NO_ENTRY

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_PIECES = 32


class Logs:
    """Adds the nodes that log tensors in subgraphs, and hands the logs out to the main graph."""

    def __init__(self, editor: ModelEditor) -> None:
        self._editor = editor
        self._end, self._nothing = (
            editor.constant("log", np.array([mark], np.float32))
            for mark in (END_OF_SHAPE, NO_ENTRY)
        )
        self._flat = editor.constant("log", np.array([-1], np.int64))

    def of(self, values: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
        """Return the log of each value, in the main graph."""
        entries: dict[ir.Graph, dict[str, ir.Value]] = defaultdict(dict)
        for name, value in values.items():
            assert isinstance(value.graph, ir.Graph)
            entries[value.graph][name] = self._entry(value.graph, value)
        return self._gathered(self._editor.graph, entries)

    def _entry(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        shape = self._add(graph, "Cast", self._add(graph, "Shape", value), to=_FLOAT)
        elements = self._add(graph, "Reshape", value, self._flat)
        return self._add(graph, "Concat", shape, self._end, elements, axis=0)

    def _gathered(
        self, graph: ir.Graph, entries: Mapping[ir.Graph, Mapping[str, ir.Value]]
    ) -> dict[str, ir.Value]:
        """Return the graph's own entries, and the logs of all the subgraphs inside it."""
        logs = dict(entries.get(graph, {}))
        for caller in list(graph):
            for subgraph in subgraphs_of(caller):
                if inner := self._gathered(subgraph, entries):
                    ways_out = {"If": self._out_of_if, "Loop": self._out_of_loop}
                    way_out = ways_out.get(caller.op_type, self._out_of_scan)
                    outer = way_out(graph, caller, subgraph, list(inner.values()))
                    logs.update(zip(inner, map(_as_log, outer), strict=True))
        return logs

    def _out_of_if(
        self, graph: ir.Graph, caller: ir.Node, subgraph: ir.Graph, logs: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Return logs from an If. The other branch returns empty ones in their place."""
        for branch in subgraphs_of(caller):
            for log in logs:
                given = log if branch is subgraph else self._add(branch, "Identity", self._nothing)
                branch.outputs.append(_as_log(given))
        return self._flattened(graph, self._new_outputs(caller, len(caller.outputs), len(logs)))

    def _out_of_scan(
        self, graph: ir.Graph, caller: ir.Node, subgraph: ir.Graph, logs: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Return logs from a Scan, as further scan outputs."""
        subgraph.outputs.extend(map(_as_log, logs))
        for name in {"scan_output_axes", "scan_output_directions"} & caller.attributes.keys():
            settings = [*caller.attributes[name].value, *(0 for _ in logs)]
            caller.attributes.add(ir.AttrInt64s(name, settings))
        return self._flattened(graph, self._new_outputs(caller, len(caller.outputs), len(logs)))

    def _out_of_loop(
        self, graph: ir.Graph, caller: ir.Node, subgraph: ir.Graph, logs: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Carry each log as a sequence of 32 pieces, since its steps may differ in size.

        A step appends its entry and joins two neighbouring pieces: the last two at every second
        step, the two before them at every fourth, and so on. Each piece is then about twice as
        long as the next, and n steps copy each value only about log n times.
        """
        carried = len(caller.inputs) - 2
        first = self._pair_to_join(subgraph, step=subgraph.inputs[0])
        second = self._add(subgraph, "Add", first, self._integer(1))
        for offset, log in enumerate(logs):
            subgraph.inputs.append(before := _as_sequence(ir.Value()))
            self._editor.rename(before, "log")
            pieces = self._add(subgraph, "SequenceInsert", before, log)
            pair = (self._add(subgraph, "SequenceAt", pieces, place) for place in (first, second))
            joined = self._add(subgraph, "Concat", *pair, axis=0)
            for place in (second, first):
                pieces = self._add(subgraph, "SequenceErase", pieces, place)
            after = self._add(subgraph, "SequenceInsert", pieces, joined, first)
            subgraph.outputs.insert(1 + carried + offset, _as_sequence(after))
        empty = self._editor.value(caller, "SequenceConstruct", [self._nothing] * _PIECES, "log")
        caller.resize_inputs(2 + carried + len(logs))
        for offset in range(len(logs)):
            caller.replace_input_with(2 + carried + offset, empty)
        final = self._new_outputs(caller, carried, len(logs))
        return [self._add(graph, "ConcatFromSequence", pieces, axis=0) for pieces in final]

    def _pair_to_join(self, subgraph: ir.Graph, step: ir.Value) -> ir.Value:
        """Count the powers of two that do not divide the number of steps done."""
        powers = self._editor.constant("log", 2 ** np.arange(1, _PIECES, dtype=np.int64))
        remainders = self._add(
            subgraph, "Mod", self._add(subgraph, "Add", step, self._integer(1)), powers
        )
        is_left = self._add(subgraph, "Greater", remainders, self._integer(0))
        return self._add(
            subgraph, "ReduceSum", self._add(subgraph, "Cast", is_left, to=_INT64), keepdims=0
        )

    def _new_outputs(self, node: ir.Node, place: int, count: int) -> Sequence[ir.Value]:
        """Insert outputs. They can only be added at the end, so the later names move along."""
        before = len(node.outputs)
        node.resize_outputs(before + count)
        outputs = node.outputs
        for added in outputs[before:]:
            self._editor.rename(added, "log")
        for position in reversed(range(place, before)):
            self._editor.hand_over(outputs[position], outputs[position + count])
        for inserted in outputs[place : place + count]:
            inserted.type = inserted.shape = None
        return outputs[place : place + count]

    def _flattened(self, graph: ir.Graph, values: Sequence[ir.Value]) -> list[ir.Value]:
        return [self._add(graph, "Reshape", value, self._flat) for value in values]

    def _integer(self, value: int) -> ir.Value:
        return self._editor.constant("log", np.array(value, np.int64))

    def _add(self, graph: ir.Graph, type: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        return self._editor.value(graph, type, inputs, "log", **attributes)


def _as_log(value: ir.Value) -> ir.Value:
    value.type, value.shape = ir.TensorType(_FLOAT), ir.Shape([None])
    return value


def _as_sequence(value: ir.Value) -> ir.Value:
    value.type = ir.SequenceType(ir.TensorType(_FLOAT))
    return value
