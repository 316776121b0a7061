"""Joins a box decoder to the samples: the images' geometry, and the labels' class numbers."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeGuard

import numpy as np

from narrowgauge.data.samples import Boxes, Sample
from narrowgauge.errors import OptionError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.box_decoders import BOX_DECODERS, CLIPPED, recognise
from narrowgauge.measure.boxes import Detections
from narrowgauge.measure.detection import CocoAP, Detect
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import Preview
from narrowgauge.measure.outputs import describe
from narrowgauge.measure.reading import input_size
from narrowgauge.measure.yolo_heads import YoloHead
from narrowgauge.plugins import blamed

_UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_IDS = tuple(coco_id for coco_id in range(1, 91) if coco_id not in _UNUSED_COCO_IDS)


def is_users(decoder: object) -> TypeGuard[Callable[..., Any]]:
    """Say whether a decoder is the user's own function."""
    return callable(decoder) and not isinstance(decoder, YoloHead)


def call_decoder(decoder: Callable[..., Any], sample: Sample, outputs: Outputs) -> Any:
    """Run the user's decoder on copies of the outputs, and blame it for what it raises."""
    pictorial = any(value.ndim > 2 for value in sample.inputs.values())
    size = input_size(sample) if pictorial else None
    with blamed("The decoder", OptionError):
        return decoder({name: value.copy() for name, value in outputs.items()}, size)


def detector(decoder: str | Callable[..., Any]) -> Detect:
    """Return a function that gives boxes in the original image's pixels, by the model's classes."""

    # Each metric asks for the boxes of the same two outputs: the float model's and a candidate's.
    recent: deque[tuple[Sample, Outputs, Detections]] = deque(maxlen=2)

    clips = decoder.task != "obb" if isinstance(decoder, YoloHead) else decoder in CLIPPED

    def detect(sample: Sample, outputs: Outputs) -> Detections:
        for known_sample, known_outputs, detections in recent:
            if known_sample is sample and known_outputs is outputs:
                return detections
        recent.append((sample, outputs, decode(sample, outputs)))
        return recent[-1][2]

    def decode(sample: Sample, outputs: Outputs) -> Detections:
        if is_users(decoder):
            detections = _checked(call_decoder(decoder, sample, outputs))
        else:
            try:
                built_in = decoder if isinstance(decoder, YoloHead) else BOX_DECODERS[str(decoder)]
                detections = built_in(outputs, input_size(sample))
            except ValueError as cause:
                raise OptionError(
                    f"The {decoder} decoder does not fit the outputs ({describe(outputs)}): "
                    f"{cause}. Choose another, or give your own as file.py:function."
                ) from cause
        corners = detections.corners.astype(np.float64)
        if geometry := sample.details.get("geometry"):
            corners = geometry.boxes_to_original(corners, clip=clips)
        return detections._replace(corners=corners)

    return detect


def _checked(result: Any) -> Detections:
    """Turn what a user's decoder returned into Detections, or say what is wrong with it."""
    try:
        corners, scores, classes = (np.asarray(part, np.float64) for part in result)
        count = scores.size
        detections = Detections(
            corners.reshape(count, 4), scores.ravel(), classes.reshape(count).astype(np.int64)
        )
    except (TypeError, ValueError) as cause:
        raise OptionError(
            "A detector's decoder must return (boxes, scores, classes): N rows of left, top, "
            f"right and bottom, N scores and N class numbers ({cause})."
        ) from cause
    return detections.take(
        np.isfinite(detections.corners).all(axis=1) & np.isfinite(detections.scores)
    )


def labelled_detector(
    preview: Preview, decoder: str | Callable[..., Any] | None, class_map: Mapping[int, int]
) -> Detect:
    """Choose the decoder and the class numbering that fit the preview's labels best."""
    if decoder is None and not any(isinstance(s.label, Boxes) and len(s.label) for s, _ in preview):
        decoder = recognised_decoder(preview)  # images without objects cannot tell
    trials: list[tuple[Detect, list[Detections]]] = []
    for detect in map(detector, BOX_DECODERS if decoder is None else [decoder]):
        with suppress(*([OptionError] if decoder is None else [])):
            trials.append((detect, [detect(sample, outputs) for sample, outputs in preview]))
    label = preview[0][0].label
    given = {model: own for own, model in class_map.items()}
    numberings = [given] if given else _numberings(label if isinstance(label, Boxes) else None)
    ranked = [
        (
            _fit(preview, [_renumbered(detections, numbering) for detections in decoded]),
            detect,
            numbering,
        )
        for detect, decoded in trials
        for numbering in numberings
    ]
    if decoder is None and not any(fit[0] >= 5 for fit, _, _ in ranked):
        raise OptionError(
            f"No built-in decoder finds the labelled boxes in these outputs: "
            f"{describe(preview[0][1])}. Check the preprocessing, or pass --decoder with one of "
            f"{', '.join(BOX_DECODERS)}, or your own as file.py:function. If the labels are for "
            "another task, pass --labels none."
        )
    _, best, numbering = max(ranked, key=lambda trial: trial[0])
    return lambda sample, outputs: _renumbered(best(sample, outputs), numbering)


def _numberings(label: Boxes | None) -> list[dict[int, int] | None]:
    """List the ways in which detectors number classes, each as the label for a model's class."""
    ids = (label.category_ids if label is not None else None) or COCO_IDS
    by_id = {category: index for index, category in enumerate(ids)}
    return [
        None,
        by_id,
        {category - 1: index for category, index in by_id.items()},
        {place: by_id[category] for place, category in enumerate(COCO_IDS) if category in by_id},
        {index + 1: index for index in range(max(len(ids), 2000))},  # class 0 is the background
    ]


def _renumbered(detections: Detections, numbering: Mapping[int, int] | None) -> Detections:
    if numbering is None:
        return detections
    classes: Array = np.array(
        [numbering.get(kind, -1) for kind in detections.classes.tolist()], int
    )
    return detections._replace(classes=classes).take(classes >= 0)


def _fit(preview: Preview, detections: list[Detections]) -> tuple[float, int]:
    """Return AP50 and, to break a tie, how many boxes are of a class that the labels can have."""
    decoded = iter(detections)
    metric = CocoAP(lambda sample, outputs: next(decoded), overlaps=(0.5,))
    records = [metric.observe(sample, outputs, outputs) for sample, outputs in preview]
    classes = len(preview[0][0].label.category_ids or COCO_IDS)
    return round(metric.quick_score(records), 6), sum(
        int(np.sum(image.classes < classes)) for image in detections
    )


def recognised_decoder(preview: Preview) -> str | None:
    """Name the built-in decoder that the outputs of every sample point to."""
    if not all("geometry" in sample.details for sample, _ in preview):
        return None
    names = {recognise(outputs, input_size(sample)) for sample, outputs in preview}
    return names.pop() if len(names) == 1 else None


def sure_score(preview: Preview, detect: Detect) -> float:
    """Return the score from which a box counts as the float model's answer: half of its best."""
    best = max(detect(sample, outputs).scores.max(initial=0) for sample, outputs in preview)
    return max(float(best) / 2, 0.05)
