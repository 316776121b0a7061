"""`report=`: checked before any work is done, and written whole once the result is shown."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike, check_output, staged
from narrowgauge.invocation import SHOW_RESULT, command_of
from narrowgauge.results.document import Document
from narrowgauge.results.evidence import Evidence

_HTML, _MARKDOWN = (".html", ".htm"), (".md", ".markdown")


@dataclass(frozen=True)
class Report:
    path: Path
    samples: bool
    command: str

    @staticmethod
    def wanted(
        file: PathLike | None,
        samples: bool,
        function: Callable[..., object],
        arguments: Mapping[str, object],
    ) -> "Report | None":
        if file is None:
            return None
        path = Path(file).expanduser()
        if path.suffix.lower() not in (*_HTML, *_MARKDOWN):
            raise OptionError(
                f"The report {path} must end in .html, or in .md for Markdown. "
                "For JSON, use --json."
            )
        check_output(path)
        return Report(path, samples, command_of(function, arguments))

    @property
    def is_html(self) -> bool:
        return self.path.suffix.lower() in _HTML

    @contextmanager
    def following(self, result: Document) -> Iterator[None]:
        """For work on the report, which must neither delay the verdict nor lose it by failing."""
        if show := SHOW_RESULT.get():
            show(result)
        try:
            yield
        except Exception as error:
            if show or not hasattr(result, "verdict"):
                raise
            # From Python, raising would keep the caller from the result.
            logging.getLogger(__name__).error("%s was not written. %r", self.path, error)

    def write(
        self, result: Document, evidence: Evidence | None = None, inputs: Iterable[PathLike] = ()
    ) -> None:
        with self.following(result):
            from narrowgauge.report.pages import as_html, as_markdown, page_of

            page = page_of(result, evidence or Evidence(), self.command)
            text = as_html(page) if self.is_html else as_markdown(page)
            with staged(self.path, inputs) as scratch:
                scratch.write_text(text, encoding="utf-8", errors="backslashreplace")
