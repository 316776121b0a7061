"""Names that tell operators and tensors apart."""

from collections.abc import Sequence

from narrowgauge.graph.model import Subgraph


def unique_names(names: Sequence[str | None], types: Sequence[str]) -> list[str]:
    """Make names unique. The first holder keeps a name, and later ones get their position added."""
    taken = set(names)
    given: dict[str, None] = {}
    for index, (name, type_) in enumerate(zip(names, types)):
        if not name or name in given:
            name = f"{name or type_}_{index}"
            while name in taken or name in given:
                name += "_"
        given[name] = None
    return list(given)


def distinct_names(subgraph: Subgraph) -> list[str]:
    """Return the tensors' names, told apart where the file repeats them or leaves them empty."""
    names = [tensor.tensor_name for tensor in subgraph.tensors]
    return unique_names(names, ["tensor"] * len(names))
