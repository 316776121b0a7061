"""Narrow models of any depth, as ONNX and as TFLite, for tests of how work grows with depth."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.tiny_models import TfliteBuilder

WIDTH, TOKENS, HEADS, SIDE = 8, 4, 2, 4
SHARED_WIDTH = 64
"""Smaller weights do not count as shared."""
NODES_IN_A_BLOCK = {"mlp": 3, "convolutions": 3, "transformer": 22, "branches": 4, "unrolled": 4}


def sample_shape(kind, suffix):
    """Return the shape of the model's input `x`."""
    if kind == "convolutions":
        return (1, SIDE, SIDE, WIDTH) if suffix == ".tflite" else (1, WIDTH, SIDE, SIDE)
    return {"transformer": (1, TOKENS, WIDTH), "unrolled": (1, SHARED_WIDTH)}.get(kind, (1, WIDTH))


def write_deep(path, kind, blocks):
    """Write a stack of residual blocks, in the format that the path's suffix names."""
    stack = (_TfliteStack if path.suffix == ".tflite" else _OnnxStack)(blocks)
    shape = sample_shape(kind, path.suffix)
    stream = stack.start(shape)
    layers = {
        "mlp": stack.dense,
        "convolutions": stack.convolution,
        "branches": stack.dense_in_a_branch,
        "unrolled": stack.shared_dense,
    }
    for _ in range(blocks):
        if kind == "transformer":
            stream = stack.add(stream, _attention(stack, stream))
            stream = stack.add(stream, stack.dense(stack.relu(stack.dense(stream))))
        else:
            stream = stack.add(stream, stack.relu(layers[kind](stream)))
    if kind == "transformer":
        stream = stack.first_token(stream)
    return stack.write(path, stream)


def _attention(stack, stream):
    in_heads = (1, TOKENS, HEADS, WIDTH // HEADS)
    queries, keys, values = (
        stack.transpose(stack.reshape(stack.dense(stream), in_heads), order)
        for order in ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3))
    )
    shares = stack.softmax(stack.halve(stack.product(queries, keys)))
    mixed = stack.transpose(stack.product(shares, values), (0, 2, 1, 3))
    return stack.dense(stack.reshape(mixed, (1, TOKENS, WIDTH)))


class _Stack:
    def __init__(self, blocks):
        self._random, self._blocks = np.random.default_rng(0), blocks

    def weights(self, *shape):
        """Draw weights so small that the residual stream keeps its size at any depth."""
        spread = 1 / (self._blocks * np.prod(shape[1:]) ** 0.5)
        return self._random.normal(0, spread, shape).astype(np.float32)


class _OnnxStack(_Stack):
    def start(self, shape):
        self._nodes, self._constants = [], []
        self._input = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
        self._output_shape = shape
        return "x"

    def _node(self, type, *operands, **attributes):
        name, inputs = f"t{len(self._nodes)}", []
        for slot, operand in enumerate(operands):
            if not isinstance(operand, str):
                self._constants.append(numpy_helper.from_array(operand, f"{name}_{slot}"))
            inputs.append(operand if isinstance(operand, str) else f"{name}_{slot}")
        self._nodes.append(helper.make_node(type, inputs, [name], f"{name}/{type}", **attributes))
        return name

    def dense(self, data):
        return self._node("MatMul", data, self.weights(WIDTH, WIDTH))

    def shared_dense(self, data):
        """Multiply by the one shared matrix, and by a Constant node, as PyTorch exports them."""
        if not self._constants:
            matrix = self.weights(SHARED_WIDTH, SHARED_WIDTH)
            self._constants.append(numpy_helper.from_array(matrix, "shared"))
        factor = self._node("Constant", value=numpy_helper.from_array(np.array(0.5, np.float32)))
        return self._node("Mul", self._node("MatMul", data, "shared"), factor)

    def dense_in_a_branch(self, data):
        """Multiply inside an If whose test always holds. Every branch has the same names."""
        matrix = numpy_helper.from_array(self.weights(WIDTH, WIDTH), "w")
        result = helper.make_tensor_value_info("out", onnx.TensorProto.FLOAT, (1, WIDTH))
        product = helper.make_node("MatMul", [data, "w"], ["out"], "product")
        negation = helper.make_node("Neg", [data], ["out"], "negation")
        if not self._nodes:
            self._test = self._node(
                "Less", self._node("ReduceMax", data, keepdims=0), np.array(1e9, "f")
            )
        return self._node(
            "If",
            self._test,
            then_branch=helper.make_graph([product], "then", [], [result], [matrix]),
            else_branch=helper.make_graph([negation], "else", [], [result]),
        )

    def convolution(self, data):
        return self._node("Conv", data, self.weights(WIDTH, WIDTH, 3, 3), pads=[1] * 4)

    def relu(self, data):
        return self._node("Relu", data)

    def add(self, first, second):
        return self._node("Add", first, second)

    def halve(self, data):
        return self._node("Mul", data, np.array(0.5, np.float32))

    def product(self, first, second):
        return self._node("MatMul", first, second)

    def softmax(self, data):
        return self._node("Softmax", data, axis=-1)

    def reshape(self, data, shape):
        return self._node("Reshape", data, np.int64(shape))

    def transpose(self, data, order):
        return self._node("Transpose", data, perm=order)

    def first_token(self, data):
        self._output_shape = (1, WIDTH)
        return self._node("Gather", data, np.array(0), axis=1)

    def write(self, path, result):
        output = helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, self._output_shape)
        graph = helper.make_graph(self._nodes, "deep", [self._input], [output], self._constants)
        opsets = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
        return path


