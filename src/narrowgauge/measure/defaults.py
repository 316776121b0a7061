"""Chooses the metrics to guard when the user names none: by the labels, or by the roles."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from narrowgauge.data.samples import Boxes, Mask, Sample, TargetImage
from narrowgauge.errors import DataError, OptionError
from narrowgauge.measure import reading
from narrowgauge.measure.agreement import Agreement, ExpectedIoU, KlDivergence, MaskAgreement
from narrowgauge.measure.catalogue import build
from narrowgauge.measure.classification import ExpectedAccuracy
from narrowgauge.measure.detector import detector
from narrowgauge.measure.embeddings import CentredCosine, Cosine, are_crowded
from narrowgauge.measure.images import Ssim, image_pairs
from narrowgauge.measure.instance_ap import NAMES as SHAPE_METRICS
from narrowgauge.measure.instance_ap import has_shapes
from narrowgauge.measure.keypoints import has_visibility, keypoint_error
from narrowgauge.measure.metric import Metric
from narrowgauge.measure.output_error import RelativeError
from narrowgauge.measure.outputs import within_unit
from narrowgauge.measure.ranking import RankCorrelation, ranking_score
from narrowgauge.measure.roles import OutputRole, Reading, takes_tokens
from narrowgauge.measure.speech import DurationError, SpectralDistance
from narrowgauge.measure.task import Task
from narrowgauge.measure.transcripts import MOST_UNLISTED, ErrorRate, ctc_decoder, lacks_spaces
from narrowgauge.measure.yolo_heads import YoloHead
from narrowgauge.terminal import some


class Guards(NamedTuple):
    """The default metrics, with sentences on how they were chosen."""

    metrics: list[Metric]
    """The metrics, the main one first."""
    notes: list[str]


class _Labelled(NamedTuple):
    names: list[str]
    """The metric to guard, followed by those that are usually quoted beside it."""
    outputs: Sequence[str]
    """The outputs that the first metric reads."""


def labelled_names(task: Task) -> list[str]:
    """Name the metric that suits the labels, and then those that are usually quoted beside it."""
    return _by_labels(task).names


def _by_labels(task: Task) -> _Labelled:
    sample = task.preview[0][0]
    if isinstance(sample.label, Boxes) or task.detects:
        return _Labelled(_for_objects(task), _box_outputs(task))
    gives_image = task.readings[0].role is OutputRole.IMAGE
    if isinstance(sample.label, TargetImage) or (gives_image and not _is_whole(sample.label)):
        return _Labelled(["psnr", "ssim"], [task.likeliest(OutputRole.IMAGE)])
    if isinstance(sample.label, Mask):
        return _Labelled(["miou", "pixel-accuracy"], [reading.map_output(task.preview)])
    return _by_text(task, sample) or _by_numbers(task, sample)


def _for_objects(task: Task) -> list[str]:
    """Name the metrics of labelled objects: of their shapes, if the labels have those."""
    head = task.head
    if head is None or not any(has_shapes(seen.label, head.task) for seen, _ in task.preview):
        return ["ap", "ap50"]
    return [SHAPE_METRICS[head.task], *([] if head.task == "obb" else ["ap", "ap50"])]


def _guards_of_objects(task: Task, first: str) -> list[str]:
    """Name what a detector is guarded by beside its main metric."""
    if first in SHAPE_METRICS.values():
        return [*([] if first == "obb-ap" else ["ap"]), "cut-off-agreement"]
    if first not in ("ap", "box-agreement"):
        return []
    return [*(["shape-agreement"] if task.head else []), "cut-off-agreement"]


def _is_whole(label: object) -> bool:
    values = np.asarray(label)
    return values.dtype.kind in "biuf" and not (values % 1).any()


def _by_text(task: Task, sample: Sample) -> _Labelled | None:
    tagged = task.outputs_with(OutputRole.CLASS_MAP) if takes_tokens(sample) else []
    fits = any(task.preview[0][1][name].shape[1] == np.size(sample.label) for name in tagged)
    if "word_ids" in sample.details or (fits and _is_whole(sample.label)):
        return _Labelled(["entity-f1"], [task.reading_as(OutputRole.CLASS_MAP).output])
    if isinstance(sample.label, tuple):
        return _Labelled(["span-f1", "exact-match"], task.span_outputs)
    if isinstance(sample.label, str) or ("label_text" in sample.details and transcribes(task)):
        texts = (str(seen.details.get("label_text", seen.label)) for seen, _ in task.preview)
        by_letters = "geometry" in sample.details or lacks_spaces(texts)
        names = ["cer", "wer"] if by_letters else ["wer", "cer"]
        return _Labelled(names, [task.text_output or task.ctc.reading.output])
    return None


def transcribes(task: Task) -> bool:
    """Say whether the model's answer is text, by its outputs or by its vocabulary."""
    if task.text_output or task.outputs_with(OutputRole.CTC):
        return True
    sample, outputs = task.preview[0]
    widths = [
        output.shape[-1] for output in outputs.values() if output.ndim == 3 and output.shape[1] > 1
    ]
    if not widths or takes_tokens(sample) or task.gives_boxes or not task.letters:
        return False
    return any(0 <= width - len(task.letters) <= MOST_UNLISTED for width in widths)


