"""Treats a generative model's files as one model, and writes the folder that a Plan makes of it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from narrowgauge.errors import OptionError
from narrowgauge.files import sha256_of
from narrowgauge.formats.beside import release_all
from narrowgauge.formats.companions import companion_files
from narrowgauge.formats.folder import Layout
from narrowgauge.formats.generative import LEAST_WIDTH, Matrix, Part, StoredMatrix
from narrowgauge.measure.generation import DECODER, ENCODER, OFFSET, TAP
from narrowgauge.platforms.encodings import INT4_BLOCKS, INT4_TIED
from narrowgauge.quantize.folder_plan import FUSE_ATTENTION, FUSE_NORMS, Encoded, FolderPlan, encode
from narrowgauge.quantize.subgraphs import told_apart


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
    def reads_encoder_states(self) -> bool:
        return self.matrices[0].reads_encoder_states

    @property
    def width(self) -> int:
        return int(self.matrices[0].weights.shape[1])

    @property
    def size(self) -> int:
        """Count its weights."""
        return sum(matrix.weights.size for matrix in self.matrices)


@dataclass(frozen=True)
class WeightCounts:
    """Says how many weights are stored in each way, by the names of `StoredMatrix.storage`."""

    matmuls: Counter[str]
    embeddings: Counter[str]


class FolderSource:
    """A generative model's folder, opened for quantization."""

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

    @cached_property
    def is_for_transformers_js(self) -> bool:
        """Say whether it is laid out for transformers.js, which loads only from onnx/.

        Its settings in config.json prove nothing, since Optimum copies them from the checkpoint.
        """
        return all(name.startswith("onnx/") for name in self.parts)

    @property
    def rewrites(self) -> Sequence[tuple[str, ...]]:
        """Return the sets of fusions that are worth trying, the boldest first."""
        known = (FUSE_NORMS, FUSE_ATTENTION)
        matching = tuple(n for n in known if any(n in part.fusions for part in self.parts.values()))
        return [matching[:count] for count in range(len(matching), 0, -1)]

    @cached_property
    def sites(self) -> list[Site]:
        """List the sites of the first step.

        Other files hold the same matrices under other names.
        """
        readers: dict[tuple[str, Hashable, bool], list[Matrix]] = defaultdict(list)
        keys, names = set[str](), set[str]()
        for role, file in self._first_step():
            for matrix in self.parts[file].matrices:
                if matrix.key not in keys:
                    keys.add(matrix.key)
                    source = matrix.key if matrix.is_embedding else matrix.source
                    named = replace(matrix, name=told_apart(_layer_name(role, matrix.name), names))
                    readers[role, source, matrix.is_embedding].append(named)
        release_all()
        return [Site(role, tuple(members)) for (role, *_), members in readers.items()]

    @cached_property
    def stored_matrices(self) -> list[StoredMatrix]:
        """List each constant matrix once, with the obstacle to encoding it, if there is one.

        The matrices of `sites` have the same names here. Convolutions are not listed.
        """
        site_names = {matrix.key: matrix.name for site in self.sites for matrix in site.matrices}
        taken_names, described = set(site_names.values()), []
        first_step = self._stored_for_first_step()
        for matrix in (*first_step.values(), *self._float_copies_for_later_steps(first_step)):
            obstacle = _obstacle(matrix, matrix.key in site_names, matrix.key in first_step)
            name = site_names.get(matrix.key) or told_apart(matrix.name, taken_names)
            described.append(replace(matrix, name=name, obstacle=obstacle))
        release_all()
        return described

    def _stored_for_first_step(self) -> dict[str, StoredMatrix]:
        """Return the matrices that the first step stores, by their keys."""
        by_key: dict[str, StoredMatrix] = {}
        for role, file in self._first_step():
            for matrix in self.parts[file].stored_matrices(first_step_only=True):
                # One use outside a subgraph is enough to calibrate it.
                if matrix.key not in by_key or by_key[matrix.key].is_in_subgraph:
                    by_key[matrix.key] = replace(matrix, name=_layer_name(role, matrix.name))
        return by_key

    def _float_copies_for_later_steps(self, first_step: Collection[str]) -> list[StoredMatrix]:
        """Find the float weights that only a later step holds.

        Quantized ones are left out. They are the first step's weights, but may be joined into
        other groups, and so cannot be recognized by their content.
        """
        by_key = {
            matrix.key: matrix
            for part in self.parts.values()
            for matrix in part.stored_matrices(first_step_only=False)
            if matrix.is_float and matrix.key not in first_step
        }
        return list(by_key.values())

    def write(
        self, plan: FolderPlan, folder: Path, only: Sequence[str] = (), is_trial: bool = False
    ) -> None:
        """Write the model files as the plan says, or `only` some of them."""
        names = {matrix.key: matrix.name for site in self.sites for matrix in site.matrices}
        for name in sorted(plan.layers.keys() - set(names.values())):
            raise _misfit(f"there is no layer {name!r}")

        def encoder(matrix: Matrix) -> Encoded | None:
            """Encode a matrix as the plan says, or return None to leave it in float."""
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

    def write_probe(self, plan: FolderPlan, folder: Path) -> dict[str, str]:
        """Write the first step with a tap before each site and an offset after each matrix."""
        for role, name in self._first_step():
            sites = [
                (position, site) for position, site in enumerate(self.sites) if site.role == role
            ]
            taps = {site.matrices[0].key: tap_port(position) for position, site in sites}
            offsets = {
                matrix.key: offset_port(position, member)
                for position, site in sites
                for member, matrix in enumerate(site.matrices)
            }
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self.parts[name].write_probe(folder / name, plan, taps, offsets)
            release_all()
        return dict(self._first_step())

    def _first_step(self) -> Iterator[tuple[str, str]]:
        route = self.layout.routes[-1]
        return ((role, route[role]) for role in (ENCODER, DECODER) if role in route)


