"""Writes samples that have no file of their own into a scratch folder, one file for each.

Those are the images and clips inside a Parquet or Arrow table, and the segments of recordings that
a manifest lists. From there on they are read as any other files are.
"""

import io
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from narrowgauge.data import folders
from narrowgauge.data.annotations import lists
from narrowgauge.data.arrow_tables import MOST_TABLE_BYTES, ArrowTable
from narrowgauge.data.audio_files import AUDIO_SUFFIXES, MOST_SECONDS
from narrowgauge.data.columns import LABEL_COLUMNS
from narrowgauge.data.dataset import Skipped
from narrowgauge.data.delimited import TextRow
from narrowgauge.data.folders import Listing
from narrowgauge.data.image_files import IMAGE_SUFFIXES
from narrowgauge.data.samples import Annotations
from narrowgauge.data.tables import TextTable, from_arrow, is_file_name, number
from narrowgauge.errors import DataError
from narrowgauge.scratch import writing_scratch

_FILE_COLUMN = "file_name"


def holds_audio(table: ArrowTable) -> bool:
    """Say whether the table's first sample is a clip, and not an image."""
    import soundfile

    column = _media_column(table)
    cells = (row[column] for row in table.rows([column], MOST_TABLE_BYTES))
    cell = next(filter(None, cells), b"")
    if isinstance(cell, Mapping) and "sampling_rate" in cell:
        return True
    try:
        soundfile.info(io.BytesIO(_content(cell) or b""))
    except soundfile.SoundFileError:
        return False
    return True


def unpack_table(
    table: ArrowTable, scratch: Path, columns: lists.Columns, model_classes: Collection[str] = ()
) -> Listing:
    """Write a table's images or clips, and list them with the labels in its other columns."""
    column, is_audio = _media_column(table), holds_audio(table)
    files: list[Path | None] = []
    with writing_scratch(scratch):
        for position, row in enumerate(table.rows([column], MOST_TABLE_BYTES), 1):
            files.append(_write(row[column], scratch / f"row {position:07}", is_audio))
    reason = f"its `{column}` is not in the table"
    others = from_arrow(table, model_classes, plain_only=True)
    if columns.label is None:  # a published table has many columns that are no labels
        stated = [name for name in others.header or () if table.class_names(name)]
        names = (*LABEL_COLUMNS, *lists.TEXT_COLUMNS) if is_audio else LABEL_COLUMNS
        if not others.find_all(names):
            columns = columns._replace(label=stated[0] if len(stated) == 1 else "none")
    listing = _listed(files, others, columns, reason)
    listing.label_files = list(table.files)
    return listing


def cut_segments(
    manifest: TextTable, recordings: list[Path], scratch: Path, columns: lists.Columns
) -> Listing:
    """Write the part of a recording that each row's `offset` and `duration` name, and list them."""
    names = manifest.cells(lists.name_column(manifest))
    by_name = Annotations({name: name for name in names})
    matched = folders.with_annotations(recordings, by_name, manifest.path)
    recording_of = dict(zip(matched.labels or (), matched.images, strict=True))
    files: list[Path | None] = []
    for name, row in zip(names, manifest.rows, strict=True):
        offset, duration = (_seconds(manifest, row, key) for key in ("offset", "duration"))
        recording = recording_of.get(name)
        file = scratch / f"line {row.line:07}, {Path(name).stem} from {offset:g} s.wav"
        is_cut = recording is not None and _cut(recording, offset, duration, file)
        files.append(file if is_cut else None)
    return _listed(files, manifest, columns, "no sound at that place of that recording")


def _listed(
    files: list[Path | None], table: TextTable, columns: lists.Columns, reason: str
) -> Listing:
    """List the files, one for each row, with their rows' labels. `reason` explains a None."""
    pairs = list(zip(files, table.rows, strict=True))
    if not any(files):
        raise DataError(f"No sample of {table.path} can be used: {reason}. Check that file.")
    # The columns that named the samples' former files would compete with the new one.
    kept = [c for c in range(table.width) if not any(map(is_file_name, table.cells(c)[:20]))]
    header = [_FILE_COLUMN, *((table.header or ())[column] for column in kept)]
    rows = [
        TextRow(row.line, [file.name, *(row.cells[column] for column in kept)])
        for file, row in pairs
        if file
    ]
    named = TextTable(table.path, header, rows, table.counted_in)
    listing = folders.with_label_list([file for file in files if file], named, columns)
    listing.skipped += [Skipped(table.place(row), reason) for file, row in pairs if not file]
    return listing


def _media_column(table: ArrowTable) -> str:
    found = table.media_columns()
    usual = [name for name in found if name.lower() in ("image", "img", "audio")]
    if len(usual or found) != 1:
        raise DataError(
            f"Cannot tell which column of {table.path} holds the images or the audio. Its columns "
            f"are {', '.join(table.columns)}. Save it with one such column, or give --reader."
        )
    return (usual or found)[0]


def _content(cell: Any) -> bytes | None:
    content: bytes | None = cell.get("bytes") if isinstance(cell, Mapping) else cell
    return content


def _write(cell: Any, stem: Path, is_audio: bool) -> Path | None:
    """Write one cell as a file. A cell that only names a file elsewhere is not followed."""
    fields = cell if isinstance(cell, Mapping) else {}
    if fields.get("array") and fields.get("sampling_rate"):
        import soundfile

        file = stem.with_suffix(".wav")
        soundfile.write(file, fields["array"], fields["sampling_rate"], "FLOAT")
        return file
    if not (content := _content(cell)):
        return None
    # Decoders go by the content, so any suffix of the right kind will do.
    known, usual = (AUDIO_SUFFIXES, ".wav") if is_audio else (IMAGE_SUFFIXES, ".png")
    suffix = PureWindowsPath(fields.get("path") or "").suffix.lower()
    file = stem.with_suffix(suffix if suffix in known else usual)
    file.write_bytes(content)
    return file


def _seconds(manifest: TextTable, row: TextRow, key: str) -> float:
    """Read a row's offset or duration, which is 0 if it has none."""
    column = manifest.find([key])
    cell = "" if column is None else row.cells[column]
    if (seconds := number(cell or "0")) is None or seconds < 0:
        raise DataError(f"{manifest.place(row)}: the {key} {cell!r} is not seconds. Correct it.")
    return seconds


def _cut(recording: Path, offset: float, duration: float, file: Path) -> bool:
    """Write a segment, and say whether there was one. A duration of 0 goes to the end."""
    import soundfile

    try:
        with soundfile.SoundFile(recording) as sound:
            rate = sound.samplerate
            sound.seek(round(offset * rate))
            frames = round(min(duration or MOST_SECONDS, MOST_SECONDS) * rate)
            samples = sound.read(min(frames, sound.frames - sound.tell()), "float32")
    except (soundfile.SoundFileError, OverflowError):
        return False
    with writing_scratch(file.parent, soundfile.SoundFileError):
        soundfile.write(file, samples, rate, "FLOAT")
    return len(samples) > 0
