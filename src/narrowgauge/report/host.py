"""The machine that a result's figures are from, where that is not this one."""

from narrowgauge.document import Document, Record
from narrowgauge.terminal import printable


class Host(Record):
    address: str
    hostname: str
    cpu: str
    architecture: str
    cores: int
    system: str
    warnings: tuple[str, ...] = ()
    """It was busy or throttled, or the link to it dropped."""

    def __str__(self) -> str:
        return printable(f"{self.address}: {self.cpu} ({self.architecture})")


class Hosted(Document):
    """The result of a command that takes `on`."""

    on: Host | None = None
