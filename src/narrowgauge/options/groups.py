"""The groups of options that several commands share. None is the same as leaving an option out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike
from narrowgauge.options.base import Flag, Options, flag_of

Data: TypeAlias = PathLike | Iterable[Any]
Function: TypeAlias = Callable[..., Any]
OneMetric: TypeAlias = str | Function | tuple[str | Function, float]
ShapeSpec: TypeAlias = str | Sequence[int] | Mapping[str, str | Sequence[int]]
Indices: TypeAlias = str | int | Iterable[int]

DATA_FLAG = Flag("Images, audio, text, Parquet or an .npz.", "PATH")
SHAPE_HELP = "The inputs' shape: 1,3,224,224, or by name as ids[1,64],mask[1,64]."
BATCH_FLAG = Flag("The batch size to check at. Default: 1, and 16 if it matters.", kind=int)
SCHEDULER_FLAG = Flag("A Dask scheduler to run the samples on.", "ADDRESS")


@dataclass(frozen=True, kw_only=True, eq=False)
class DataOptions(Options):
    """Where the samples' labels are, and how the samples are read."""

    HEADING = "Data"

    labels: Annotated[
        PathLike | Iterable[Any] | None,
        Flag(
            "A list of labels or transcripts, COCO JSON, or a folder of YOLO text, VOC XML, masks "
            "or target images.",
            "PATH",
        ),
    ] = None
    label_offset: Annotated[
        int | None,
        Flag("Add this to each class index: -1 for labels that count from 1.", "N", kind=int),
    ] = None
    preprocess: Annotated[
        PathLike | Function | None,
        Flag(
            "A preset (imagenet, inception, clip, unit, raw, yolo, yolox; for audio, wav2vec2, "
            "whisper, ast), steps such as "
            "resize=256,crop=224,scale=255, both, or a preprocessor_config.json.",
            "SPEC",
        ),
    ] = None
    tokenizer: Annotated[
        PathLike | None, Flag("A tokenizer.json, or its folder. Default: the model's own.", "PATH")
    ] = None
    max_length: Annotated[
        int | None,
        Flag("Pad and cut text, or cut it into windows, of this many tokens.", "N", kind=int),
    ] = None
    text_column: Annotated[
        str | int | None, Flag("The column with the text: a name, or a number from 1.", "COLUMN")
    ] = None
    pair_column: Annotated[
        str | int | None, Flag("The column with a pair's second text, or none.", "COLUMN")
    ] = None
    label_column: Annotated[
        str | int | None, Flag("The column with the label, or none.", "COLUMN")
    ] = None
    group_column: Annotated[
        str | int | None,
        Flag("The column or .npz array that names each sample's patient, clip or such.", "COLUMN"),
    ] = None
    group_by: Annotated[
        str | None, Flag("Count the files of one folder as one group.", "folder")
    ] = None
    pairs: Annotated[
        str | None,
        Flag("Run a pair's texts joined or separate. Default: by the model's output.", "HOW"),
    ] = None
    reader: Annotated[
        str | Function | None, Flag("Your own function that reads --data.", "FILE.py:FUNCTION")
    ] = None
    stream: Annotated[
        bool | None,
        Flag("Each sample is a sequence of steps, through which the state is carried.", kind=bool),
    ] = None
    state: Annotated[
        str | Mapping[str, str] | None,
        Flag(
            "The ports that carry a stream's state, if names do not tell; or none.",
            "INPUT=OUTPUT,...",
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pairs not in (None, "joined", "separate"):
            raise OptionError(f"--pairs is joined or separate, not {self.pairs!r}.")
        if self.group_by not in (None, "folder"):
            raise OptionError(f"--group-by takes only folder, not {self.group_by!r}.")


@dataclass(frozen=True, kw_only=True, eq=False)
class MetricOptions(Options):
    """How a model's outputs are scored."""

    HEADING = "Metric"

    metric: Annotated[
        OneMetric | Sequence[OneMetric] | None,
        Flag(
            "top1, ap, miou, wer, ndcg, psnr, kl, cosine, worst-class, another from "
            "docs/metrics.md, or FILE.py:FUNCTION. Repeat it for several; top5:0.5 has its own "
            "threshold. Default: by the labels and the outputs.",
            "NAME",
            kind=list[str],
        ),
    ] = None
    decoder: Annotated[
        str | Function | None,
        Flag(
            "How to read the outputs: ssd, yolov5, yolov8 (also for later ones), yolox, detr, "
            "mediapipe, ctc, or FILE.py:FUNCTION.",
            "NAME",
        ),
    ] = None
    scored_output: Annotated[str | None, Flag("Score only this output of the model.", "NAME")] = (
        None
    )
    role: Annotated[
        str | Sequence[str] | Mapping[str, str] | None,
        Flag(
            "What one output is for: classes, class-map, mask, vocabulary, ctc, score, embedding, "
            "keypoints, image, audio, values, state, answer, or ignore. Repeat it for several.",
            "OUTPUT=ROLE",
            kind=list[str],
        ),
    ] = None
    class_map: Annotated[
        str | Mapping[int, int] | None,
        Flag("The model's class for each label, as in 1=15,2=7.", "LABEL=MODEL"),
    ] = None
    vocabulary: Annotated[
        PathLike | None, Flag("A CTC model's letters: a vocab.json, or one on each line.", "FILE")
    ] = None


@dataclass(frozen=True, kw_only=True, eq=False)
class GenerationOptions(Options):
    """The request that a generative model is timed on."""

    HEADING = "Generative models"

    prompt_length: Annotated[
        int | None,
        Flag("Tokens in the timed prompt. Default: the samples' mean, or 128.", "N", kind=int),
    ] = None
    reply_length: Annotated[
        int | None,
        Flag("Tokens in the timed reply. Default: the samples' mean, or 128.", "N", kind=int),
    ] = None


DEVICE_HELP = "cpu (the default), gpu, or a device that `doctor` lists."
_Libraries: TypeAlias = PathLike | Sequence[PathLike] | None


@dataclass(frozen=True, kw_only=True, eq=False)
class LoadingOptions(Options):
    """Where a model is loaded, and with which files."""

    HEADING = "Runtime"

    on: Annotated[
        str | None,
        Flag("Run and time models on another machine: ssh://[user@]host[:port].", "ADDRESS"),
    ] = None
    device: Annotated[
        str | None, Flag(DEVICE_HELP, "NAME", "--device", "--target-devices", "-td")
    ] = None
    weights: Annotated[
        PathLike | None, Flag("An IR's .bin, if it is not beside the .xml.", kind=Path)
    ] = None
    cpu_extension: Annotated[
        _Libraries, Flag("A library of custom operators, or a delegate.", kind=Path)
    ] = None
    gpu_extension: Annotated[_Libraries, Flag("The same for the GPU.", kind=Path)] = None


@dataclass(frozen=True, kw_only=True, eq=False)
class RuntimeOptions(LoadingOptions):
    """Where a model is loaded, with one runtime and one thread count."""

    HEADING = "Runtime"

    runtime: Annotated[
        str | None,
        Flag(
            "onnxruntime, litert, openvino or onnxruntime-web. Default: the format's own.", "NAME"
        ),
    ] = None
    threads: Annotated[int | None, Flag("CPU threads. Default: the runtime's own.", kind=int)] = (
        None
    )

    @property
    def runtime_name(self) -> str | None:
        return None if self.runtime is None else self.runtime.strip().lower()


DEFINITIONS_HELP = "The file that defines the config's datasets."
MODELS_HELP = "The folder that the config's model paths start from."
_Path: TypeAlias = PathLike | None


@dataclass(frozen=True, kw_only=True, eq=False)
class CheckerOptions(Options):
    """An Accuracy Checker config, which names a model, its data and its metrics."""

    HEADING = "Accuracy Checker config"

    config: Annotated[_Path, Flag("An Accuracy Checker YAML file.", "FILE", "-c")] = None
    definitions: Annotated[_Path, Flag(DEFINITIONS_HELP, "FILE", "-d")] = None
    models: Annotated[_Path, Flag(MODELS_HELP, "FOLDER", "-m")] = None
    source: Annotated[_Path, Flag("The folder that its data paths start from.", "FOLDER", "-s")] = (
        None
    )
    annotations: Annotated[
        _Path, Flag("Another folder to look for annotations in.", "FOLDER", "-a")
    ] = None
    extensions: Annotated[
        _Path, Flag("The folder that its extension paths start from.", "FOLDER", "-e")
    ] = None
    target_framework: Annotated[
        str | None, Flag("Use the launcher of this framework.", "NAME", "-tf")
    ] = None
    target_tags: Annotated[
        Sequence[str] | None,
        Flag("Use the launchers with one of these tags.", "TAG,...", "-tt", kind=list[str]),
    ] = None
    metric_name: Annotated[str | None, Flag("Use only the metric of this name.", "NAME", "-mn")] = (
        None
    )
    metric_type: Annotated[
        str | None, Flag("Use only the metrics of this type.", "TYPE", "-mt")
    ] = None
    subset_size: Annotated[
        int | str | None, Flag("Use this many samples, or a share such as 10%.", "N", "-ss")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        own = (name for name in self.given() if name in CheckerOptions.__annotations__)
        if self.config is None and (name := next(own, None)):
            raise OptionError(
                f"{flag_of(name)} goes with an Accuracy Checker config. Name one with -c."
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelOptions(DataOptions, MetricOptions, GenerationOptions, RuntimeOptions):
    """All that says how one model is loaded, fed and scored."""


@dataclass(frozen=True, kw_only=True, eq=False)
class WritingOptions(Options):
    """What every command that writes a file takes."""

    force: Annotated[
        bool, Flag("Replace an output that narrowgauge did not write for this model.", kind=bool)
    ] = False


@dataclass(frozen=True, kw_only=True, eq=False)
class RunningOptions(WritingOptions):
    """What every command that runs a model takes."""

    progress: str | bool | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class ReportOptions(Options):
    """A report of the result."""

    HEADING = "Report"

    report: Annotated[
        PathLike | None,
        Flag("Also write a report: FILE.html, one page that opens offline, or FILE.md.", "FILE"),
    ] = None


@dataclass(frozen=True, kw_only=True, eq=False)
class SampleReportOptions(ReportOptions):
    """A report that may show some of the samples."""

    HEADING = "Report"

    samples: Annotated[
        bool,
        Flag(
            "Show samples' images, texts and names in the result and the HTML report.",
            *("", "--samples/--no-samples"),
            kind=bool,
        ),
    ] = False
    report_samples: bool = False
    """The same as `samples`."""

    @property
    def shows_samples(self) -> bool:
        return self.samples or self.report_samples
