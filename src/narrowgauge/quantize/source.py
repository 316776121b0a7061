"""What a format offers the quantizer."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol

from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import Plan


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

    def write_probe(self, tensors: Collection[str], path: Path) -> Mapping[str, str]:
        """Write the float model with these tensors among its outputs; give each one's port name."""

    def write(self, plan: Plan, path: Path) -> None:
        """The same Plan always gives the same bytes. Other files may be written beside `path`."""
