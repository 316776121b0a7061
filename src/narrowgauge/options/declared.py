"""The options that commands share, each declared once. The flags are made from these.

It imports nothing heavy, so that `--help` is quick. None is the same as leaving an option out.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypedDict, TypeVar, cast

from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike

Function: TypeAlias = Callable[..., Any]
OneMetric: TypeAlias = str | Function | tuple[str | Function, float]
_Group = TypeVar("_Group")


class Flag:
    """An option on the command line, where it has its keyword's name unless one is given."""

    def __init__(self, help: str, metavar: str = "", *spellings: str, kind: Any = str) -> None:
        self.help, self.metavar, self.spellings, self.kind = help, metavar, spellings, kind


class DataOptions(TypedDict, total=False):
    labels: Annotated[
        PathLike | Iterable[Any] | None,
        Flag(
            "A list of labels or transcripts, COCO JSON, or a folder of YOLO text, VOC XML, masks "
            "or target pictures.",
            "PATH",
        ),
    ]
    label_offset: Annotated[
        int | None,
        Flag("Add this to each class index: -1 for labels that count from 1.", "N", kind=int),
    ]
    preprocess: Annotated[
        PathLike | Function | None,
        Flag(
            "A preset (imagenet, inception, clip, unit, raw, yolo, yolox; for audio, wav2vec2, "
            "whisper, ast), steps such as "
            "resize=256,crop=224,scale=255, both, or a preprocessor_config.json.",
            "SPEC",
        ),
    ]
    tokenizer: Annotated[
        PathLike | None, Flag("A tokenizer.json. Default: the one beside the model.", "FILE")
    ]
    max_length: Annotated[
        int | None,
        Flag("Pad and cut text, or cut it into windows, of this many tokens.", "N", kind=int),
    ]
    text_column: Annotated[
        str | int | None, Flag("The column with the text: a name, or a number from 1.", "COLUMN")
    ]
    pair_column: Annotated[
        str | int | None, Flag("The column with a pair's second text, or none.", "COLUMN")
    ]
    label_column: Annotated[str | int | None, Flag("The column with the label, or none.", "COLUMN")]
    group_column: Annotated[
        str | int | None,
        Flag("The column or .npz array that names each sample's patient, clip or such.", "COLUMN"),
    ]
    group_by: Annotated[str | None, Flag("Count the files of one folder as one group.", "folder")]
    pairs: Annotated[
        str | None,
        Flag("Run a pair's texts joined or separate. Default: by the model's output.", "HOW"),
    ]
    reader: Annotated[
        str | Function | None, Flag("Your own function that reads --data.", "FILE.py:FUNCTION")
    ]
    stream: Annotated[
        bool | None,
        Flag("Each sample is a sequence of steps, through which the state is carried.", kind=bool),
    ]
    state: Annotated[
        str | Mapping[str, str] | None,
        Flag(
            "The ports that carry a stream's state, if names do not tell; or none.",
            "INPUT=OUTPUT,...",
        ),
    ]


class MetricOptions(TypedDict, total=False):
    metric: Annotated[
        OneMetric | Sequence[OneMetric] | None,
        Flag(
            "top1, ap, miou, wer, ndcg, psnr, kl, cosine, worst-class, another from "
            "docs/metrics.md, or FILE.py:FUNCTION. Repeat it for several; top5:0.5 has its own "
            "threshold. Default: by the labels and the outputs.",
            "NAME",
            kind=list[str],
        ),
    ]
    decoder: Annotated[
        str | Function | None,
        Flag(
            "How to read the outputs: ssd, yolov5, yolov8 (also for later ones), yolox, detr, "
            "mediapipe, ctc, or FILE.py:FUNCTION.",
            "NAME",
        ),
    ]
    scored_output: Annotated[str | None, Flag("Score only this output of the model.", "NAME")]
    class_map: Annotated[
        str | Mapping[int, int] | None,
        Flag("The model's class for each label, as in 1=15,2=7.", "LABEL=MODEL"),
    ]
    vocabulary: Annotated[
        PathLike | None, Flag("A CTC model's letters: a vocab.json, or one on each line.", "FILE")
    ]