def _by_numbers(task: Task, sample: Sample) -> _Labelled:
    labels = [np.asarray(seen.label) for seen, _ in task.preview]
    whole = all(map(_is_whole, labels))
    ranks = sample.second is not None or task.outputs_with(OutputRole.SCORE)
    if ranks and whole and all("query" in seen.details for seen, _ in task.preview):
        return _Labelled(["ndcg", "mrr"], [task.number_output])
    if sample.second is not None:
        return _Labelled(["spearman"], task.embeddings or [task.number_output])
    sizes = {name: value.size for name, value in task.preview[0][1].items()}
    columns = np.squeeze(labels[0]).shape[1:]
    if task.outputs_with(OutputRole.KEYPOINTS) and columns in ((2,), (3,)):
        name = task.likeliest(OutputRole.KEYPOINTS)
        errors = ["rmse", "mae"] if sizes[name] == labels[0].size else []
        has_depth = columns == (3,) and not has_visibility(np.reshape(labels, (-1, 3)))
        return _Labelled(errors if has_depth and errors else ["keypoint-error", *errors], [name])
    if whole and np.squeeze(labels[0]).ndim == 2:
        return _Labelled(["miou", "pixel-accuracy"], [reading.map_output(task.preview)])
    if whole and all(label.size == 1 or label.sum() == label.max() == 1 for label in labels):
        classes = task.preview[0][1][task.class_output].size
        if classes > 1 or all(label.item() in (0, 1) for label in labels):
            return _Labelled(["top1", "top5"] if classes > 10 else ["top1"], [task.class_output])
    is_multi_hot = whole and within_unit(*labels) and sizes[task.number_output] == labels[0].size
    if is_multi_hot and not within_unit(
        *(outputs[task.number_output] for _, outputs in task.preview)
    ):
        # The distance from a logit to 0 or 1 would shrink if the logits were lost.
        return _Labelled(["micro-f1"], [task.number_output])
    names = ["spearman"] if "text" in sample.details and labels[0].size == 1 else ["rmse", "mae"]
    return _Labelled(names, [task.number_output])


def labels_suit(task: Task) -> bool:
    """Say whether the labels are of the kind that the outputs answer, rightly or wrongly."""
    sample = task.preview[0][0]
    if task.box_decoder is not None:
        return isinstance(sample.label, Boxes)
    if task.outputs_with(OutputRole.AUDIO):
        return False
    try:
        metric = build(labelled_names(task)[0], task, labelled=True)
    except OptionError:
        return False
    is_sure = task.embeddings != reading.float_outputs(task.preview)
    if isinstance(sample.label, str):
        return transcribes(task)
    if sample.second or is_sure:
        return True
    try:  # what looks like an embedding may still be class scores
        records = [metric.observe(seen, outputs, outputs) for seen, outputs in task.preview]
    except DataError:
        return False
    return metric.score(records) >= 25


