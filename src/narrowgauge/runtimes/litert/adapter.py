"""Loads and profiles models on LiteRT."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.cpu import this_cpu
from narrowgauge.runtimes.contract import Device, Kernel, LoadOptions, Session
from narrowgauge.runtimes.failures import loading
from narrowgauge.runtimes.integer_ports import as_stored, with_float_ports
from narrowgauge.runtimes.litert.cpu import NAME, CpuSession


class LiteRt:
    name = NAME
    version = version("ai-edge-litert")
    places_layers = False
    compiles_for_shapes = False
    methods = ("gemm", "direct")

    def devices(self, extensions: Sequence[Path] = ()) -> Sequence[Device]:
        """List the CPU and any GPU. A GPU delegate takes the place of LiteRT's own accelerator."""
        gpu = extensions[0].name if extensions else self._accelerator
        cpu = Device("cpu", "cpu", this_cpu().name)
        return [cpu, Device("gpu", "gpu", gpu)] if gpu else [cpu]

    def default_precision(self, device: str) -> str:
        return "float32" if device == "cpu" else "float16"

    def load(self, model: Path, options: LoadOptions) -> Session:
        with loading(NAME, model):
            if options.on_micro:
                from narrowgauge.runtimes.litert.micro import MicroSession

                return with_float_ports(MicroSession(model, options))
            source = options.translate(model) if options.translate else model
            if _is_interpreted(options):
                return with_float_ports(CpuSession(source, options))
            from narrowgauge.runtimes.litert.gpu import GpuSession

            return with_float_ports(GpuSession(source, options))

    def profile(
        self, model: Path, options: LoadOptions, inputs: Mapping[str, Array], runs: int = 5
    ) -> Sequence[Kernel]:
        from narrowgauge.runtimes.litert import profile

        session = self.load(model, options)
        session.run(inputs)
        assert options.open_pieces is not None
        with loading(NAME, model):
            graph, piece = options.open_pieces(model)
            stored = as_stored(session.inputs, inputs)
            if not _is_interpreted(options):
                return [profile.as_a_whole(session, graph, stored, runs)]
            content = options.translate(model) if options.translate else model.read_bytes()
            return profile.by_operator(content, graph, piece, options, stored, runs)

    @cached_property
    def _accelerator(self) -> str | None:
        try:
            from narrowgauge.runtimes.litert.gpu import find_gpu
        except ImportError:  # a device may have a release from before the accelerator
            return None
        return find_gpu()


def _is_interpreted(options: LoadOptions) -> bool:
    return options.device == "cpu" or bool(options.gpu_extensions)
