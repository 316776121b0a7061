"""What every subcommand shares: its help, how and when it shows its result, and how it fails."""

import copy
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import typer
from typer.core import TyperCommand

from narrowgauge.cli.exit_status import explain
from narrowgauge.invocation import SHOW_RESULT

if TYPE_CHECKING:
    from narrowgauge.document import Document

Result = TypeVar("Result")


class Command(TyperCommand):
    """A subcommand with our own help layout and exit statuses."""

    def invoke(self, ctx: Any) -> Any:
        """Run the command.

        Left to typer, a broken pipe would exit with 1, as a failed gate does.
        """
        try:
            return super().invoke(ctx)
        except typer.Exit:
            raise
        except BaseException as error:
            raise typer.Exit(explain(error)) from error

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the flags by section, without the underscore spellings of those with hyphens."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in map(copy.copy, self.get_params(ctx)):
            parameter.opts = [
                opt
                for opt in parameter.opts
                if "_" not in opt or "--" + opt.lstrip("-").replace("_", "-") not in parameter.opts
            ]
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if record := parameter.get_help_record(ctx):
                section = getattr(parameter, "rich_help_panel", None) or usual
                sections.setdefault(section, []).append((record[0].lstrip(" /"), record[1]))
        for section, records in sections.items():
            if records:
                with formatter.section(section):
                    formatter.write_dl(records, col_max=24)


def conclude(
    work: Callable[[], Result], show: Callable[[Result], None], status: Callable[[Result], int]
) -> None:
    """Show the result as soon as it is known, before any report, and exit with its status."""
    statuses: list[int] = []

    def show_once(result: Result) -> None:
        if not statuses:
            show(result)
            statuses.append(status(result))

    showing = SHOW_RESULT.set(show_once)
    try:
        show_once(work())
    except Exception as error:
        if not any(statuses):
            raise
        explain(error)  # a gate that failed matters more than its report
    finally:
        SHOW_RESULT.reset(showing)
    raise typer.Exit(statuses[0])


def json_text(result: "Document") -> str:
    """Return the result as JSON in ASCII, which any stream can take. NaN and infinity are null."""
    # Pydantic's own writer would refuse a file name that is not valid UTF-8.
    plain = json.loads(json.dumps(result.model_dump(mode="json")), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2)
