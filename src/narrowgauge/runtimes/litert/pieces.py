"""Tiny TFLite models: one operator of a larger model, or one made up."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from narrowgauge.graph.tensor import Array
from narrowgauge.runtimes.litert.state import TYPES


class Pieces:
    def __init__(self, content: bytes, subgraph: int) -> None:
        self._model = schema.ModelT.InitFromPackedBuf(content, 0)
        for buffer in self._model.buffers:
            if buffer.offset > 1:  # stored after the flatbuffer
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        self._graph = self._model.subgraphs[subgraph]
        self.operators = self._graph.operators or []
        # Operators that only unpack weights, which a delegate does once, while loading.
        self._unpackers: dict[int, Any] = {}
        for operator in self.operators:
            unpacks = self.type_of(operator) in ("DEQUANTIZE", "DENSIFY")
            if unpacks and self.is_fixed(operator.inputs[0]):
                self._unpackers[operator.outputs[0]] = operator

    def type_of(self, operator: Any) -> str:
        code = self._model.operatorCodes[operator.opcodeIndex]
        return str(TYPES.get(max(code.builtinCode, code.deprecatedBuiltinCode), "CUSTOM"))

    def tensor(self, index: int) -> Any:
        return self._graph.tensors[index]

    def zeros(self, index: int) -> Array:
        """A stand-in for the tensor's values."""
        tensor = self.tensor(index)
        name = next(name for name, code in vars(schema.TensorType).items() if code == tensor.type)
        return np.zeros(() if tensor.shape is None else tensor.shape, name.lower())

    def is_fixed(self, index: int) -> bool:
        data = self._model.buffers[self.tensor(index).buffer].data
        return (data is not None and len(data) > 0) or index in self._unpackers

    def varying_inputs(self, operator: Any) -> list[int]:
        inputs = dict.fromkeys(int(index) for index in operator.inputs if index >= 0)
        return [
            each for each in inputs if not (self.is_fixed(each) or self.tensor(each).isVariable)
        ]

    def alone(self, operator: Any, values: Mapping[int, Array]) -> bytes:
        """A model of this operator only, whose inputs are shaped like `values`."""
        operators = [copy.copy(each) for each in (*self._unpacking(operator), operator)]
        roles = ("inputs", "outputs", "intermediates")
        lists = [(each, role) for each in operators for role in roles]
        lists = [(each, role) for each, role in lists if getattr(each, role) is not None]
        used = sorted({int(index) for each, role in lists for index in getattr(each, role)} - {-1})
        places = {-1: -1} | {index: place for place, index in enumerate(used)}
        for each, role in lists:
            setattr(each, role, [places[index] for index in getattr(each, role)])
        tensors = [copy.copy(self.tensor(index)) for index in used]
        buffers = [schema.BufferT(), *(self._model.buffers[each.buffer] for each in tensors)]
        for place, tensor in enumerate(tensors):
            tensor.buffer = place + 1
        for index, value in values.items():
            tensors[places[index]].shape = list(value.shape)
        codes = [self._model.operatorCodes[each.opcodeIndex] for each in operators]
        for place, each in enumerate(operators):
            each.opcodeIndex = place
        return _packed(tensors, buffers, codes, operators, [places[index] for index in values])

    def _unpacking(self, operator: Any) -> list[Any]:
        direct = [self._unpackers[index] for index in operator.inputs if index in self._unpackers]
        return [step for each in direct for step in (*self._unpacking(each), each)]


def smallest_model() -> bytes:
    tensors = [schema.TensorT(shape=[1, 2, 2, 4], name=name) for name in ("in", "out")]
    relu = schema.BuiltinOperator.RELU
    code = schema.OperatorCodeT(deprecatedBuiltinCode=relu, builtinCode=relu)
    operator = schema.OperatorT(inputs=[0], outputs=[1])
    return _packed(tensors, [schema.BufferT()], [code], [operator], [0])


def _packed(
    tensors: Sequence[Any],
    buffers: Sequence[Any],
    codes: Sequence[Any],
    operators: Sequence[Any],
    inputs: Sequence[int],
) -> bytes:
    graph = schema.SubGraphT(
        tensors=tensors, inputs=inputs, outputs=operators[-1].outputs, operators=operators
    )
    model = schema.ModelT(version=3, operatorCodes=codes, subgraphs=[graph], buffers=buffers)
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
