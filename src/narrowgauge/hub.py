"""`hf://` addresses: files and folders on the Hugging Face Hub, through its client's cache."""

import glob
import mmap
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from narrowgauge import checkpoints
from narrowgauge.errors import ModelError

PREFIX = "hf://"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "vocab-src.json", "vocab-tgt.json", "target_vocab.json"),
    *("entity_vocab.json", "merges.txt", "bpe.codes", "normalizer.json", "tekken.json"),
    *("tokenizer.model", "tokenizer.model.v[0-9]", "spiece.model", "spm*.model"),
    *("sentencepiece*.model", "source.spm", "target.spm", "*.tiktoken"),
    *("chat_template.jinja", "chat_template.json"),
)
COMPANIONS = (
    *("config.json", "preprocessor_config.json", "processor_config.json", "tokens.txt"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"),
    *("3_Dense/config.json", "3_Dense/model.safetensors", "metadata.yaml"),
    *("sentencepiece.bpe.model", "spm.model"),
    *(name for name in TOKENIZER_FILES if not {"*", "["} & set(name)),
)

_ADDRESS = re.compile(
    r"hf://(?:(?P<type>dataset|model)s/)?+(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
# An ONNX tensor's `location` entry, up to its value. Finding these needs no parsing of gigabytes.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?)([\x00-\x7f])")


class HubError(ModelError):
    """The address is malformed, or the Hub did not give what it names."""


@dataclass(frozen=True)
class _Repository:
    name: str
    type: str
    revision: str | None

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{PREFIX}{'datasets/' if self.type == 'dataset' else ''}{self.name}{revision}"

    @property
    def _keywords(self) -> dict[str, Any]:
        return {"repo_id": self.name, "repo_type": self.type, "revision": self.revision}

    @cached_property
    def files(self) -> list[str]:
        from huggingface_hub import list_repo_files

        with _asking(str(self)):
            return list_repo_files(**self._keywords)

    def download(self, path: str, cached_only: bool = False) -> Path:
        from huggingface_hub import hf_hub_download

        with _asking(f"{self}/{path}"):
            file = hf_hub_download(filename=path, local_files_only=cached_only, **self._keywords)
        return Path(file)

    def download_present(self, paths: list[str]) -> dict[str, Path]:
        """Download those of the paths that exist. With no connection, take those in the cache."""
        from huggingface_hub.errors import HfHubHTTPError

        try:
            listed = self.files
        except HubError as error:
            cached, offline = {}, not isinstance(error.__cause__, HfHubHTTPError)
            for path in paths:
                with suppress(HubError):
                    cached[path] = self.download(path, cached_only=offline)
            return cached
        return {path: self.download(path) for path in paths if path in listed}

    def download_folder(self, folder: str) -> Path:
        from huggingface_hub import snapshot_download

        if not (wanted := self.under(folder)):
            raise HubError(f"{self} has no file or folder {folder}. Check the path.")
        pattern = f"{glob.escape(folder)}/*".lstrip("/")
        with _asking(f"{self}/{folder}"):
            root = Path(snapshot_download(**self._keywords, allow_patterns=pattern))
        for path in wanted:  # the client settles for its cache where the connection breaks
            if not (root / path).exists():
                self.download(path)
        return root / folder

    def under(self, folder: str) -> list[str]:
        return [path for path in self.files if PurePosixPath(path).is_relative_to(folder)]


def is_tokenizer(name: str) -> bool:
    """Say whether transformers saves a part of a tokenizer under this name."""
    return "/" not in name and any(fnmatchcase(name.lower(), known) for known in TOKENIZER_FILES)


def fetch_file(address: str) -> Path:
    """Download the one file that the address names."""
    repository, path = _parse(address)
    if not path:
        raise HubError(f"{address} names no file. Write it as {repository}/path/to/file.")
    return repository.download(path)


def fetch_data(address: str) -> Path:
    """Download a file, or a folder with all that it holds. A data.yaml comes with its folder."""
    repository, path = _parse(address)
    named = PurePosixPath(path)
    if named.suffix.lower() in (".yaml", ".yml"):
        repository.download_folder("/".join(named.parts[:-1]))
    if named.suffix and (present := repository.download_present([path])):
        return present[path]
    return (
        repository.download(path) if path in repository.files else repository.download_folder(path)
    )


def fetch_model(address: str) -> Path:
    """Download the model that is named, or a folder's only one, with its weights and companions."""
    repository, path = _parse(address)
    path = _choose_model(repository, path)
    model = repository.download(path)
    named = PurePosixPath(path)
    snapshot = model.parents[len(named.parts) - 1]
    # The cache names a snapshot after its commit. A branch may move between two downloads.
    repository = replace(repository, revision=snapshot.name)
    weights = [
        repository.download(str(named.parent / location)) for location in _external_data(model)
    ]
    wanted = [place for name in COMPANIONS for place in _places(named, name)]
    wanted.append(f"{named}.json")  # a Piper voice's settings
    if named.suffix.lower() == ".xml":
        wanted.append(str(named.with_suffix(".bin")))
    others = repository.download_present(wanted).values()
    if any(
        file.is_symlink() and file.resolve().parent != model.resolve().parent
        for file in (*weights, *others)
    ):
        with _asking(address):
            return _gathered(repository, snapshot, [model, *weights, *others]) / path
    return model


def fetch_chosen(address: str, choose: Callable[[list[str]], list[str]]) -> Path | None:
    """Download the files of a folder that `choose` picks by name. Return None if it picks none."""
    repository, path = _parse(address)
    names = [
        str(PurePosixPath(file_name).relative_to(path)) for file_name in repository.under(path)
    ]
    if not (wanted := [PurePosixPath(path, file_name) for file_name in choose(names)]):
        return None
    snapshot = repository.download(str(wanted[0])).parents[len(wanted[0].parts) - 1]
    repository = replace(repository, revision=snapshot.name)
    files = [repository.download(str(chosen)) for chosen in wanted]
    for named, file in list(zip(wanted, files, strict=True)):
        files += [
            repository.download(str(named.parent / file_name)) for file_name in _external_data(file)
        ]
    with _asking(address):
        return _gathered(repository, snapshot, files) / path


def fetch_companion(address: str, name: str) -> Path | None:
    """Download the nearest file of this name, from the model's folder up to the top."""
    repository, path = _parse(address)
    model = PurePosixPath(_choose_model(repository, path))
    present = repository.download_present(_places(model, name))
    return next(iter(present.values()), None)


def _parse(address: str) -> tuple[_Repository, str]:
    match = _ADDRESS.fullmatch(address)
    path = PurePosixPath(match["path"] or "") if match else PurePosixPath()
    if not match or path.is_absolute() or ".." in path.parts:
        raise HubError(
            f"Cannot read the address {address}. Write it as hf://owner/repo[@revision]/path, "
            "or hf://datasets/owner/repo[@revision]/path."
        )
    revision = match["revision"] and unquote(match["revision"])
    return _Repository(match["name"], match["type"] or "model", revision), "/".join(path.parts)


def _places(model: PurePosixPath, name: str) -> list[str]:
    own = model.parent / f"{model.stem}.{name}"
    return [str(own), *(str(folder / name) for folder in model.parents)]


def _choose_model(repository: _Repository, path: str) -> str:
    if PurePosixPath(path).suffix.lower() in checkpoints.MODEL_SUFFIXES:
        return path
    files = repository.under(path)
    if not files:
        raise HubError(f"{repository} has no file or folder {path}. Check the path.")
    models = [file for file in files if checkpoints.is_model(file, files)]
    usual = [model for model in models if PurePosixPath(model).name == "model.onnx"]
    if len(usual or models) == 1:
        return (usual or models)[0]
    if models:
        choices = "".join(f"\n  {repository}/{model}" for model in models)
        raise ModelError(f"{repository} holds {len(models)} models. Name one:{choices}")
    weights = [file for file in files if checkpoints.is_checkpoint(file)]
    if not weights and files == [path]:
        return path  # its content will tell its format
    raise ModelError(_export_advice(repository, path, weights))


def _export_advice(repository: _Repository, path: str, weights: list[str]) -> str:
    address = f"{repository}/{path}".rstrip("/")
    lack = f"{address} has no ONNX, TFLite, circle or OpenVINO IR model."
    if not weights:
        return f"{lack} Check the address."
    if weights == [path]:
        lack = f"{address} is a PyTorch checkpoint."
    at_the_top = [weight for weight in weights if "/" not in weight]
    if "config.json" in repository.files and any(map(checkpoints.is_pretrained, at_the_top)):
        folder = repository.download("config.json").parent
        repository.download_present(["modules.json", "config_sentence_transformers.json"])
        if steps := checkpoints.optimum_steps(folder, repository.name, repository.revision):
            return f"{lack} {steps}"
    if len(weights) > 1:
        choices = "".join(f"\n  {repository}/{weight}" for weight in weights)
        return f"{lack} For the command that exports a checkpoint, name one:{choices}"
    return f"{lack} {checkpoints.export_steps(repository.download(weights[0]))}"


def _external_data(model: Path) -> list[str]:
    """List where an ONNX file keeps weights.

    Reading the model refuses places outside its folder.
    """
    if model.suffix.lower() != ".onnx" or not model.stat().st_size:
        return []
    locations = set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for match in list(_LOCATION.finditer(content)):
            low, high = match.groups()
            size = (low[0] & 0x7F | high[0] << 7) if low else high[0]
            # Only `external_data`, field 13, holds such entries; metadata may use the same key.
            before = content[max(0, match.start() - 3) : match.start()]
            if re.search(rb"\x6a[\x80-\xff]?[\x00-\x7f]\Z", before):
                locations.add(content[match.end() : match.end() + size].decode(errors="replace"))
    paths = map(PurePosixPath, sorted(locations))
    return [str(path) for path in paths if not path.is_absolute() and ".." not in path.parts]


def _gathered(repository: _Repository, snapshot: Path, files: list[Path]) -> Path:
    """Gather these files in one folder, as hard links that take no space.

    The cache may spread files over its folders, and runtimes follow no link out of a model's own.
    """
    from huggingface_hub import cached_assets_path

    folder = Path(cached_assets_path("narrowgauge", repository.name, snapshot.name))
    for file in files:
        link = folder / file.relative_to(snapshot)
        link.parent.mkdir(parents=True, exist_ok=True)
        try:
            link.hardlink_to(file.resolve())
        except FileExistsError:
            continue
        except OSError:  # the cache is on another disk
            part = link.with_name(f"{link.name}.{os.getpid()}.part")
            shutil.copyfile(file, part).replace(link)
    return folder


@contextmanager
def _asking(address: str) -> Iterator[None]:
    """Pass on the Hub's whole message: only its last lines say how to get into a gated model."""
    try:
        yield
    except Exception as cause:  # the client has no common base for its errors
        answer = getattr(cause.__cause__, "response", None) is not None
        said = str(cause.__cause__ if answer and isinstance(cause, FileNotFoundError) else cause)
        lines = [line for line in said.splitlines() if line.strip()] or [type(cause).__name__]
        raise HubError("\n  ".join([f"Could not download {address}:", *lines])) from cause
