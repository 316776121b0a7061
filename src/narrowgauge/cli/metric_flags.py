"""The flags that say what to measure."""

from typing import Annotated, Any

from narrowgauge.cli.runtime_flags import option


def _flag(name: str, help: str, metavar: str) -> Any:
    return option(name, help=help, metavar=metavar, panel="Metric")


def metric_flags(
    metric: Annotated[
        list[str] | None,
        _flag(
            "--metric",
            "top1, ap, miou, wer, ndcg, psnr, kl, cosine, worst-class, another from "
            "docs/metrics.md, or FILE.py:FUNCTION. Repeat it for several; top5:0.5 has its own "
            "threshold. Default: by the labels and the outputs.",
            "NAME",
        ),
    ] = None,
    decoder: Annotated[
        str | None,
        _flag(
            "--decoder",
            "How to read the outputs: ssd, yolov5, yolov8 (also for later ones), yolox, detr, "
            "mediapipe, ctc, or FILE.py:FUNCTION.",
            "NAME",
        ),
    ] = None,
    scored_output: Annotated[
        str | None, _flag("--scored-output", "Score only this output of the model.", "NAME")
    ] = None,
    class_map: Annotated[
        str | None,
        _flag("--class-map", "The model's class for each label, as in 1=15,2=7.", "LABEL=MODEL"),
    ] = None,
    vocabulary: Annotated[
        str | None,
        _flag("--vocabulary", "A CTC model's letters: a vocab.json, or one on each line.", "FILE"),
    ] = None,
) -> None:
    """A group for `with_flags`. Its names are those of `MetricOptions`."""
