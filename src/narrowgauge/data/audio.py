"""Lists audio files, and pairs them with their transcripts or classes."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from narrowgauge.data import folders, unpacking
from narrowgauge.data.annotations import lists
from narrowgauge.data.arrow_tables import open_table
from narrowgauge.data.audio_files import AUDIO_SUFFIXES, MOST_SECONDS, decode_parts
from narrowgauge.data.columns import Column
from narrowgauge.data.dataset import Skipped
from narrowgauge.data.folders import Listing
from narrowgauge.data.image_files import find_files
from narrowgauge.data.label_values import ClassName, LabelCell
from narrowgauge.data.samples import Annotations
from narrowgauge.data.tables import TextTable, is_numeric
from narrowgauge.data.text_files import numbered_lines, read_text
from narrowgauge.errors import DataError
from narrowgauge.files import PathLike
from narrowgauge.graph.tensor import Array
from narrowgauge.terminal import some

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".txt")
_TABLE_NAME = re.compile(r"metadata\.(csv|tsv|jsonl)|transcript(ion)?s\.\w+", re.IGNORECASE)
_CLIP_FOLDERS = ("wavs", "wav", "clips", "audio")
_LIBRISPEECH = ".trans.txt"
_ENDINGS = "|".join(map(re.escape, sorted(AUDIO_SUFFIXES)))
_CLIP_NAME = re.compile(rf"""[^\s"',;|]+(?:{_ENDINGS})(?![^\s"',;|])""", re.IGNORECASE)
_GLANCE_BYTES = 2**14

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Clip:
    """One audio file and its label."""

    path: Path
    name: str
    label: str | None
    """Its transcript or its class. A folder's name is a `ClassName`."""


def is_audio(path: Path) -> bool:
    """Say whether a path is an audio file, a folder that holds some, or a table that lists some."""
    if path.is_dir() and find_files(path, AUDIO_SUFFIXES):
        return True
    if table := open_table(path):
        return bool(table.media_columns()) and unpacking.holds_audio(table)
    suffix = path.suffix.lower()
    return suffix in AUDIO_SUFFIXES or (suffix in _TABLE_SUFFIXES and _lists_clips(path))


def list_clips(
    path: Path, scratch: Callable[[], Path], labels: PathLike | None = None, column: Column = None
) -> list[Clip]:
    """List the clips by name. `labels` may be `none`, and `column` is `--label-column`.

    A clip without a label, and a label without a clip, are left out with a warning.
    """
    unlabelled = isinstance(labels, str) and labels.lower() == "none"
    file = None if labels is None or unlabelled else Path(labels).expanduser()
    listing = find_clips(path, file, lists.Columns(column), find=not unlabelled, scratch=scratch)
    files, skipped = listing.images, listing.skipped
    if skipped:
        names = some(f"{clip.name} ({clip.reason})" for clip in skipped)
        log.warning("Skipped %d of %d samples: %s.", len(skipped), len(skipped) + len(files), names)
    texts: list[str | None] = [
        str(label) if isinstance(label, LabelCell) else ClassName(label)
        for label in listing.labels or ()
    ]
    return list(map(Clip, files, clip_names(files), texts or [None] * len(files)))


def read_clip(path: Path, rate: int, most: int | None = None) -> Array:
    """Return mono float32 at this rate, decoding no more than the first `most` samples.

    The values are from −1 to 1, unless the file holds louder floats.
    """
    with naming_clip(path), closing(decode_parts(path, rate, most or MOST_SECONDS * rate)) as parts:
        return next(parts)


@contextmanager
def naming_clip(path: Path) -> Iterator[None]:
    """Turn the bare reason of a decoder's DataError into a message that names the file."""
    try:
        yield
    except DataError as error:
        raise DataError(f"Cannot read {path}: {error}. Repair or remove that file.") from error


def clip_names(files: Sequence[Path]) -> list[str]:
    """Name clips by their paths from the folder that they share."""
    paths = [file.absolute() for file in files]
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return [path.relative_to(root).as_posix() for path in paths]


def find_clips(
    data: Path, labels: Path | None, columns: lists.Columns, find: bool, scratch: Callable[[], Path]
) -> Listing:
    """List the clips of a folder, a file or a table. With `find`, also look for their labels.

    `scratch` makes a folder for clips that have no file of their own.
    """
    if not data.exists():
        raise DataError(f"The data path {data} does not exist. Check it.")
    is_table = data.is_file() and data.suffix.lower() not in AUDIO_SUFFIXES
    clips = [] if is_table else find_files(data, AUDIO_SUFFIXES) if data.is_dir() else [data]
    unlabelled = columns._replace(label="none")
    if not clips and (table := open_table(data)):
        return _tidied(unpacking.unpack_table(table, scratch(), columns if find else unlabelled))
    found = _find_tables(clips, data) if find and data.is_dir() else []
    if manifest := _with_offsets([labels] if labels else [data] if is_table else found, columns):
        recordings = clips or _recordings_of(manifest, data.parent)
        wanted = columns if find or labels else unlabelled
        return _tidied(unpacking.cut_segments(manifest, recordings, scratch(), wanted))
    if not is_table:
        if not clips:
            raise DataError(f"{data} holds no audio. Name a folder with WAV or FLAC files.")
        listing = _with_found_labels(clips, data, columns) if find and not labels else None
        listing = listing or Listing(clips)
    else:
        own = find and not labels
        listing = _listed_clips(data, columns if own else unlabelled)
        listing.labels = listing.labels if own else None
    if labels is not None:
        root = data if data.is_dir() else data.parent
        labelled = _with_labels(listing.images, root, labels, columns)
        listing = replace(labelled, skipped=listing.skipped + labelled.skipped)
    return _tidied(listing)


def _with_offsets(tables: Sequence[Path], columns: lists.Columns) -> TextTable | None:
    """Read the manifest among these tables that lists segments of recordings, as NeMo's may."""
    for file in tables:
        if file.is_file() and re.search(r"(?i)\boffset\b", read_text(file)):
            table = lists.read_label_table(file, columns)
            if table.find(["offset"]) is None:
                continue
            if len(tables) > 1:
                raise DataError(f"{file} is one of several tables of clips. Name one as --data.")
            return table
    return None


def _recordings_of(table: TextTable, folder: Path) -> list[Path]:
    return _named_clips(table.cells(lists.name_column(table)), folder)


def _named_clips(names: Collection[str], folder: Path) -> list[Path]:
    """Find the files that these names may mean: by their paths from the folder, or below it."""
    named = {folder / name.replace("\\", "/") for name in names}
    clips = {Path(os.path.normpath(path)) for path in named if _is_file(path)}
    if len(clips) < len(named):
        clips |= {Path(os.path.normpath(path)) for path in find_files(folder, AUDIO_SUFFIXES)}
    return sorted(clips)


def _tidied(listing: Listing) -> Listing:
    """Drop blank labels and collapse white space, since a line break in a text is no error."""
    if listing.labels is None:
        return listing
    pairs = list(zip(listing.images, listing.labels, strict=True))
    kept = {clip: _spaced(label) for clip, label in pairs if label not in ("", None)}
    if not kept:
        raise DataError(
            f"The labels in {some(listing.label_files, 2)} are all empty. Fill them in, or give "
            "--labels none."
        )
    blank = [Skipped(clip.name, folders.NO_LABEL) for clip, _ in pairs if clip not in kept]
    skipped = listing.skipped + blank
    return replace(listing, images=list(kept), labels=list(kept.values()), skipped=skipped)


def _spaced(label: Any) -> Any:
    return (
        LabelCell.at(" ".join(label.split()), label.place)
        if isinstance(label, LabelCell)
        else label
    )


def _glance(file: Path) -> list[str]:
    """Read a file's first lines, just to look for file names. It may be a large corpus."""
    try:
        with file.open("rb") as stream:
            start = stream.read(_GLANCE_BYTES)
    except OSError:  # reading it as a table names the cause
        return []
    text = start.replace(b"\0", b"").decode("utf-8-sig", "ignore")
    return [line.strip() for line in text.splitlines() if line.strip()]


def _lists_clips(table: Path) -> bool:
    """Say whether a table's first lines name audio files."""
    lines = _glance(table)
    if 2 * sum(bool(_CLIP_NAME.search(line)) for line in lines) >= max(len(lines), 1):
        return True
    stems = [re.split(r"[\s,;|]", line)[0].strip('"') for line in lines[:5]]
    names = _CLIP_NAME.findall("\n".join(lines))[:5]
    names += map("".join, product(stems, (".wav", ".flac")))
    places = product(("", *_CLIP_FOLDERS), names)
    return any(_is_file(table.parent / folder / name) for folder, name in places)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - pathlib raises if a text is too long for a name


def _listed_clips(file: Path, columns: lists.Columns) -> Listing:
    """List the clips that a table names, by their paths from its folder or anywhere below it."""
    annotations = _read_table(file, columns)
    clips = _named_clips(annotations.labels, file.parent)
    if not clips:
        raise DataError(
            f"{file} lists {some(annotations.labels, 2)}, which are not in its folder. Give the "
            "folder of the clips as --data, and this file as --labels."
        )
    listing = folders.with_annotations(clips, annotations, file)
    listing.skipped = [skipped for skipped in listing.skipped if skipped.reason != folders.NO_LABEL]
    return listing


def _read_table(file: Path, columns: lists.Columns) -> Annotations:
    """Read the labels in a table of clips, or in one of LibriSpeech's transcript files."""
    if file.name.lower().endswith(_LIBRISPEECH):
        lines = [(number, line.split()) for number, line in numbered_lines(read_text(file))]
        if not lines:
            raise DataError(f"{file} is empty. Put a clip's name and its transcript on each line.")
        texts = {
            name: LabelCell.at(" ".join(words), f"{file}, line {n}") for n, (name, *words) in lines
        }
        return Annotations(texts, files=[file])
    table = lists.read_label_table(file, columns)
    if columns.label is None and _is_ljspeech(table):
        columns = columns._replace(label=3)
    annotations = lists.labels_by_name(table, columns)
    # A row with an empty label still names a clip, which must not vanish unnoticed.
    blank = dict.fromkeys(filter(None, table.cells(lists.name_column(table))), "")
    return replace(annotations, labels=blank | annotations.labels)


def _is_ljspeech(table: TextTable) -> bool:
    """Recognise LJSpeech's columns: a name, the printed text, and the similar spoken text."""
    if table.header or table.width != 3 or is_numeric(table.cells(2)):
        return False
    return any(" " in row.cells[1] and row.cells[1] == row.cells[2] for row in table.rows)


def _with_labels(clips: list[Path], root: Path, labels: Path, columns: lists.Columns) -> Listing:
    """Pair the clips with the labels that `--labels` names."""
    if labels.is_dir():
        if texts := _from_text_files(clips, labels):
            return texts
        raise DataError(f"{labels} holds no NAME.txt for any NAME.wav. Check --labels.")
    if by_class := folders.with_class_list(clips, root, read_text(labels), labels):
        return by_class
    if not _lists_clips(labels):
        table = lists.read_label_table(labels, columns)
        if table.width == 1 and is_numeric(table.cells(0)):
            return Listing(clips, lists.labels_in_order(table, columns, len(clips)))
    listing = folders.with_annotations(clips, _read_table(labels, columns), labels)
    if listing.labels is None and columns == lists.Columns():
        raise DataError(f"{labels} has one column. Put a clip's name and its label on each line.")
    return listing


def _with_found_labels(clips: list[Path], data: Path, columns: lists.Columns) -> Listing | None:
    """Pair the clips with labels that lie beside them, or return None if there are none."""
    if data.is_file():
        own = data.with_suffix(".txt")
        return _from_texts(clips, [own], data.parent) if own.is_file() else None
    tables = _find_tables(clips, data)
    if not tables:
        return _from_text_files(clips, data) or folders.with_class_folders(clips, data)
    parts = [_read_table(path, columns) for path in tables]
    if len(parts) == 1:
        return folders.with_annotations(clips, parts[0], tables[0])
    labels: dict[str, str] = {}
    groups: dict[str, str] = {}
    for table, part in zip(tables, parts, strict=True):
        folder = table.parent.as_posix()
        labels |= {f"{folder}/{name}": label for name, label in part.labels.items()}
        groups |= {f"{folder}/{name}": group for name, group in (part.groups or {}).items()}
    return folders.with_annotations(clips, Annotations(labels, None, tables, groups or None), data)


def _find_tables(clips: list[Path], root: Path) -> list[Path]:
    """Find the tables of labels: at most one in each folder, but all of LibriSpeech's."""
    stems = {clip.with_suffix("") for clip in clips}
    files = [
        path for path in find_files(root, _TABLE_SUFFIXES) if path.with_suffix("") not in stems
    ]
    if chapters := [file for file in files if file.name.lower().endswith(_LIBRISPEECH)]:
        return chapters
    tables = [file for file in files if _TABLE_NAME.fullmatch(file.name)] or [
        file
        for file in files
        # Other .txt files are notes, or the bare lists of a split.
        if file.parent == root and (file.suffix != ".txt" or file.stem in ("labels", "metadata"))
        if _lists_clips(file)
    ]
    if not tables and root.resolve().name.lower() in _CLIP_FOLDERS:
        above = sorted(root.resolve().parent.iterdir())
        tables = [path for path in above if _TABLE_NAME.fullmatch(path.name) and _lists_clips(path)]
    by_folder = defaultdict(list)
    for table in tables:
        by_folder[table.parent].append(table.name)
    for folder, names in by_folder.items():
        if len(names) > 1:
            raise DataError(
                f"{folder} holds several tables of clips: {some(names)}. Name one as --data or "
                "--labels, or give --labels none."
            )
    return tables


def _from_text_files(clips: list[Path], folder: Path) -> Listing | None:
    stems = {clip.stem for clip in clips}
    files = [path for path in find_files(folder, [".txt"]) if path.stem in stems]
    return _from_texts(clips, files, folder) if files else None


def _from_texts(clips: list[Path], files: list[Path], folder: Path) -> Listing:
    """Pair each clip with the text file of the same name."""
    texts = {
        file.absolute().with_suffix("").as_posix(): LabelCell.at(read_text(file).strip(), str(file))
        for file in files
    }
    return folders.with_annotations(clips, Annotations(texts, files=files), folder.absolute())
