"""Implements the quantizer's Source for a TFLite or circle file."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path

from narrowgauge.formats.tflite.document import load_document
from narrowgauge.formats.tflite.flatbuffer import changed
from narrowgauge.formats.tflite.quantizing import operators
from narrowgauge.formats.tflite.quantizing.canonical import TfliteEditor
from narrowgauge.formats.tflite.quantizing.editable import TfliteSubgraph, TfliteValue, subgraph_of
from narrowgauge.formats.tflite.quantizing.logs import logs_of
from narrowgauge.formats.tflite.quantizing.network import (
    AS_INT8,
    INTEGER_EMBEDDINGS,
    STACKED_WEIGHTS,
    FileWork,
    network_of,
)
from narrowgauge.formats.tflite.quantizing.rewrites import ALWAYS, ON_REQUEST, inline_composites
from narrowgauge.formats.tflite.quantizing.saving import save
from narrowgauge.formats.tflite.quantizing.subgraphs import called_by, renamed, worth_opening
from narrowgauge.formats.tflite.quantizing.writer import (
    PORT_TYPES,
    TflitePlanWriter,
    refuse_foreign,
)
from narrowgauge.graph.naming import unique_names
from narrowgauge.passes.contractions import CONTRACTIONS
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.subgraphs import LOG_PORT, OPEN_SUBGRAPHS, Names, with_subgraphs

KEEP_SIGNATURES = "keep-other-signatures"
"""The rewrite that leaves float weights to signatures that no sample runs, opened or not."""

_OPTIONS = (*PORT_TYPES, INTEGER_EMBEDDINGS, STACKED_WEIGHTS)
_IN_SUBGRAPHS = (*ALWAYS, CONTRACTIONS)


class TfliteSource:
    """A TFLite or circle model that is prepared for quantization.

    Its main subgraph is the one that samples run, which is the first that has a signature.
    """

    def __init__(self, path: Path, rewrites: Collection[str], only_these: bool = False) -> None:
        """Load and prepare a model.

        `rewrites` are those that the platform offers or, with `only_these`, all that a Plan names.
        """
        self._document = document = load_document(path)
        self.format, self.files = document.format, document.files
        self._file_work = FileWork(document)
        self._subgraphs = [subgraph_of(document, subgraph) for subgraph in document.model.subgraphs]
        signatures = document.model.signature_defs
        self._main = min((signature.subgraph_index for signature in signatures), default=0)
        self._others = {signature.subgraph_index for signature in signatures} - {self._main}
        main = self._subgraphs[self._main]
        wanted = {*rewrites, *(() if only_these else ALWAYS)}
        if self.format == "circle":
            # onert has the pool in int8 and not the mean, and no dynamic kernels.
            wanted -= {"global-pool-as-mean", OPEN_SUBGRAPHS, CONTRACTIONS, STACKED_WEIGHTS}
        applied = [
            name
            for name, rewrite in (ALWAYS | ON_REQUEST).items()
            if name in wanted and rewrite(main, self._subgraphs)
        ]
        main.drop_unused()
        self._opened = self._open_subgraphs() if OPEN_SUBGRAPHS in wanted else []
        options = (name for name in _OPTIONS if name in wanted)
        if self._opened:
            applied.append(OPEN_SUBGRAPHS)
        has_closed_signature = self.format == "tflite" and self._others.difference(self._opened)
        if has_closed_signature and (KEEP_SIGNATURES in wanted or not only_these):
            applied.append(KEEP_SIGNATURES)
        self.rewrites = (*applied, *options)
        self._classify()

    def _open_subgraphs(self) -> list[int]:
        """Open and rewrite the heavy subgraphs, and return their indices.

        It counts as one rewrite.
        """
        subgraphs = [subgraph.copy() for subgraph in self._subgraphs]
        taken = Names(self._subgraphs[self._main].values)
        called = {
            position
            for subgraph in subgraphs
            for node in subgraph.nodes
            for position in called_by(node)
        }
        for index in sorted((called | self._others) - {self._main}):
            inline_composites(subgraphs[index], subgraphs)  # their heavy layers may all be in those
        opened = worth_opening(subgraphs, self._main, self._others)
        for index in opened:
            for name in _IN_SUBGRAPHS:
                (ALWAYS | ON_REQUEST)[name](subgraphs[index], subgraphs)
            subgraphs[index].drop_unused()
            self._subgraphs[index] = renamed(subgraphs[index], taken)
        return opened

    def _classify(self) -> None:
        """Describe the main subgraph and the opened ones as the quantizer's Network."""
        self._networks = {
            index: network_of(
                self._document, self._subgraphs[index], self.rewrites, self._file_work
            )
            for index in (self._main, *self._opened)
        }
        self.network = self._with_subgraphs(self._main, sorted(self._others))

    def _with_subgraphs(self, index: int, entries: Sequence[int] = ()) -> Network:
        """Return a subgraph's Network, with those of the opened subgraphs that it calls."""
        called = {node.name: called_by(node) for node in self._subgraphs[index].nodes}
        subgraphs = {
            caller: [
                self._with_subgraphs(position) for position in indices if self._is_opened(position)
            ]
            for caller, indices in {**called, "": entries}.items()
        }
        return with_subgraphs(self._networks[index], subgraphs)

    def _is_opened(self, index: int) -> bool:
        return index != self._main and index in self._networks

    def view(self) -> TfliteEditor:
        return TfliteEditor(self._subgraphs[self._main])

    def edited(self, edit: Callable[[TfliteEditor], object], *rewrites: str) -> "TfliteSource":
        edited_source = copy(self)
        edited_source._subgraphs, edited_source.rewrites = (
            list(self._subgraphs),
            (*self.rewrites, *rewrites),
        )
        edited_source._subgraphs[self._main] = main = self._subgraphs[self._main].copy()
        edit(editor := TfliteEditor(main))
        editor.finish()
        main.drop_unused()
        edited_source._classify()
        return edited_source

    def write_part(
        self, given: Collection[str], wanted: Collection[str], path: Path
    ) -> Mapping[str, str]:
        subgraphs = list(self._subgraphs)
        subgraphs[self._main] = main = subgraphs[self._main].copy()
        ports = {
            tensor: f"narrowgauge_{position}" for position, tensor in enumerate((*given, *wanted))
        }
        ports |= {name: main.values[name].table.name for name in main.inputs}
        # Samples go by the signature's names for the inputs, and the part has no signature.
        for signature in reversed(self._document.model.signature_defs):
            if signature.subgraph_index == self._main:
                ports |= {
                    main.source_names[port.tensor_index]: port.name for port in signature.inputs
                }
        for tensor, port in ports.items():
            main.values[tensor] = TfliteValue(changed(main.values[tensor].table, name=port))
        main.nodes = [node for node in main.nodes if node.name not in given]
        main.inputs, main.outputs = list(dict.fromkeys([*main.inputs, *given])), list(wanted)
        main.drop_unused()
        model = changed(self._document.model, signature_defs=[])
        save(replace(self._document, model=model), subgraphs, path)
        return ports

    def write_probe(self, tensors: Collection[str], path: Path) -> Mapping[str, str]:
        subgraphs = [subgraph.copy() for subgraph in self._subgraphs]
        main = subgraphs[self._main]
        asked = set(tensors)
        inner = {
            position: [name for name in subgraphs[position].values if name in asked]
            for position in self._opened
        }
        sources = {name: name for name in tensors if name in main.values}
        for number, (name, log) in enumerate(logs_of(subgraphs, self._main, inner).items()):
            main.values[log] = TfliteValue(
                changed(main.values[log].table, name=f"{LOG_PORT}{number}")
            )
            sources[name] = log
        signed = {
            main.source_names[port.tensor_index]: port.name
            for signature in reversed(self._document.model.signature_defs)
            if signature.subgraph_index == self._main
            for port in signature.outputs
        }
        main.outputs += [name for name in sources.values() if name not in main.outputs]
        if signed:
            added = [name for name in sources.values() if name not in signed]
            wanted = [*signed.values(), *(main.values[name].table.name for name in added)]
            labels = unique_names(wanted, ["tensor"] * len(wanted))
            more = dict(zip(added, labels[len(signed) :], strict=True))
            ports = signed | more
        else:
            names = [main.values[name].table.name for name in main.outputs]
            labels, more = unique_names(names, ["tensor"] * len(names)), {}
            ports = dict(zip(main.outputs, labels, strict=True))
        save(self._document, subgraphs, path, {self._main: more})
        return {name: ports[source] for name, source in sources.items()}

    def write(self, plan: Plan, path: Path) -> None:
        refuse_foreign(plan)
        subgraphs = list(self._subgraphs)
        writers = {}
        for index, network in self._networks.items():
            subgraphs[index] = subgraphs[index].copy()
            writers[index] = TflitePlanWriter(
                subgraphs[index], network, plan, is_main=index == self._main
            )
            writers[index].apply()
        if self.format == "tflite" and KEEP_SIGNATURES not in plan.rewrites:
            for index in self._others - writers.keys():
                subgraphs[index] = with_stand_ins(subgraphs[index], writers[self._main].stand_ins)
        save(self._document, subgraphs, path)


def with_stand_ins(
    original: TfliteSubgraph, stand_ins: Mapping[tuple[int, tuple[int, ...]], TfliteValue]
) -> TfliteSubgraph:
    """Make a float subgraph read its weights from the integers that the file now holds."""
    subgraph = original.copy()
    unpacking = []
    for name, stored in original.stored_constants().items():
        weights = stand_ins.get((stored.buffer, stored.shape))
        if (
            weights
            and stored.buffer
            and subgraph.values[name].is_float
            and name not in subgraph.outputs
        ):
            integers = subgraph.add(name + AS_INT8, weights)
            subgraph.values[name] = replace(subgraph.values[name], data=None, buffer=0)
            version = operators.DEQUANTIZE_BY_CHANNEL
            unpacking.append(subgraph.node("DEQUANTIZE", [integers], name, version))
    replaced = {node.name for node in unpacking}
    subgraph.nodes = [*unpacking, *(node for node in subgraph.nodes if node.name not in replaced)]
    subgraph.drop_unused()
    return subgraph
