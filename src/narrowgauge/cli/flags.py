"""Flags that several commands share: from the declared options, or for the command line alone."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from narrowgauge.options import declared
from narrowgauge.options.request import Request

Command = TypeVar("Command", bound=Callable[..., None])

SHAPE_HELP = "The inputs' shape: 1,3,224,224, or by name as ids[1,64],mask[1,64]."
_PANELS: dict[type, str] = {
    Request: "Search",
    declared.DataOptions: "Data",
    declared.MetricOptions: "Metric",
    declared.GenerationOptions: "Generative models",
    declared.RuntimeOptions: "Runtime",
    declared.CheckerOptions: "Accuracy Checker config",
}


def option(*names: str, help: str, panel: str | None = None, **more: Any) -> Any:
    """A flag whose long names take underscores as well as hyphens."""
    underscored = [f"--{name[2:].replace('-', '_')}" for name in names if name.startswith("--")]
    spellings = dict.fromkeys([*names, *underscored])
    return typer.Option(*spellings, help=help, rich_help_panel=panel, **more)


def with_flags(*groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Give a command the flags of each group; it receives them as `**keywords`.

    A group is a class of declared options, or a function whose signature declares flags. The first
    to declare a parameter wins, so a command can give a shared flag its own short form.
    """

    def extend(command: Command) -> Command:
        parameters: dict[str, inspect.Parameter] = {}
        sources: tuple[Callable[..., object], ...] = (command, *groups)
        for source in sources:
            for each in _parameters(source):
                parameters.setdefault(each.name, each.replace(kind=each.KEYWORD_ONLY))
        command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        command.__annotations__ = {name: each.annotation for name, each in parameters.items()}
        return command

    return extend


def _parameters(group: Callable[..., object]) -> Iterator[inspect.Parameter]:
    if not isinstance(group, type):
        own = inspect.signature(group).parameters.values()
        yield from (each for each in own if each.kind is not each.VAR_KEYWORD)
        return
    for key, hint in group.__annotations__.items():
        for flag in getattr(hint, "__metadata__", ()):
            names, default = flag.spellings, getattr(group, key, None)
            if not any(name.startswith("--") for name in names):
                names = (f"--{key.replace('_', '-')}", *names)
            shown = option(
                *names, help=flag.help, panel=_PANELS[group], metavar=flag.metavar or None
            )
            yield inspect.Parameter(
                key,
                inspect.Parameter.KEYWORD_ONLY,
                default=None if default == () else default,
                annotation=Annotated[flag.kind | None, shown],
            )


Model = Annotated[str, typer.Argument(help="A model file, or hf://owner/repo/path/to/file.")]
Json = Annotated[bool, option("--json", help="Print one JSON document and nothing else.")]
Progress = Annotated[str, option("--progress", help="auto, bar, print or none.")]
Data = Annotated[
    str | None, option("--data", help="Pictures, audio, text or an .npz.", metavar="PATH")
]
Shape = Annotated[str | None, option("--shape", help=SHAPE_HELP)]
Scheduler = Annotated[
    str | None,
    option("--scheduler", help="A Dask scheduler to run the samples on.", panel="Large jobs"),
]
ReportFile = Annotated[
    str | None,
    option(
        "--report",
        metavar="FILE",
        help="Also write a report: FILE.html, one page that opens offline, or FILE.md.",
        panel="Report",
    ),
]
Force = Annotated[
    bool, option("--force", help="Replace an output that narrowgauge did not write for this model.")
]


def common_flags(progress: Progress = "auto") -> None:
    """Of every command that runs a model."""


def report_flags(
    report: ReportFile = None,
    samples: Annotated[
        bool,
        option(
            "--samples/--no-samples",
            help="Show samples' pictures, texts and names in the result and the HTML report.",
            show_default=False,
            panel="Report",
        ),
    ] = False,
    force: Force = False,
) -> None:
    """Of every command that writes a report."""


_hint = partial(option, panel="Hints")


def hint_flags(
    hints: Annotated[Path | None, _hint("--hints", help="A YAML file of hints by layer.")] = None,
    target: Annotated[
        str | None, _hint("--target", help="For the whole graph: any, cpu, gpu or a device.")
    ] = None,
    convolution_method: Annotated[
        str | None,
        _hint(
            "--convolution-method", help="For the whole graph: default, gemm, direct or winograd."
        ),
    ] = None,
    strict: Annotated[bool, _hint("--strict", help="Fail if a hint is not applied.")] = False,
) -> None:
    """Of `run` and `benchmark`."""
