"""The flags that say how to read `--data`."""

from typing import Annotated, Any

import typer


def _flag(help: str, metavar: str) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Data", show_default=False)


def data_flags(
    labels: Annotated[
        str | None,
        _flag(
            "A label list, COCO JSON, or a folder of YOLO text, VOC XML, masks or target pictures.",
            "PATH",
        ),
    ] = None,
    label_offset: Annotated[
        int | None, _flag("Add this to each class index: -1 for labels that count from 1.", "N")
    ] = None,
    preprocess: Annotated[
        str | None,
        _flag(
            "A preset (imagenet, inception, clip, unit, raw, yolo, yolox), steps such as "
            "resize=256,crop=224,scale=255, both, or a preprocessor_config.json.",
            "SPEC",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, _flag("A tokenizer.json. Default: the one beside the model.", "FILE")
    ] = None,
    max_length: Annotated[int | None, _flag("Pad and cut text to this many tokens.", "N")] = None,
    text_column: Annotated[
        str | None, _flag("The column with the text: a name, or a number from 1.", "COLUMN")
    ] = None,
    pair_column: Annotated[
        str | None, _flag("The column with a pair's second text, or none.", "COLUMN")
    ] = None,
    label_column: Annotated[
        str | None, _flag("The column with the label, or none.", "COLUMN")
    ] = None,
    group_column: Annotated[
        str | None,
        _flag("The column or .npz array that names each sample's patient, clip or such.", "COLUMN"),
    ] = None,
    group_by: Annotated[
        str | None, _flag("Count the files of one folder as one group.", "folder")
    ] = None,
    pairs: Annotated[
        str | None,
        _flag("Run a pair's texts joined or separate. Default: by the model's output.", "HOW"),
    ] = None,
    reader: Annotated[
        str | None, _flag("Your own function that reads --data.", "FILE.py:FUNCTION")
    ] = None,
) -> None:
    """A group for `with_flags`. Its names are those of `DataOptions`."""
