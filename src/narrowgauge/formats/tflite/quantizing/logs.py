"""Brings the values of tensors in the subgraphs of IF and WHILE out, for a probe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from narrowgauge.formats.tflite.flatbuffer import changed
from narrowgauge.formats.tflite.quantizing.editable import TfliteNode, TfliteSubgraph, TfliteValue
from narrowgauge.formats.tflite.quantizing.subgraphs import called_by
from narrowgauge.quantize.subgraphs import END_OF_SHAPE, NO_ENTRY

_ROUND, _LEVELS = 8, 5
"""A round has at most 8 steps, or 8 rounds of the level below: 32,768 steps at the top level."""


def logs_of(
    subgraphs: list[TfliteSubgraph], outer: int, wanted: Mapping[int, list[str]]
) -> dict[str, str]:
    """Edit and extend `subgraphs`, so that `outer` has a log of each wanted tensor below it."""
    subgraph, outer_logs = subgraphs[outer], dict[str, str]()
    for position, caller in enumerate(list(subgraph.nodes)):
        for index in (called for called in called_by(caller) if called in wanted):
            entries = {name: _entry(subgraphs[index], name) for name in wanted[index]}
            if logs := entries | logs_of(subgraphs, index, wanted):
                way_out = _out_of_if if caller.type == "IF" else _out_of_while
                subgraph.nodes[position] = way_out(
                    subgraphs, subgraph, subgraph.nodes[position], index, [*logs.values()]
                )
                outer_logs.update(
                    zip(logs, subgraph.nodes[position].outputs[-len(logs) :], strict=True)
                )
    return outer_logs


def _out_of_if(
    subgraphs: list[TfliteSubgraph],
    outer: TfliteSubgraph,
    caller: TfliteNode,
    index: int,
    logs: Sequence[str],
) -> TfliteNode:
    """Return an IF that also gives these logs. Its other branch gives empty ones."""
    for called in called_by(caller):
        branch = subgraphs[called]
        for log in logs:
            given = log if called == index else _joined(branch, _mark(branch, NO_ENTRY))
            branch.outputs.append(given)
    return replace(caller, outputs=(*caller.outputs, *(_open_vector(outer) for _ in logs)))


def _out_of_while(
    subgraphs: list[TfliteSubgraph],
    outer: TfliteSubgraph,
    caller: TfliteNode,
    index: int,
    logs: Sequence[str],
) -> TfliteNode:
    """Run the loop in nested rounds, each of which starts its own logs afresh.

    A WHILE can only carry a log, and copies it at every step. In rounds, a step copies only the
    few steps of its own round, and a long log is copied only once for many steps.
    """
    test = subgraphs[caller.option("cond_subgraph_index")].copy()
    step = subgraphs[index]
    state = [step.values[name] for name in step.inputs]
    _carry_logs(step, logs)
    # The test is asked again as each round begins, which must not change the model's state.
    has_effect = any(node.type == "ASSIGN_VARIABLE" for node in test.nodes)
    for _ in range(0 if has_effect else _LEVELS):
        round_ = TfliteSubgraph(
            step.schema, changed(step.table, name="log/round"), {}, [], [], [], []
        )
        round_.inputs = [
            round_.add(f"state/{position}", TfliteValue(v.table))
            for position, v in enumerate(state)
        ]
        round_.outputs = [
            round_.add(f"next/{position}", TfliteValue(v.table)) for position, v in enumerate(state)
        ]
        subgraphs.append(_test_of_logging_loop(test, len(logs), limit=_ROUND))
        loop = replace(caller, inputs=tuple(round_.inputs), outputs=tuple(round_.outputs))
        round_.nodes.append(loop := _logging(round_, loop, len(subgraphs) - 1, index, len(logs)))
        _carry_logs(round_, loop.outputs[-len(logs) :])
        subgraphs.append(round_)
        index = len(subgraphs) - 1
    subgraphs.append(_test_of_logging_loop(test, len(logs), limit=None))
    return _logging(outer, caller, len(subgraphs) - 1, index, len(logs))


def _carry_logs(step: TfliteSubgraph, logs: Sequence[str]) -> None:
    """Add a count of steps to a loop's state, and after it the logs, to which each step appends."""
    count, counted = _scalar(step, "INT32"), _scalar(step, "INT32")
    adding = step.schema.new("AddOptions")
    step.nodes.append(step.node("ADD", [count, _integer(step, 1)], counted, options=adding))
    step.inputs.append(count)
    step.outputs.append(counted)
    for log in logs:
        step.inputs.append(so_far := _open_vector(step))
        step.outputs.append(_joined(step, so_far, log))


