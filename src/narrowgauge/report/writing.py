"""Writes the file that `report=` names. Its place is checked before any work is done."""

import logging
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from narrowgauge.delivery import Delivery, Output
from narrowgauge.document import Document
from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike
from narrowgauge.invocation import SHOW_RESULT
from narrowgauge.report.host import Hosted
from narrowgauge.report.layers import Evidence
from narrowgauge.report.pages.markdown import as_markdown
from narrowgauge.report.pages.page import MEASURED_ON, Page

_HTML, _MARKDOWN = (".html", ".htm"), (".md", ".markdown")


class Reportable(Document):
    """The base of the results that have a report."""

    @abstractmethod
    def _page(self, evidence: Evidence) -> Page: ...

    def _hosted_page(self, evidence: Evidence) -> Page:
        """Build the page, and add the remote machine that the figures come from, if any."""
        page = self._page(evidence)
        if not isinstance(self, Hosted) or self.on is None:
            return page
        setting = {**page.setting, MEASURED_ON: f"{self.on}, usable cores: {self.on.cores}"}
        return replace(page, setting=setting, notes=(*page.notes, *self.on.warnings))

    def _repr_html_(self) -> str:
        """Render the result for a notebook."""
        from narrowgauge.report.pages.html import as_cell  # slow to import

        return as_cell(self._hosted_page(Evidence()))

    def to_markdown(self) -> str:
        """Return the verdict and the main figures as Markdown, such as for a pull request."""
        return as_markdown(self._hosted_page(Evidence()))


@dataclass(frozen=True)
class Report:
    """A report that a command is to write."""

    output: Output
    delivery: Delivery
    wants_samples: bool
    command: str

    @staticmethod
    def reserved(file: PathLike, delivery: Delivery, wants_samples: bool, command: str) -> "Report":
        """Reserve the report's place, before any work is done."""
        path = Path(file).expanduser()
        if path.suffix.lower() not in (*_HTML, *_MARKDOWN):
            raise OptionError(
                f"The report {path} must end in .html, or in .md for Markdown. "
                "For JSON, use --json."
            )
        output = delivery.reserve(Output(path))
        return Report(output, delivery, wants_samples, command)

    @property
    def path(self) -> Path:
        return self.output.path

    @property
    def shows_samples(self) -> bool:
        """Say whether to show samples. Markdown is for pull requests, so it never does."""
        return self.wants_samples and self.is_html

    @property
    def is_html(self) -> bool:
        return self.path.suffix.lower() in _HTML

    @contextmanager
    def following(self, result: Document) -> Iterator[None]:
        """Guard work on the report, which must neither delay the verdict nor lose it by failing."""
        if show := SHOW_RESULT.get():
            show(result)
        try:
            yield
        except Exception as error:
            if show or not hasattr(result, "verdict"):
                raise
            # From Python, raising would keep the caller from the result.
            logging.getLogger(__name__).error("%s was not written. %r", self.path, error)

    def write(self, result: Reportable, evidence: Evidence | None = None) -> None:
        """Write the report of a result."""
        with self.following(result):
            from narrowgauge.report.pages.html import as_html  # slow to import

            evidence = replace(evidence or Evidence(), shows_samples=self.shows_samples)
            page = result._hosted_page(evidence)
            notes = (*page.notes, *evidence.notes)
            page = replace(page, command=self.command, galleries=evidence.galleries, notes=notes)
            text = as_html(page) if self.is_html else as_markdown(page)
            self.delivery.deliver(
                self.output, lambda path: path.write_text(text, "utf-8", "backslashreplace")
            )
