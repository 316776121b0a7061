"""Finds the layers that the user wants left in float."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase

from narrowgauge.errors import OptionError
from narrowgauge.graph import Graph, Kind, Operator, Subgraph
from narrowgauge.graph.naming import distinct_names
from narrowgauge.quantize.network import Layer, Network
from narrowgauge.quantize.subgraphs import AS_MATMUL, name_in_file

REASON = "excluded"

_OLD_TYPES = {"fullyconnected": "matmul", "deconvolution": "transposedconvolution"}
_NO_OPS = ("Identity", "Dropout", "Cast", "Convert")


@dataclass(frozen=True)
class _Named:
    """Something that the user can name, and the layers that it stands for."""

    name: str
    type: str
    kind: Kind
    own: tuple[str, ...] = ()
    merged_into: tuple[str, ...] = ()
    """The layers of other operators that it was merged into.

    Its name excludes them, but its type does not.
    """


def excluded_layers(
    network: Network,
    names: Sequence[str],
    types: Sequence[str],
    original: Callable[[], Graph] | None = None,
) -> dict[str, str]:
    """Return the reason for each layer that these names, patterns or types exclude.

    `original` reads the user's file, whose operators a rewrite may have replaced or removed.
    """
    known = [_Named(layer.name, layer.type, layer.kind, (layer.name,)) for layer in network.layers]
    known += [
        _Named(spelling, "", Kind.OTHER, (owner,))
        for name, owner in network.owners.items()
        for spelling in dict.fromkeys((name, name_in_file(name)))
    ]
    if original and (names or types):
        known += _operators(original(), network)
    by_name = [layer for name in names for layer in _by_name(name, known)]
    excluded = dict.fromkeys([*by_name, *_by_types(types, known)], REASON)
    inside = (
        layer.name
        for layer in network.layers
        if layer.subgraph and excluded.keys() & layer.subgraph.callers
    )
    return excluded | dict.fromkeys(inside, REASON)


def _by_name(name: str, known: Sequence[_Named]) -> list[str]:
    exact = [named for named in known if named.name == name]
    matches = exact or [named for named in known if fnmatchcase(named.name, name)]
    if not matches:
        names = list(dict.fromkeys(named.name for named in known))
        nearest = get_close_matches(name, names, cutoff=0.3) or names[:3]
        raise OptionError(
            f"No layer matches {name!r}. Names look like {', '.join(map(repr, nearest))}; "
            "`narrowgauge inspect -v 1` lists them, and * matches any text."
        )
    layers = [layer for match in matches for layer in (*match.own, *match.merged_into)]
    if not layers:
        _warn(f"Excluding {name!r} changes nothing: no integer layer is made of it.")
    return layers


def _by_types(types: Sequence[str], known: Sequence[_Named]) -> Iterator[str]:
    by_type = {name: [named for named in known if _is_a(named, name)] for name in types}
    if absent := [name for name, matches in by_type.items() if not matches]:
        present = ", ".join(sorted({named.type for named in known if named.type}))
        message = (
            f"No layer has the type {' or '.join(map(repr, absent))}. The types are: {present}."
        )
        if len(absent) == len(by_type):
            raise OptionError(message)
        _warn(message)
    for name, matches in by_type.items():
        if merged := [match.name for match in matches if match.merged_into]:
            _warn(
                f"Operators of type {name} that are merged into other layers ({len(merged)}) take "
                f"those layers' precision. To leave such a layer in float: --exclude {merged[0]!r}"
            )
        elif matches and not any(match.own for match in matches):
            _warn(f"Excluding the type {name} changes nothing: no integer layer is made of it.")
        yield from (layer for match in matches for layer in match.own)


def _warn(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)


def _is_a(named: _Named, wanted: str) -> bool:
    plain = _plain(wanted)
    is_of_kind = named.kind is not Kind.OTHER and _OLD_TYPES.get(plain, plain) == _plain(named.kind)
    return is_of_kind or (bool(named.type) and plain == _plain(named.type))


def _plain(name: str) -> str:
    return re.sub("[-_ ]", "", name.lower())


def _operators(graph: Graph, network: Network) -> Iterator[_Named]:
    """Yield every operator that `inspect` shows.

    One in an opaque subgraph stands for its caller.
    """
    lineage = _Lineage(graph.main, network)
    owners: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for name, owner in network.owners.items():
        if network.by_name[owner].subgraph:
            owners[name_in_file(name)] += (owner,)
    callers: dict[int, tuple[str, ...]] = {}
    for operator in graph.operators:
        as_matmul = operator.name + AS_MATMUL
        layers = (as_matmul,) if as_matmul in network.by_name else lineage.layers(operator)
        merged_into = tuple(
            name for name in layers if name in lineage.names and name != operator.name
        )
        own = tuple(name for name in layers if name not in merged_into)
        callers |= dict.fromkeys(operator.subgraphs, layers)
        yield _Named(operator.name, operator.type, operator.kind, own, merged_into)
    for subgraph in graph.subgraphs:
        for operator in () if subgraph is graph.main else subgraph.operators:
            if operator.name in owners:
                yield _Named(operator.name, operator.type, operator.kind, owners[operator.name])
                continue
            yield _Named(operator.name, "", Kind.OTHER, callers.get(subgraph.index, ()))
            yield _Named(operator.name, operator.type, operator.kind)


class _Lineage:
    """Follows the file's operators into the network, by the names that the rewrites have kept."""

    def __init__(self, main: Subgraph, network: Network) -> None:
        self._main, self._network = main, network
        self.names = {operator.name for operator in main.operators}
        self._tensors = distinct_names(main)
        self._originals = set(self._tensors)
        self._readers: dict[int, list[Operator]] = {}
        for operator in main.operators:
            for index in operator.inputs:
                self._readers.setdefault(index, []).append(operator)

    def layers(self, operator: Operator) -> tuple[str, ...]:
        """Name the layers that do the operator's work."""
        owner = self._network.by_name.get(self._network.owners.get(operator.name, ""))
        if owner and (owner.type == operator.type or owner.name != operator.name):
            return (owner.name,)
        if operator.type in _NO_OPS or self._main.fixed.issuperset(operator.outputs):
            return ()
        layers = {layer.name: layer for layer in ([owner] if owner else self._ends(operator))}
        pending = list(layers.values())
        while pending:  # one operator may have become several, joined by new tensors
            for tensor in set(pending.pop().inputs) - self._originals:
                maker = self._network.producers.get(tensor)
                if maker and maker.name not in layers and maker.name not in self.names:
                    layers[maker.name] = maker
                    pending.append(maker)
        return tuple(layers)

    def _ends(self, operator: Operator) -> Iterator[Layer]:
        """Yield the layers that make its results or, where those are gone, the next that remain."""
        pending = [index for index in operator.outputs if index >= 0]
        for index in pending:
            if layer := self._network.producers.get(self._tensors[index]):
                yield layer
            elif "FLOAT" in self._main.tensors[index].type_name:
                readers = self._readers.get(index, ())
                pending += {output for reader in readers for output in reader.outputs} - {
                    -1,
                    *pending,
                }
