"""Describes the remote machine that a result's figures come from."""

from narrowgauge.document import Document, Record
from narrowgauge.terminal import printable


class Host(Record):
    """The machine that `--on` named."""

    address: str
    hostname: str
    cpu: str
    architecture: str
    cores: int
    system: str
    warnings: tuple[str, ...] = ()
    """They say that it was busy or throttled, or that the link to it dropped."""

    def __str__(self) -> str:
        return printable(f"{self.address}: {self.cpu} ({self.architecture})")


class Hosted(Document):
    """The base of the results of commands that take `on`."""

    on: Host | None = None