def _test_of_logging_loop(original: TfliteSubgraph, logs: int, limit: int | None) -> TfliteSubgraph:
    """Copy a loop's test for the state of `_carry_logs`. It also fails after `limit` steps."""
    test = original.copy()
    test.inputs += [count := _scalar(test, "INT32"), *(_open_vector(test) for _ in range(logs))]
    if limit is not None:
        (goes_on,) = test.outputs
        has_room, both = (
            _scalar(test, "BOOL"),
            test.add("log", TfliteValue(test.values[goes_on].table)),
        )
        test.nodes += [
            test.node("LESS", [count, _integer(test, limit)], has_room),
            test.node("LOGICAL_AND", [goes_on, has_room], both),
        ]
        test.outputs = [both]
    return test


def _logging(
    outer: TfliteSubgraph, loop: TfliteNode, test: int, step: int, logs: int
) -> TfliteNode:
    """Return the WHILE with these subgraphs, starting from a count of zero and empty logs."""
    options = changed(
        loop.table.builtin_options, cond_subgraph_index=test, body_subgraph_index=step
    )
    return replace(
        loop,
        table=changed(loop.table, builtin_options=options),
        inputs=(*loop.inputs, _integer(outer, 0), *(_mark(outer, NO_ENTRY) for _ in range(logs))),
        outputs=(
            *loop.outputs,
            _scalar(outer, "INT32"),
            *(_open_vector(outer) for _ in range(logs)),
        ),
    )


def _entry(subgraph: TfliteSubgraph, tensor: str) -> str:
    """Append the operators that make one log entry of a tensor: its shape and its values."""
    sizes, as_floats, flat = (
        _open_vector(subgraph, "INT32"),
        _open_vector(subgraph),
        _open_vector(subgraph),
    )
    target = _added(subgraph, subgraph.constant(np.array([-1], np.int32)))
    options = subgraph.schema.new("ShapeOptions", out_type="INT32")
    subgraph.nodes += [
        subgraph.node("SHAPE", [tensor], sizes, options=options),
        subgraph.node("CAST", [sizes], as_floats),
        subgraph.node("RESHAPE", [tensor, target], flat),
    ]
    return _joined(subgraph, as_floats, _mark(subgraph, END_OF_SHAPE), flat)


def _joined(subgraph: TfliteSubgraph, *parts: str) -> str:
    options = subgraph.schema.new("ConcatenationOptions")
    subgraph.nodes.append(
        subgraph.node("CONCATENATION", parts, _open_vector(subgraph), options=options)
    )
    return subgraph.nodes[-1].name


def _mark(subgraph: TfliteSubgraph, value: float) -> str:
    return _added(subgraph, subgraph.constant(np.array([value], np.float32)))


def _integer(subgraph: TfliteSubgraph, value: int) -> str:
    return _added(subgraph, subgraph.constant(np.array(value, np.int32)))


def _scalar(subgraph: TfliteSubgraph, type: str) -> str:
    return _added(
        subgraph, TfliteValue(subgraph.schema.new("Tensor", shape=[], type=type, has_rank=True))
    )


def _open_vector(subgraph: TfliteSubgraph, type: str = "FLOAT32") -> str:
    table = subgraph.schema.new("Tensor", shape=[1], shape_signature=[-1], type=type, has_rank=True)
    return _added(subgraph, TfliteValue(table))


def _added(subgraph: TfliteSubgraph, value: TfliteValue) -> str:
    return subgraph.add(f"log/{len(subgraph.values)}", value)
