"""ONNX's own backend test cases, in every form that meets a rewrite or a change of opset.

ONNX Runtime by itself runs each form before and after, so a form need only be one that it accepts.
"""

import pkgutil
import warnings
from contextlib import suppress
from functools import cache
from importlib import import_module

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, defs, helper, numpy_helper
from onnx.backend.test.case import node as catalogue
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from narrowgauge.errors import ModelError
from narrowgauge.formats.onnx.quantizing.opset import FOUR_BITS
from narrowgauge.formats.onnx.quantizing.source import OnnxSource
from narrowgauge.formats.onnx.save import save_model

OLDEST_OPSET = 7  # that the runtime promises to run
RANDOM = ("Bernoulli", "Multinomial", "Random", "training_dropout")


def modules():
    """ONNX has a module of cases for each operator."""
    return [each.name for each in pkgutil.iter_modules(catalogue.__path__)]


@cache
def cases(module):
    """Those that take plain tensors and are not random. Importing a module makes its cases."""
    before = len(catalogue._NodeTestCases)
    with warnings.catch_warnings(action="ignore"):
        import_module(f"{catalogue.__name__}.{module}")
    return [
        case
        for case in catalogue._NodeTestCases[before:]
        if all(
            isinstance(each, np.ndarray | np.generic | TensorProto) for each in case.data_sets[0][0]
        )
        and not any(word in f"{case.name} {operators(case)}" for word in RANDOM)
    ]


def operators(case):
    return {node.op_type for node in case.model.graph.node}


def forms(case):
    """Each form's name, model and inputs."""
    names = [each.name for each in case.model.graph.input]
    given = dict(zip(names, map(_array, case.data_sets[0][0]), strict=True))
    for opset, model in at_each_opset(case.model, given):
        feed = {each.name: given[each.name] for each in model.graph.input}
        for name, form, rest in variants(model, feed):
            yield f"{case.name}, opset {opset}, {name}", form, rest
        result = case.data_sets[0][1][0]
        if operators(case) in ({"Conv"}, {"Gemm"}) and opset >= 11 and result.ndim > 1:
            form = among_neighbours(model, feed, result.shape[1])
            yield f"{case.name}, opset {opset}, fused", form, dict(list(feed.items())[:1])


def _array(given):
    return numpy_helper.to_array(given) if isinstance(given, TensorProto) else np.asarray(given)


def variants(model, feed):
    """As it is, in other types, with constants for inputs, and inside a branch."""
    model = _copy(model)
    model.ir_version = min(max(model.ir_version, 4), 10)
    for value in model.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    yield "plain", model, feed
    yield "constant", with_constants(model, feed), {}
    if len(feed) > 1:
        first, *others = feed
        constants = {name: feed[name] for name in others}
        yield "weighted", with_constants(model, constants), {first: feed[first]}
    if model.opset_import[0].version < FOUR_BITS:
        yield "in a branch", in_a_branch(model), feed
        yield "of unknown rank", _without_ranks(model), feed
    if any(array.dtype in (np.float32, np.float16) for array in feed.values()):
        yield "float64", *retyped(model, feed, np.float64)
        half, halves = retyped(model, feed, np.float16)
        yield "float16", _with_float16_product(half), halves


