"""Hints: where a layer runs, and by which convolution method."""

from dataclasses import dataclass

from narrowgauge.errors import OptionError

METHODS = ("default", "gemm", "direct", "winograd")
_OLD_TARGETS = {"dont_care": "any", "dont-care": "any", "neon": "cpu", "opencl": "gpu"}


def target_name(target: str) -> str:
    """Return a target in its one spelling. Whether it exists depends on the runtime."""
    if not isinstance(target, str) or not target.strip():
        raise OptionError(f"The target {target!r} is not a name. Use any, cpu, gpu or a device.")
    name = target.strip().lower().removesuffix("executionprovider")
    return _OLD_TARGETS.get(name, name)


def method_name(method: str) -> str:
    """Return a convolution method in its one spelling, or refuse an unknown one."""
    name = str(method).strip().lower()
    if name not in METHODS:
        raise OptionError(
            f"Unknown convolution method {method!r}. Use one of: {', '.join(METHODS)}."
        )
    return name


@dataclass(slots=True)
class GraphHints:
    """A target and a convolution method. Both can be read and set, and are checked when set.

    The target is `any`, `cpu`, `gpu` or a runtime's own device name; `DONT_CARE`, `NEON` and
    `OPENCL` mean the first three. The method is `default`, `gemm`, `direct` or `winograd`.
    """

    target: str = "any"
    convolution_method: str = "default"

    def __setattr__(self, name: str, value: str) -> None:
        check = {"target": target_name, "convolution_method": method_name}.get(name, str)
        object.__setattr__(self, name, check(value))
