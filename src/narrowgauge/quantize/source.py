"""What a format offers the quantizer."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Protocol

from narrowgauge.graph.editor import Editor
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import Plan

FOLD_QUANTIZED_WEIGHTS = "fold-quantized-weights"
"""The rewrite that makes a quantization-aware model small, with no layer left to choose for."""


class Source(Protocol):
    """A float model after its exact rewrites, which writes any Plan as a file."""

    @property
    def format(self) -> str:
        """Of the files that it writes."""

    @property
    def files(self) -> tuple[Path, ...]:
        """What it was read from, the model first and then any external weights."""

    @property
    def rewrites(self) -> tuple[str, ...]:
        """The names of the rewrites that a Plan for it relies on."""

    @property
    def network(self) -> Network: ...

    def view(self) -> Editor:
        """To look at. `edited` makes changes."""

    def edited(self, edit: Callable[[Editor], object], *rewrites: str) -> "Source":
        """A copy, as this pass leaves it. An exact one gives its name, for Plans to rely on."""

    def write_part(
        self, given: Collection[str], wanted: Collection[str], path: Path
    ) -> Mapping[str, str]:
        """Write what computes `wanted` from `given` and the inputs; give each one's port name."""

    def write_probe(self, tensors: Collection[str], path: Path) -> Mapping[str, str]:
        """Write the float model with these tensors among its outputs; give each one's port name.

        One in a body comes as a log (see `bodies`), and one that no sample can reach has no port.
        """

    def write(self, plan: Plan, path: Path) -> None:
        """The same Plan always gives the same bytes. Other files may be written beside `path`."""