def count_stored_weights(folder: Path, layout: Layout) -> WeightCounts:
    """Read a folder's model files, and count the weights that are stored in each encoding or type.

    All of `layout.parts` must be there. Weights that several files hold count once.
    """
    matrices = FolderSource(folder, layout).stored_matrices
    multiplied = {matrix.digest for matrix in matrices if not matrix.is_embedding}
    counts = WeightCounts(matmuls=Counter(), embeddings=Counter())
    for matrix in matrices:
        if not matrix.is_embedding:
            counts.matmuls[matrix.storage] += matrix.size
        elif matrix.storage == INT4_BLOCKS.name and matrix.digest in multiplied:
            counts.embeddings[INT4_TIED.name] += matrix.size
        else:
            counts.embeddings[matrix.storage] += matrix.size
    return counts


def _layer_name(role: str, name: str) -> str:
    return f"{role}/{name.lstrip('/')}" if role == ENCODER else name


def _obstacle(matrix: StoredMatrix, is_in_site: bool, is_in_first_step: bool) -> str | None:
    """Say why a matrix cannot be encoded, in words that follow "It stays as it is, since"."""
    if not matrix.is_float:
        return "it is already quantized"
    if not is_in_first_step:
        return "only the steps after the first use it"
    if len(matrix.shape) > 2:
        return "it is a stack of matrices"
    if min(matrix.shape) < LEAST_WIDTH:
        return "it is too narrow"
    # An embedding needs no statistics, which cannot be taken inside a subgraph.
    if matrix.is_in_subgraph and not (is_in_site and matrix.is_embedding):
        return "it is inside a branch or a loop"
    return None if is_in_site else f"there is no integer form of this use of {matrix.storage}"


def tap_port(site: int) -> str:
    return f"{TAP}{site}"


def offset_port(site: int, member: int) -> str:
    return f"{OFFSET}{site}_{member}"


def _misfit(what: str) -> OptionError:
    return OptionError(f"The plan does not fit the model: {what}. Use it as calibrate wrote it.")


def _open_part(path: Path) -> Part:
    """Open one model file by its suffix, since Optimum too goes by the files' names."""
    if path.suffix == ".onnx":
        from narrowgauge.formats.onnx.generative.part import OnnxPart

        return OnnxPart(path)
    from narrowgauge.formats.openvino.generative import IrPart

    return IrPart(path)
