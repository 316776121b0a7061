"""What every runtime adapter offers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from narrowgauge.graph import Graph, Port
from narrowgauge.graph.cut import Cut
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import resumed

Piece = Callable[[Cut, Sequence[Sequence[int]]], bytes]
"""A function that gives a cut as a model of its own, whose inputs have these shapes."""
NOISE_OPERATORS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
"""The ONNX operators that `LoadOptions.same_noise` replaces."""


@dataclass(frozen=True)
class LoadOptions:
    """How a runtime is to load a model."""

    device: str = "cpu"
    threads: int | None = None
    extensions: tuple[Path, ...] = ()
    weights: Path | None = None
    """The .bin of an IR, where it does not lie beside the .xml."""
    default_precision: bool = False
    """Let the runtime pick the float type (bf16, say) instead of pinning f32."""
    lean: bool = False
    """Keep memory low at some cost in speed, for a model with very many outputs."""
    fleeting: frozenset[str] = frozenset()
    """Outputs that are done with before the next run, which may write over them."""
    streams: int | None = None
    """How many requests will run at once. They share the threads."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The only shapes that these inputs will have. They override the file's."""
    gpu_extensions: tuple[Path, ...] = ()
    targets: Mapping[str, str] = field(default_factory=dict)
    """Devices by layer, where they differ from `device`. Needs `Runtime.places_layers`."""
    methods: Mapping[str, str] = field(default_factory=dict)
    """Convolution methods by layer, as far as the runtime can be told them."""
    on_micro: bool = False
    """Run it on TFLite Micro's interpreter, in place of LiteRT's."""
    without_cpu: bool = False
    """Refuse the model unless the device takes every operator."""
    same_noise: bool = False
    """Give random operators the same numbers on every run, and in every model."""
    read_graph: Callable[[Path, Path | None], Graph] | None = None
    """Reads a model and its weights, for a runtime that forgets the file's names."""
    translate: Callable[[Path], bytes] | None = None
    """Turns a file that the runtime cannot read into one that it can."""
    open_pieces: Callable[[Path], tuple[Graph, Piece]] | None = None
    """Reads a model to cut it up, for a runtime that must time each operator alone."""
    lacks_names: Callable[[Path], bool] | None = None
    """Says whether the model has operators that a profile could not tell apart."""
    edit: (
        Callable[[Path, Mapping[str, tuple[int, ...]], Mapping[str, str] | None, bool], bytes]
        | None
    ) = None
    """Gives the model with every operator named, with these shapes, targets and `same_noise`."""
    read_profile: Callable[[Path, bytes, bytes], list["Kernel"]] | None = None
    """Turns a trace and the runtime's optimized model into kernels."""

    def on_the_cpu(self) -> "LoadOptions":
        """Return the options for a local replica, whose machine may lack the accelerator."""
        return replace(self, device="cpu", gpu_extensions=())

    def threads_per_stream(self, default: int) -> int:
        return max(1, (self.threads or default) // (self.streams or 1))


@dataclass(frozen=True)
class Device:
    name: str
    """The name that `--device` takes, in lower case."""
    kind: str
    """cpu, gpu or npu."""
    description: str
    is_emulated: bool = False
    """Whether software on the CPU stands in for it, so that its speed means nothing."""


@dataclass(frozen=True)
class Settings:
    """What a session really uses."""

    device: str
    threads: int | None
    streams: int | None = None


@dataclass(frozen=True)
class Kernel:
    """One step that the runtime really executed."""

    name: str
    type: str
    implementation: str
    layers: tuple[str, ...]
    """The names of the file's operators whose work it does. An inserted step has none."""
    precision: str
    """The type that it computes in, by its NumPy name, such as int8, float32 or bfloat16."""
    device: str
    milliseconds: float
    method: str | None = None
    """A convolution's method, where the runtime tells: gemm, direct or winograd."""
    inside: tuple["Kernel", ...] = ()
    """The kernels of the subgraphs that it ran, if known. Its own time includes theirs."""


class Session(Protocol):
    """A loaded model."""

    @property
    def inputs(self) -> tuple[Port, ...]: ...

    @property
    def outputs(self) -> tuple[Port, ...]: ...

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Return the outputs by name, in the model's order. The caller owns the arrays.

        A stateful model starts from its initial state, so no sample depends on the one before.
        Its session has a `resume` as well, which goes on from the last run.
        """

    @property
    def settings(self) -> Settings: ...

    def fork(self) -> "Session":
        """Return a session on the same model that another thread may run meanwhile."""


def to_time(session: Session) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    """Return what a timer calls, which carries state on unless the session has its own `step`."""
    return getattr(session, "step", resumed(session))


class Runtime(Protocol):
    """An adapter for one inference runtime."""

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str: ...

    @property
    def places_layers(self) -> bool:
        """Say whether one session can spread over devices, following `LoadOptions.targets`."""

    @property
    def compiles_for_shapes(self) -> bool:
        """Say whether its users settle open sizes before loading, as `LoadOptions.shapes` does."""

    @property
    def methods(self) -> tuple[str, ...]:
        """Return the convolution methods that it has kernels for."""

    def devices(self, extensions: Sequence[Path] = ()) -> Sequence[Device]:
        """List its own devices, and those that these GPU extensions bring."""

    def default_precision(self, device: str) -> str:
        """Return the float type that its users get on this device without asking."""

    def load(self, model: Path, options: LoadOptions) -> Session: ...

    def profile(
        self, model: Path, options: LoadOptions, inputs: Mapping[str, Array], runs: int = 5
    ) -> Sequence[Kernel]:
        """Run the model a few times, and return the kernels that it executed with their times."""