class _TfliteStack(_Stack):
    def start(self, shape):
        self._builder = TfliteBuilder()
        self._schema = self._builder.schema
        return self._builder.tensor("x", shape)

    def _shape(self, tensor):
        return self._builder.current.tensors[tensor].shape

    def _node(self, type, *operands, shape=None, options=None, version=1):
        builder = self._builder
        name = f"t{len(builder.current.operators)}"
        inputs = [
            operand
            if isinstance(operand, int)
            else builder.tensor(
                f"{name}_{slot}", operand.shape, operand.dtype.name.upper(), operand
            )
            for slot, operand in enumerate(operands)
        ]
        result = builder.tensor(name, shape or self._shape(inputs[0]))
        builder.operator(type, inputs, [result], options, version)
        return result

    def dense(self, data):
        options = self._schema.FullyConnectedOptionsT(keepNumDims=True)
        weights = self.weights(WIDTH, WIDTH)
        return self._node("FULLY_CONNECTED", data, weights, -1, options=options, version=5)

    def shared_dense(self, data):
        if not self._builder.current.operators:
            matrix = self.weights(SHARED_WIDTH, SHARED_WIDTH)
            self._shared = self._builder.tensor("shared", matrix.shape, data=matrix)
        options = self._schema.FullyConnectedOptionsT()
        return self.halve(self._node("FULLY_CONNECTED", data, self._shared, -1, options=options))

    def dense_in_a_branch(self, data):
        builder, main = self._builder, self._builder.current
        first = len(builder.model.subgraphs)
        for layer in (self.dense, self.relu):
            builder.subgraph()
            given = builder.tensor("given", (1, WIDTH))
            builder.ends([given], [layer(given)])
        builder.current = main
        options = self._schema.IfOptionsT(first, first + 1)
        return self._node("IF", np.array([True]), data, shape=(1, WIDTH), options=options)

    def convolution(self, data):
        options = self._schema.Conv2DOptionsT(strideW=1, strideH=1)
        weights, bias = self.weights(WIDTH, 3, 3, WIDTH), np.zeros(WIDTH, np.float32)
        return self._node("CONV_2D", data, weights, bias, options=options)

    def relu(self, data):
        return self._node("RELU", data)

    def add(self, first, second):
        return self._node("ADD", first, second, options=self._schema.AddOptionsT())

    def halve(self, data):
        half = np.array(0.5, np.float32)
        return self._node("MUL", data, half, options=self._schema.MulOptionsT())

    def product(self, first, second):
        shape = (*self._shape(first)[:-1], self._shape(second)[-1])
        options = self._schema.BatchMatMulOptionsT()
        return self._node("BATCH_MATMUL", first, second, shape=shape, options=options)

    def softmax(self, data):
        return self._node("SOFTMAX", data, options=self._schema.SoftmaxOptionsT(1.0))

    def reshape(self, data, shape):
        return self._node("RESHAPE", data, np.int32(shape), shape=shape)

    def transpose(self, data, order):
        shape = [self._shape(data)[axis] for axis in order]
        return self._node("TRANSPOSE", data, np.int32(order), shape=shape)

    def first_token(self, data):
        bounds = map(np.int32, ([0, 0, 0], [0, 1, 0], [1, 1, 1]))
        options = self._schema.StridedSliceOptionsT(beginMask=5, endMask=5, shrinkAxisMask=2)
        return self._node("STRIDED_SLICE", data, *bounds, shape=(1, WIDTH), options=options)

    def write(self, path, result):
        self._builder.ends([0], [result])
        return self._builder.write(path)
