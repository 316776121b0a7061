"""Cuts a part out of a model."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from narrowgauge import formats
from narrowgauge.delivery import Delivery
from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike, locate
from narrowgauge.graph import Graph, Subgraph
from narrowgauge.graph.cut import Cut, cut_between, cut_operators, find_tensor
from narrowgauge.inspection.describing import ends_of
from narrowgauge.options.commands import ExtractOptions
from narrowgauge.options.groups import Indices
from narrowgauge.options.indices import choose_subgraph, parse_indices, read_list
from narrowgauge.report.extraction import Extraction

_FILE_NAME = re.compile(r"[^\W\d].*|.*(/|\.[^\W\d]).*")  # a letter first, a slash or a suffix


def extract(options: ExtractOptions, delivery: Delivery) -> Extraction:
    """Write the part of a model that the options choose."""
    path, output = locate(options.model, "model"), Path(options.output).expanduser()
    indices = _listed(options.ops)

    def choose(graph: Graph) -> Cut:
        source = choose_subgraph(graph, options.subgraph or 0)
        if indices is not None:
            return _by_operators(source, indices)
        ends = (
            _tensors(graph, source, names) for names in (options.from_tensors, options.to_tensors)
        )
        return cut_between(source, *ends) if options.is_by_tensors else _whole(source)

    cut = formats.extract(path, choose, output, options.weights, delivery)
    written = formats.load(output)
    inputs, outputs = ends_of(written)
    return Extraction(
        model=path,
        output=output,
        format=written.format,
        subgraph=cut.subgraph,
        operators=cut.operators,
        inputs=inputs,
        outputs=outputs,
    )


def _listed(ops: Indices | PathLike | None) -> Indices | None:
    """Return the indices, from the list file if `ops` names one."""
    if isinstance(ops, os.PathLike) or (isinstance(ops, str) and _FILE_NAME.fullmatch(ops)):
        return read_list(locate(ops, "list of operators", OptionError))
    return ops


def _whole(source: Subgraph) -> Cut:
    return Cut(source.index, tuple(range(len(source.operators))), source.inputs, source.outputs)


def _by_operators(source: Subgraph, ops: Indices) -> Cut:
    indices = parse_indices(ops, "operator", len(source.operators), f"subgraph {source.index}")
    if not indices:
        raise OptionError("No operator is selected. List some, such as 3-7,9.")
    return cut_operators(source, indices)


def _tensors(graph: Graph, source: Subgraph, names: str | Sequence[str]) -> list[int]:
    listed = [names] if isinstance(names, str) else names
    return [find_tensor(graph, source, name) for name in listed if name]