def _copy(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def at_each_opset(model, given):
    """A single operator in each of its versions. A function's expansion is left as it is."""
    own = next((each.version for each in model.opset_import if not each.domain), None)
    if own is None or len(model.graph.node) != 1:
        yield own, model
        return
    schemas = {}
    for opset in range(own, OLDEST_OPSET - 1, -1):
        with suppress(defs.SchemaError):
            schema = defs.get_schema(model.graph.node[0].op_type, opset)
            schemas[max(schema.since_version, OLDEST_OPSET)] = schema
    for opset, schema in schemas.items():
        older = _copy(model)
        for each in older.opset_import:
            each.version = each.version if each.domain else opset
        _respell(older.graph, schema, own, given)
        yield opset, older


def _respell(graph, schema, own, given):
    """Inputs such as Pad's pads were attributes once. What did not exist yet is left out."""
    (node,) = graph.node
    formal = [each.name for each in defs.get_schema(node.op_type, own).inputs]
    older = [each.name for each in schema.inputs]
    kept = [each for each in node.attribute if each.name in schema.attributes]
    del node.attribute[:]
    node.attribute.extend(kept)
    if not set(older) < set(formal):
        return
    tensors = dict(zip(formal, node.input, strict=False))
    node.input[:] = [tensors.pop(name, "") for name in older]
    for name, tensor in tensors.items():
        name = {"constant_value": "value", "K": "k"}.get(name, name)
        if tensor and name in schema.attributes and given[tensor].size:
            kind, values = schema.attributes[name].type.name, given[tensor].ravel().tolist()
            values = list(map(float, values)) if kind.startswith("FLOAT") else values
            node.attribute.append(helper.make_attribute(name, values if "S" in kind else values[0]))
    for value in [each for each in graph.input if each.name not in node.input]:
        graph.input.remove(value)


def with_constants(model, constants):
    """The outputs pass through an Identity, since a rewrite leaves a model's own outputs alone."""
    model = _copy(model)
    graph = model.graph
    for value in [each for each in graph.input if each.name in constants]:
        graph.initializer.append(numpy_helper.from_array(constants[value.name], value.name))
        graph.input.remove(value)
    for value in graph.output:
        if element := value.type.tensor_type.elem_type:
            node = helper.make_node("Identity", [value.name], [f"{value.name}/out"])
            if element >= TensorProto.BFLOAT16:  # the runtime cannot hand these to NumPy
                node = helper.make_node("Cast", node.input, node.output, to=TensorProto.FLOAT)
                value.type.tensor_type.elem_type = TensorProto.FLOAT
            graph.node.append(node)
            value.name += "/out"
    return model


def among_neighbours(model, feed, channels):
    """A Conv or a Gemm, with all that can be folded into it."""
    (first, data), *weights = feed.items()
    model = with_constants(model, dict(weights))
    graph, random = model.graph, np.random.default_rng(0)
    layer, last = graph.node
    rows = {f"row{at}": 0.5 + random.random(channels, np.float32) for at in range(4)}
    extra = rows | {"factor": rows["row0"].reshape(-1, *[1] * (data.ndim - 2))}
    nodes = [
        layer,
        helper.make_node("BatchNormalization", [layer.output[0], *rows], ["normal"]),
        helper.make_node("Mul", ["factor", "normal"], last.output),
    ]
    if layer.op_type == "Conv":
        extra["sides"] = np.int64([[0, 0, *[side] * (data.ndim - 2)] for side in (1, 2)]).ravel()
        nodes.insert(0, helper.make_node("Pad", [first, "sides"], ["padded"]))
        layer.input[0] = "padded"
    graph.output[0].type.tensor_type.ClearField("shape")
    graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in extra.items())
    graph.CopyFrom(helper.make_graph(nodes, "net", graph.input, graph.output, graph.initializer))
    return model


def in_a_branch(model):
    """Both branches use the same names, as exporters' do."""
    model = _copy(model)
    graph = model.graph
    body = helper.make_graph(graph.node, "body", [], graph.output)
    for value in graph.output:
        value.name += "/out"
    names = [each.name for each in graph.output]
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["yes"], names, then_branch=body, else_branch=body))
    graph.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
    return model


def _without_ranks(model):
    model = _copy(model)
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    return model


def retyped(model, feed, dtype):
    model = _copy(model)
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    with np.errstate(over="ignore"):
        return model, {k: v.astype(dtype) if v.dtype == np.float32 else v for k, v in feed.items()}


def _with_float16_product(model):
    """Only a model that multiplies matrices in float16 is widened."""
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.eye(2, dtype=np.float16), "half"))
    graph.node.append(helper.make_node("MatMul", ["half", "half"], ["halves"]))
    graph.output.append(helper.make_tensor_value_info("halves", TensorProto.FLOAT16, [2, 2]))
    return model


def run(path, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    copies = {name: array.copy() for name, array in feed.items()}  # some kernels write to them
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, copies)


def check(model, feed, folder):
    """Raises if a copy differs. Gives 'same', 'refused', or 'unfit' if the runtime refuses it."""
    original, copy = folder / "original.onnx", folder / "copy.onnx"
    onnx.save(model, original)
    try:
        expected = run(original, feed)
    except Exception:  # the runtime's errors have no common base
        return "unfit"
    try:
        source = OnnxSource(original, ())
        source.write_probe((), copy)
        _assert_same(run(copy, feed), expected)
        if model.opset_import[0].version < FOUR_BITS:
            save_model(source._at_opset_21, copy)
            with suppress(NoKernel):  # as for a float64 LeakyRelu; that candidate is then left out
                _assert_same(run(copy, feed), expected)
    except ModelError as error:
        if "already quantized" in str(error):
            return "unfit"
        if "could not be raised" in str(error):
            return "refused"
        raise
    return "same"


def _assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, list):
            _assert_same(ours, theirs)
        elif theirs is not None and theirs.dtype.kind == "f":
            error = 5e-3 if theirs.dtype == np.float16 else 1e-5
            limit = np.finfo(theirs.dtype).max  # float32's lowest is -inf in float16
            ours, theirs = ours.clip(-limit, limit), theirs.clip(-limit, limit)
            np.testing.assert_allclose(ours, theirs, error, error, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)
