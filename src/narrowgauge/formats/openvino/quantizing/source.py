"""Implements the quantizer's Source for an OpenVINO IR."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from copy import copy
from functools import partial
from pathlib import Path

from narrowgauge.formats.openvino.document import IrDocument, load_document, save_document
from narrowgauge.formats.openvino.quantizing import writer
from narrowgauge.formats.openvino.quantizing.canonical import IrEditor
from narrowgauge.formats.openvino.quantizing.editor import LayerEditor
from narrowgauge.formats.openvino.quantizing.logs import logs_of
from narrowgauge.formats.openvino.quantizing.network import network_of
from narrowgauge.formats.openvino.quantizing.prepared import Prepared
from narrowgauge.formats.openvino.quantizing.shuffles import fuse_shuffles
from narrowgauge.formats.openvino.quantizing.widening import widen_float16
from narrowgauge.passes.contractions import CONTRACTIONS, contractions_as_matmul
from narrowgauge.passes.focus import fold_focus
from narrowgauge.passes.tokens import select_token_early
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.subgraphs import LOG_PORT, OPEN_SUBGRAPHS, with_subgraphs
from narrowgauge.scratch import scratch_folder


def _shared(rewrite: Callable[[IrEditor], bool], model: Prepared) -> IrDocument | None:
    return editor.edited.finish() if rewrite(editor := IrEditor(model)) else None


def _levels(model: Prepared, editor: LayerEditor) -> Iterator[tuple[Prepared, LayerEditor]]:
    """Yield the top level and each opened subgraph, with the editor for its part of the copy."""
    yield model, editor
    for caller, subgraphs in model.subgraphs.items():
        for tag, subgraph in subgraphs.items():
            yield from _levels(subgraph, editor.subgraph(model.ids[caller], tag))


def _contractions_as_matmul(model: Prepared) -> IrDocument | None:
    editor = LayerEditor(model.document)
    changed = [contractions_as_matmul(IrEditor(*level)) for level in _levels(model, editor)]
    return editor.finish() if any(changed) else None


# Stored Plans name these and rely on their results: change one only under a new name.
_REWRITES: dict[str, Callable[[Prepared], IrDocument | None]] = {
    "widen-float16": widen_float16,
    CONTRACTIONS: _contractions_as_matmul,
    "select-token-early": partial(_shared, select_token_early),
    "fuse-shuffles": fuse_shuffles,
    "fold-focus": partial(_shared, fold_focus),
}
_ALWAYS = ("widen-float16",)


class IrSource:
    """An IR that is prepared for quantization."""

    format = "openvino"
    _origin: "IrSource | None" = None
    """The source that this one is an edited copy of.

    It keeps a conversion's scratch folder alive.
    """

    def __init__(self, document: IrDocument, rewrites: Collection[str]) -> None:
        """Prepare an IR. `rewrites` names the optional rewrites that may be made."""
        self.files = document.files
        self._opens = OPEN_SUBGRAPHS in rewrites
        model = Prepared(document, self._opens)
        self.rewrites: tuple[str, ...] = (OPEN_SUBGRAPHS,) if model.subgraphs else ()
        for name, rewrite in _REWRITES.items():
            if (name in rewrites or name in _ALWAYS) and (rewritten := rewrite(model)):
                model = Prepared(rewritten, self._opens)
                self.rewrites += (name,)
        self._classify(model)

    def _classify(self, model: Prepared) -> None:
        """Describe the model and its opened subgraphs as the quantizer's Network."""
        self._model, self._networks = model, dict[Prepared, Network]()

        def whole(level: Prepared) -> Network:
            self._networks[level] = network_of(level)
            subgraphs = {
                name: [*map(whole, subgraph.values())] for name, subgraph in level.subgraphs.items()
            }
            return with_subgraphs(self._networks[level], subgraphs)

        self.network = whole(model)

    @classmethod
    def converted(
        cls,
        convert: Callable[[Path], tuple[Mapping[str, str], tuple[Path, ...]]],
        rewrites: Collection[str],
    ) -> "IrSource":
        """Open a model of another format, which `convert` turns into IR.

        `convert` returns the operator for each original name, and the files that it read.
        """
        with ExitStack() as stack:
            folder = stack.enter_context(scratch_folder())
            origins, files = convert(folder / "converted.xml")
            document = load_document(folder / "converted.xml")
            adopt_names(document, origins)
            source = cls(IrDocument(document.root, document.constants, files), rewrites)
            weakref.finalize(source, stack.pop_all().close)
        return source

    def view(self) -> IrEditor:
        return IrEditor(self._model)

    def edited(self, edit: Callable[[IrEditor], object], *rewrites: str) -> "IrSource":
        edit(editor := self.view())
        edited_source = copy(self)
        edited_source._origin, edited_source.rewrites = self, (*self.rewrites, *rewrites)
        edited_source._classify(Prepared(editor.edited.finish(), self._opens))
        return edited_source

    def write_part(
        self, given: Collection[str], wanted: Collection[str], path: Path
    ) -> Mapping[str, str]:
        editor, ends = LayerEditor(self._model.document), self._model.ends
        for id in [layer for layer in editor.network.layers if editor.type_of(layer) == "Result"]:
            del editor.network.sources[editor.target(id, 0)], editor.network.layers[id]
        ports = {
            tensor: f"narrowgauge_{position}" for position, tensor in enumerate((*given, *wanted))
        }
        for tensor in given:
            sizes, name = editor.sizes(ends[tensor]), ports[tensor]
            shape = ",".join(sizes).replace("-1", "?")
            port = editor.add("Parameter", name, [], sizes, shape=shape, element_type="f32")
            editor.network.port(port).set("names", name)
            for target in editor.readers(ends[tensor]):
                editor.connect(port, target)
        for tensor in wanted:
            editor.add_result(editor.convert(ends[tensor], f"{ports[tensor]}/copy"), ports[tensor])
        save_document(editor.finish(), path)
        return ports

    def write_probe(self, tensors: Collection[str], path: Path) -> Mapping[str, str]:
        editor = LayerEditor(self._model.document)
        logs, ports = logs_of(self._model, editor, set(tensors)), {}
        for index, tensor in enumerate(
            name for name in tensors if name in logs or name in self._model.ends
        ):
            port = ports[tensor] = f"{LOG_PORT if tensor in logs else 'narrowgauge_probe_'}{index}"
            # A copy, so that the model's own inputs and outputs keep their names.
            end = logs.get(tensor) or self._model.ends[tensor]
            editor.add_result(editor.convert(end, f"{port}/copy"), port)
        save_document(editor.finish(), path)
        return ports

    def write(self, plan: Plan, path: Path) -> None:
        editor = LayerEditor(self._model.document)
        for level, part in _levels(self._model, editor):
            writer.write(level, part, self._networks[level], plan)
        save_document(editor.finish(), path)


def adopt_names(document: IrDocument, known: Mapping[str, str]) -> None:
    """Name operators as the original file does. The converter's names differ from run to run."""
    ports = {
        id(layer) for layer in document.root.iterfind("layers/layer") if _is_port(layer.attrib)
    }
    taken: set[str] = set()
    for position, layer in enumerate(document.root.iter("layer")):
        if id(layer) in ports:
            continue
        type = layer.attrib["type"]
        origin = known.get(layer.get("name", "").removesuffix("/WithoutBiases"))
        if origin is None or type == "Const":
            name = f"{type}.{position}"
        else:
            name = f"{origin}/{type}" if origin in taken else origin
        taken.add(name)
        layer.set("name", name)


def _is_port(attributes: dict[str, str]) -> bool:
    return attributes["type"] in ("Parameter", "Result")
