"""Samples, records and tiny models for the metric tests."""

from types import SimpleNamespace

import numpy as np
import onnx

from narrowgauge.data.samples import Sample
from tests.support.opening import open_gate


def sample(label=None, inputs=None, **more):
    return Sample("sample", inputs or {"x": np.zeros((1, 4), np.float32)}, label, **more)


def seen(values, labels=None, name="output", **more):
    """One (sample, outputs) for each row."""
    labels = [None] * len(values) if labels is None else labels
    return [
        (sample(label, **more), {name: np.asarray(value, np.float32)[None]})
        for value, label in zip(values, labels, strict=True)
    ]


def gate(pairs, unasked=False, model=None, **options):
    labelled = pairs[0][0].label is not None
    samples = SimpleNamespace(labelled=labelled, labels_unasked=unasked, class_names=None)
    return open_gate(samples, pairs[:16], model, **options)


def chosen(pairs, **options):
    """The main metric."""
    return gate(pairs, **options).metrics[0]


def records(metric, reference, candidate=None):
    return [
        metric.observe(each, outputs, expected)
        for (each, expected), (_, outputs) in zip(reference, candidate or reference, strict=True)
    ]


def score(pairs, **options):
    metric = chosen(pairs, **options)
    return metric.score(records(metric, pairs))


def drop(metric, reference, candidate, alpha=0.05):
    return metric.drop(records(metric, reference), records(metric, reference, candidate), alpha)


def classifier(rng, count, classes=10, sharpness=3.0):
    """Logits, and labels drawn from their softmax, so that the model is well calibrated."""
    logits = rng.normal(0, sharpness, (count, classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def identity_model(path, shape, output="logits"):
    ports = [
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name in ("x", output)
    ]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Identity", ["x"], [output])], "g", *ports
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path
