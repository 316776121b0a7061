"""The contract that each format offers the quantizer."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Protocol

from narrowgauge.graph.editor import Editor
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import Plan

FOLD_QUANTIZED_WEIGHTS = "fold-quantized-weights"
"""The rewrite that makes a quantization-aware model small, with no layer left to choose for."""
FUSE_ATTENTION = "fuse-float-attention"
"""The rewrite that gives attention to one of the runtime's own operators, if it stays in float."""


class Source(Protocol):
    """A float model after its exact rewrites, which writes any Plan as a file."""

    @property
    def format(self) -> str:
        """Return the format of the files that it writes."""

    @property
    def files(self) -> tuple[Path, ...]:
        """Return the files that it was read from: the model, and then any external weights."""

    @property
    def rewrites(self) -> tuple[str, ...]:
        """Return the names of the rewrites that a Plan for it relies on."""

    @property
    def network(self) -> Network: ...

    def view(self) -> Editor:
        """Return an Editor to look at the graph with. Changes go through `edited`."""

    def edited(self, edit: Callable[[Editor], object], *rewrites: str) -> "Source":
        """Return a copy as this pass leaves it.

        An exact pass gives its name, for Plans to rely on.
        """

    def write_part(
        self, given: Collection[str], wanted: Collection[str], path: Path
    ) -> Mapping[str, str]:
        """Write the part that computes `wanted` from `given` and the inputs.

        Return the port names.
        """

    def write_probe(self, tensors: Collection[str], path: Path) -> Mapping[str, str]:
        """Write the float model with these tensors among its outputs. Return each one's port name.

        A tensor in a subgraph comes as a log (see `subgraphs.py`), and one that no sample can reach
        has no port.
        """

    def write(self, plan: Plan, path: Path) -> None:
        """Write the Plan's model, perhaps with files beside `path`.

        A Plan always gives the same bytes.
        """