def default_guards(task: Task, labelled: bool) -> Guards:
    """Build a metric for the labels or the boxes, and one for each role of the other outputs."""
    main: list[Metric] = []
    covered: Sequence[str] = ()
    if labelled:
        names, covered = _by_labels(task)
        main = [build(names[0], task, labelled)]
    elif task.gives_boxes:
        main, covered = [build("box-agreement", task, labelled)], _box_outputs(task)
    if main:
        main += [build(name, task, labelled) for name in _guards_of_objects(task, main[0].name)]
    readings = _worth_guarding(task, covered)
    # Whether a pair's score is above zero says nothing of the order among those that are.
    if main and main[0].name == "top1" and takes_tokens(task.preview[0][0]):
        readings += [
            candidate
            for candidate in task.readings
            if candidate.role is OutputRole.SCORE and candidate.output in covered
        ]
    metrics = main + list(_by_roles(task, readings))
    if main and len(covered) == 1:
        main[0].output = covered[0]
    for metric in metrics if len(task.preview[0][1]) == 1 else ():
        metric.output = None
    for metric in metrics[1:]:
        metric.is_further = True
    return Guards(metrics, _notes(readings, covered))


def _worth_guarding(task: Task, covered: Sequence[str]) -> list[Reading]:
    """List the readings of the outputs that are not yet covered, accuracies first."""
    readings = [
        output_reading for output_reading in task.readings if output_reading.output not in covered
    ]
    sample, outputs = task.preview[0]
    if len(sample.details.get("texts", ())) == 2 or np.any(sample.inputs.get("token_type_ids", 0)):
        binary = [
            output_reading
            for output_reading in readings
            if output_reading.role is OutputRole.CLASSES
            and outputs[output_reading.output].size == 2
        ]
        readings += [
            Reading(output_reading.output, OutputRole.SCORE) for output_reading in binary
        ]  # a reranker, perhaps
    likeliest = {
        output_reading.output: output_reading.role for output_reading in reversed(readings)
    }
    rank = {
        OutputRole.EMBEDDING: 1,
        OutputRole.SIGNAL: 1,
        OutputRole.ANSWER: 1,
        OutputRole.STATE: 2,
    }
    return sorted(
        readings, key=lambda output_reading: rank.get(likeliest[output_reading.output], 0)
    )


def _box_outputs(task: Task) -> list[str]:
    """Name the outputs that the box decoder needs. Listed boxes have no order to compare in."""
    names = list(task.preview[0][1])
    if (
        task.box_decoder is None
        or task.box_decoder == "ssd"
        or isinstance(task.box_decoder, YoloHead)
    ):
        return names
    detect, (sample, outputs) = detector(task.box_decoder), task.preview[0]

    def is_needed(name: str) -> bool:
        try:
            without = detect(sample, {key: outputs[key] for key in names if key != name})
        except OptionError:
            return True
        pairs = zip(without, detect(sample, outputs), strict=True)
        return not all(np.array_equal(np.asarray(a), np.asarray(b)) for a, b in pairs)

    return [name for name in names if name == names[0] or is_needed(name)]


def _expected_drop(task: Task, output_reading: Reading) -> Metric:
    if output_reading.role is OutputRole.POSITION:
        return ExpectedAccuracy(lambda *seen: output_reading.rows(*seen)[0], has_classes=False)
    return ExpectedAccuracy(
        reading.class_scores(task.preview, output_reading.output, task.class_map)
    )


