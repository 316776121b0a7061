"""The options that go with an Accuracy Checker config. Reading one is slow to import."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, cast

from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike


class CheckerOptions(TypedDict, total=False):
    """None is the same as leaving an option out."""

    config: PathLike | None
    definitions: PathLike | None
    models: PathLike | None
    source: PathLike | None
    annotations: PathLike | None
    extensions: PathLike | None
    target_framework: str | None
    target_tags: Sequence[str] | None
    metric_name: str | None
    metric_type: str | None
    subset_size: int | str | None


def split_checker_options(options: Mapping[str, Any]) -> tuple[CheckerOptions, dict[str, Any]]:
    """The config's options that were given, and all the other options."""
    keys = CheckerOptions.__annotations__
    given = {key: options[key] for key in keys if options.get(key) not in (None, [], ())}
    if given and "config" not in given:
        flag = next(iter(given)).replace("_", "-")
        raise OptionError(f"--{flag} goes with an Accuracy Checker config. Name one with -c.")
    return cast(CheckerOptions, given), {key: options[key] for key in options if key not in keys}
