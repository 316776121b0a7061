"""Turns a function of an options object into a function of keywords."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, ParamSpec, TypeVar, get_args, get_origin

Keywords = ParamSpec("Keywords")
OptionsType = TypeVar("OptionsType")
Result = TypeVar("Result")


def takes(
    options_type: Callable[Keywords, OptionsType],
) -> Callable[[Callable[[OptionsType], Result]], Callable[Keywords, Result]]:
    """Give a function the arguments of this options class, and call it with their object."""

    def decorate(function: Callable[[OptionsType], Result]) -> Callable[Keywords, Result]:
        @wraps(function)
        def command(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            return function(options_from(function.__name__, options_type, arguments, keywords))

        returned = function.__annotations__["return"]
        command.__signature__ = signature_of(options_type).replace(return_annotation=returned)  # type: ignore[attr-defined]
        return command

    return decorate


def options_from(
    command: str,
    options_type: Callable[..., OptionsType],
    arguments: tuple[object, ...],
    keywords: dict[str, object],
) -> OptionsType:
    """Make the options of a call. A keyword that is None counts as left out."""
    try:
        inspect.signature(options_type).bind(*arguments, **keywords)
    except TypeError as cause:
        raise TypeError(f"{command}() {cause}") from None
    given = {name: value for name, value in keywords.items() if value is not None}
    return options_type(*arguments, **given)


def signature_of(options_type: Callable[..., object]) -> inspect.Signature:
    """Return the class's signature without the flags, as `help()` is to show it."""
    return inspect.Signature(
        [
            parameter.replace(annotation=get_args(parameter.annotation)[0])
            if get_origin(parameter.annotation) is Annotated
            else parameter
            for parameter in inspect.signature(options_type).parameters.values()
        ]
    )
