"""A generative model's files as one model: its layers, and the folder that a Plan makes of it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from narrowgauge.errors import OptionError
from narrowgauge.files import sha256_of
from narrowgauge.formats.beside import release_all
from narrowgauge.formats.companions import companion_files
from narrowgauge.formats.folder import Layout
from narrowgauge.formats.generative import Matrix, Part
from narrowgauge.measure.generation import DECODER, ENCODER, OFFSET, TAP
from narrowgauge.quantize.bodies import told_apart
from narrowgauge.quantize.folder_plan import Encoded, FolderPlan, encode


@dataclass(frozen=True, eq=False)
class Site:
    """The matrices that read one input. They get one encoding, so that they can run as one."""

    role: str
    matrices: tuple[Matrix, ...]

    @property
    def name(self) -> str:
        return self.matrices[0].name

    @property
    def is_embedding(self) -> bool:
        return self.matrices[0].is_embedding

    @property
    def width(self) -> int:
        return int(self.matrices[0].weights.shape[1])

    @property
    def size(self) -> int:
        """In weights."""
        return sum(each.weights.size for each in self.matrices)


class FolderSource:
    def __init__(self, root: Path, layout: Layout) -> None:
        self.root, self.layout = root, layout
        self.parts = {name: _open_part(root / name) for name in layout.parts.values()}

    @cached_property
    def model_files(self) -> list[Path]:
        return list(dict.fromkeys(file for part in self.parts.values() for file in part.files))

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.model_files)

    @cached_property
    def sha256(self) -> str:
        return sha256_of(*self.model_files)

    @property
    def rewrites(self) -> Sequence[tuple[str, ...]]:
        return next(iter(self.parts.values())).rewrites

    @cached_property
    def sites(self) -> list[Site]:
        """As the first step runs them. The other files' matrices are these, under other names."""
        readers: dict[tuple[str, Hashable, bool], list[Matrix]] = defaultdict(list)
        keys, names = set[str](), set[str]()
        for role, file in self._first_step():
            for matrix in self.parts[file].matrices:
                if matrix.key not in keys:
                    keys.add(matrix.key)
                    own = f"{role}/{matrix.name.lstrip('/')}" if role == ENCODER else matrix.name
                    source = matrix.key if matrix.is_embedding else matrix.source
                    named = replace(matrix, name=told_apart(own, names))
                    readers[role, source, matrix.is_embedding].append(named)
        release_all()
        return [Site(role, tuple(members)) for (role, *_), members in readers.items()]

    def write(
        self, plan: FolderPlan, folder: Path, only: Sequence[str] = (), is_trial: bool = False
    ) -> None:
        """The model files, or `only` these."""
        names = {each.key: each.name for site in self.sites for each in site.matrices}
        for name in sorted(plan.layers.keys() - set(names.values())):
            raise _misfit(f"there is no layer {name!r}")

        def encoder(matrix: Matrix) -> Encoded | None:
            layer = plan.layers.get(names.get(matrix.key, ""))
            try:
                return encode(matrix.weights, layer) if layer else None
            except ValueError as cause:
                raise _misfit(f"{names[matrix.key]}: {cause}") from cause

        for name in only or self.parts:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self.parts[name].write(folder / name, plan, encoder, is_trial)
            release_all()

    def companions(self, samples: Iterable[object] = ()) -> dict[str, Path]:
        """Return the configs and tokenizer files to copy. `samples` are paths that stay out."""
        model = self.root / next(iter(self.parts))
        return companion_files(self.root, self.layout.companions, model, samples)

    def write_probe(self, rewrites: Sequence[str], folder: Path) -> dict[str, str]:
        """The first step, with a tap before each site and an offset after each matrix."""
        for role, name in self._first_step():
            sites = [(at, site) for at, site in enumerate(self.sites) if site.role == role]
            taps = {site.matrices[0].key: tap_port(at) for at, site in sites}
            offsets = {
                matrix.key: offset_port(at, member)
                for at, site in sites
                for member, matrix in enumerate(site.matrices)
            }
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self.parts[name].write_probe(folder / name, rewrites, taps, offsets)
            release_all()
        return dict(self._first_step())

    def _first_step(self) -> Iterator[tuple[str, str]]:
        route = self.layout.routes[-1]
        return ((role, route[role]) for role in (ENCODER, DECODER) if role in route)


def tap_port(site: int) -> str:
    return f"{TAP}{site}"


def offset_port(site: int, member: int) -> str:
    return f"{OFFSET}{site}_{member}"


def _misfit(what: str) -> OptionError:
    return OptionError(f"The plan does not fit the model: {what}. Use it as calibrate wrote it.")


def _open_part(path: Path) -> Part:
    """By its suffix, since Optimum finds the files by their names."""
    if path.suffix == ".onnx":
        from narrowgauge.formats.onnx.generative.part import OnnxPart

        return OnnxPart(path)
    from narrowgauge.formats.openvino.generative import IrPart

    return IrPart(path)