def _rank_correlation(task: Task, output_reading: Reading) -> Metric:
    return RankCorrelation(lambda sample, outputs: ranking_score(outputs[output_reading.output]))


_FOR_ONE_OUTPUT: dict[OutputRole, Callable[[Task, Reading], Metric]] = {
    OutputRole.CLASSES: _expected_drop,
    OutputRole.POSITION: _expected_drop,
    OutputRole.VOCABULARY: lambda task, seen_as: KlDivergence(seen_as),
    OutputRole.CLASS_MAP: lambda task, seen_as: ExpectedIoU(seen_as),
    OutputRole.MASK: lambda task, seen_as: ExpectedIoU(seen_as),
    OutputRole.CTC: lambda task, seen_as: ErrorRate(
        ctc_decoder(task.preview, seen_as, ()), False, False
    ),
    OutputRole.SCORE: _rank_correlation,
    OutputRole.IMAGE: lambda task, seen_as: Ssim(
        image_pairs(task.preview, seen_as.output, False), False
    ),
    OutputRole.KEYPOINTS: lambda task, seen_as: keypoint_error(task.preview, seen_as.output, False),
}


def _by_roles(task: Task, readings: Sequence[Reading]) -> Iterator[Metric]:
    """Yield a metric for each reading. Embeddings, plain values and answers each share one."""
    metrics: list[tuple[Metric, list[str]]] = []
    shared: set[OutputRole] = set()
    for output_reading in readings:
        role = OutputRole.SIGNAL if output_reading.role is OutputRole.STATE else output_reading.role
        if role is OutputRole.AUDIO:
            name = output_reading.output
            metrics += [(SpectralDistance(name), [name]), (DurationError(name), [name])]
        elif role in _FOR_ONE_OUTPUT:
            metrics.append((_FOR_ONE_OUTPUT[role](task, output_reading), [output_reading.output]))
        elif role not in shared:
            shared.add(role)
            alike = (role, OutputRole.STATE) if role is OutputRole.SIGNAL else (role,)
            names = [other.output for other in readings if other.role in alike]
            metrics += [(metric, names) for metric in _for_several(task, role, names)]
    counts = Counter(metric.name for metric, _ in metrics)
    for metric, (output, *others) in metrics:
        metric.output = None if others else output
        yield metric.renamed(f"{metric.name} of {output}") if counts[metric.name] > 1 else metric


def _for_several(task: Task, role: OutputRole, names: list[str]) -> Iterator[Metric]:
    if role is OutputRole.SIGNAL:
        yield RelativeError(task.preview, names)
    elif role is OutputRole.EMBEDDING:
        yield Cosine(names)
        if crowded := [name for name in names if are_crowded(task.preview, name)]:
            yield CentredCosine(task.preview, crowded)
    elif task.text_output in names:
        yield ErrorRate(task.transcribe, by_words=False, labelled=False)
    else:
        yield Agreement(names)
        if task.outputs_with(OutputRole.CLASS_MAP, OutputRole.MASK):
            return
        for name in names:  # a small class can vanish while nearly all pixels agree
            value = np.squeeze(task.preview[0][1][name])
            if value.ndim == 2 and min(value.shape) >= 8 and value.dtype.kind in "biu":
                yield MaskAgreement(Reading(name, OutputRole.ANSWER))


def _notes(readings: Sequence[Reading], covered: Sequence[str]) -> list[str]:
    roles: dict[str, list[str]] = {}
    for output_reading in readings:
        roles.setdefault(output_reading.output, []).append(output_reading.role.value)
    notes = [
        f"It is unclear what the output {name!r} is used for, so it is guarded as "
        f"{' and as '.join(words)}."
        for name, words in roles.items()
        if len(words) > 1
    ]
    if covered and (others := [repr(name) for name in roles if name not in covered]):
        notes.append(f"Further outputs are guarded against the float model's: {some(others)}.")
    return [f"{' '.join(notes)} --metric and --scored-output narrow that down."] if notes else []