class GenerationOptions(TypedDict, total=False):
    prompt_length: Annotated[
        int | None,
        Flag("Tokens in the timed prompt. Default: the samples' mean, or 128.", "N", kind=int),
    ]
    reply_length: Annotated[
        int | None,
        Flag("Tokens in the timed reply. Default: the samples' mean, or 128.", "N", kind=int),
    ]


DEVICE_HELP = "cpu (the default), gpu, or a device that `doctor` lists."
_Libraries: TypeAlias = PathLike | Sequence[PathLike] | None


class LoadingOptions(TypedDict, total=False):
    on: Annotated[
        str | None,
        Flag("Run and time models on another machine: ssh://[user@]host[:port].", "ADDRESS"),
    ]
    device: Annotated[str | None, Flag(DEVICE_HELP, "NAME", "--device", "--target-devices", "-td")]
    weights: Annotated[
        PathLike | None, Flag("An IR's .bin, if it is not beside the .xml.", kind=Path)
    ]
    cpu_extension: Annotated[
        _Libraries, Flag("A library of custom operators, or a delegate.", kind=Path)
    ]
    gpu_extension: Annotated[_Libraries, Flag("The same for the GPU.", kind=Path)]


class RuntimeOptions(LoadingOptions, total=False):
    runtime: Annotated[
        str | None, Flag("onnxruntime, litert or openvino. Default: the format's own.", "NAME")
    ]
    threads: Annotated[int | None, Flag("CPU threads. Default: the runtime's own.", kind=int)]


DEFINITIONS_HELP = "The file that defines the config's datasets."
MODELS_HELP = "The folder that the config's model paths start from."
_Path: TypeAlias = PathLike | None


class CheckerOptions(TypedDict, total=False):
    config: Annotated[_Path, Flag("An Accuracy Checker YAML file.", "FILE", "-c")]
    definitions: Annotated[_Path, Flag(DEFINITIONS_HELP, "FILE", "-d")]
    models: Annotated[_Path, Flag(MODELS_HELP, "FOLDER", "-m")]
    source: Annotated[_Path, Flag("The folder that its data paths start from.", "FOLDER", "-s")]
    annotations: Annotated[
        _Path, Flag("Another folder to look for annotations in.", "FOLDER", "-a")
    ]
    extensions: Annotated[
        _Path, Flag("The folder that its extension paths start from.", "FOLDER", "-e")
    ]
    target_framework: Annotated[
        str | None, Flag("Use the launcher of this framework.", "NAME", "-tf")
    ]
    target_tags: Annotated[
        Sequence[str] | None,
        Flag("Use the launchers with one of these tags.", "TAG,...", "-tt", kind=list[str]),
    ]
    metric_name: Annotated[str | None, Flag("Use only the metric of this name.", "NAME", "-mn")]
    metric_type: Annotated[str | None, Flag("Use only the metrics of this type.", "TYPE", "-mt")]
    subset_size: Annotated[
        int | str | None, Flag("Use this many samples, or a share such as 10%.", "N", "-ss")
    ]


def picked(group: type[_Group], keywords: Mapping[str, Any]) -> _Group:
    """The group's options among a command's keywords."""
    return cast(_Group, {key: keywords[key] for key in group.__annotations__ if key in keywords})


def refuse_unknown(function: str, keywords: Mapping[str, object], group: type) -> None:
    """For keywords that a function's `**options` would otherwise swallow."""
    for key in keywords.keys() - group.__annotations__.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {key!r}")


def split_checker_options(options: Mapping[str, Any]) -> tuple[CheckerOptions, dict[str, Any]]:
    """The config's options that were given, and all the other options."""
    keys = CheckerOptions.__annotations__
    given = {key: options[key] for key in keys if options.get(key) not in (None, [], ())}
    if given and "config" not in given:
        flag = next(iter(given)).replace("_", "-")
        raise OptionError(f"--{flag} goes with an Accuracy Checker config. Name one with -c.")
    return cast(CheckerOptions, given), {key: options[key] for key in options if key not in keys}


def positive(count: object, what: str) -> int:
    """The count as an int, or an OptionError about `what` unless it is a whole 1 or more."""
    if isinstance(count, bool) or not hasattr(count, "__index__") or count.__index__() < 1:
        raise OptionError(f"{what} must be a whole number of at least 1, not {count!r}.")
    return int(count.__index__())
