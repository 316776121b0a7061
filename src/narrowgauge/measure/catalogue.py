"""The built-in metrics by name."""

import re
from collections.abc import Callable
from functools import partial

from narrowgauge.data.samples import Boxes
from narrowgauge.errors import OptionError
from narrowgauge.measure import instance_ap, reading
from narrowgauge.measure.agreement import (
    Agreement,
    ExpectedIoU,
    KlDivergence,
    MaskAgreement,
    Perplexity,
    TokenAgreement,
)
from narrowgauge.measure.classification import (
    F1,
    ExpectedAccuracy,
    MicroF1,
    RocAuc,
    TopK,
    WorstClass,
)
from narrowgauge.measure.detection import BoxAgreement, CocoAP, VocAP
from narrowgauge.measure.detector import sure_score
from narrowgauge.measure.embeddings import CentredCosine, Cosine, NeighbourOverlap
from narrowgauge.measure.images import Psnr, Ssim, image_pairs
from narrowgauge.measure.keypoints import keypoint_error
from narrowgauge.measure.metric import Metric
from narrowgauge.measure.output_error import RelativeError
from narrowgauge.measure.outputs import within_unit
from narrowgauge.measure.ranking import Ndcg, RankCorrelation, ReciprocalRank, Spearman
from narrowgauge.measure.regression import MeanAbsoluteError, RootMeanSquareError
from narrowgauge.measure.roles import OutputRole
from narrowgauge.measure.score_shift import CutOffAgreement
from narrowgauge.measure.segmentation import MeanIoU, PixelAccuracy
from narrowgauge.measure.spans import EntityF1, ExactMatch, SpanF1
from narrowgauge.measure.speech import DurationError, SpectralDistance
from narrowgauge.measure.task import Task
from narrowgauge.measure.transcripts import ErrorRate
from narrowgauge.measure.yolo_heads import YoloHead


def _box_agreement(task: Task) -> Metric:
    return BoxAgreement(task.unlabelled_boxes, sure_score(task.preview, task.unlabelled_boxes))


def _head(task: Task, metric: str, wanted: str | None = None) -> YoloHead:
    if task.head is None or wanted not in (None, task.head.task):
        raise OptionError(
            f"{metric} needs an Ultralytics export whose task is "
            f"{wanted or 'segment, pose or obb'}."
            " Choose another --metric."
        )
    return task.head


def _instance_ap(wanted: str, task: Task) -> Metric:
    head = _head(task, instance_ap.NAMES[wanted], wanted)
    return instance_ap.InstanceAP(task.boxes, head)


def _shape_agreement(task: Task) -> Metric:
    head, boxes = _head(task, "shape-agreement"), task.unlabelled_boxes
    return instance_ap.ShapeAgreement(boxes, sure_score(task.preview, boxes), head)


def _cut_off_agreement(task: Task) -> Metric:
    has_true_boxes = isinstance(task.preview[0][0].label, Boxes)
    return CutOffAgreement(task.boxes if has_true_boxes else task.unlabelled_boxes)


def _expected_iou(task: Task) -> Metric:
    if task.class_map_reading.role is OutputRole.ANSWER:
        raise OptionError("expected-iou needs scores, not class numbers. Use mask-agreement.")
    return ExpectedIoU(task.class_map_reading)


def _entity_f1(task: Task) -> Metric:
    names = task.config.get("id2label") or {}
    tags = [str(names.get(str(index))) for index in range(len(names))] or task.letters
    return EntityF1(task.reading_as(OutputRole.CLASS_MAP), tags)


def _micro_f1(task: Task) -> Metric:
    are_shares = within_unit(*(task.numbers(*seen) for seen in task.preview))
    return MicroF1(task.numbers, cut=0.5 if are_shares else 0.0)


def _embeddings(task: Task) -> list[str]:
    return task.embeddings or reading.float_outputs(task.preview)


_WITH_LABELS: dict[str, Callable[[Task], Metric]] = {
    "top1": lambda task: TopK(task.classes),
    "top5": lambda task: TopK(task.classes, 5),
    "accuracy": lambda task: TopK(task.classes),
    "f1": lambda task: F1(task.classes),
    "micro-f1": _micro_f1,
    "roc-auc": lambda task: RocAuc(task.classes),
    "ap": lambda task: CocoAP(task.boxes),
    "ap50": lambda task: CocoAP(task.boxes, (0.5,)),
    "ap75": lambda task: CocoAP(task.boxes, (0.75,)),
    **{name: partial(_instance_ap, task) for task, name in instance_ap.NAMES.items()},
    "map": lambda task: VocAP(task.boxes),
    "map07": lambda task: VocAP(task.boxes, eleven_point=True),
    "miou": lambda task: MeanIoU(task.masks, classes=task.class_map or None),
    "pixel-accuracy": lambda task: PixelAccuracy(task.masks, classes=task.class_map or None),
    "spearman": lambda task: Spearman(task.numbers),
    "ndcg": lambda task: Ndcg(task.ranking_scores),
    "mrr": lambda task: ReciprocalRank(task.ranking_scores),
    "rmse": lambda task: RootMeanSquareError(task.numbers),
    "mae": lambda task: MeanAbsoluteError(task.numbers),
    "exact-match": lambda task: ExactMatch(task.answer),
    "span-f1": lambda task: SpanF1(task.answer),
    "entity-f1": _entity_f1,
    "psnr": lambda task: Psnr(
        image_pairs(task.preview, task.likeliest(OutputRole.IMAGE), True), True
    ),
}
_EITHER_WAY: dict[str, Callable[[Task, bool], Metric]] = {
    "worst-class": lambda task, labelled: WorstClass(task.classes, labelled),
    "wer": lambda task, labelled: ErrorRate(task.transcribe, by_words=True, labelled=labelled),
    "cer": lambda task, labelled: ErrorRate(task.transcribe, by_words=False, labelled=labelled),
    "ssim": lambda task, labelled: Ssim(
        image_pairs(task.preview, task.likeliest(OutputRole.IMAGE), labelled), labelled
    ),
    "keypoint-error": lambda task, labelled: keypoint_error(
        task.preview, task.likeliest(OutputRole.KEYPOINTS), labelled
    ),
}
"""Without labels, the float model's outputs are the truth."""
_WITHOUT_LABELS: dict[str, Callable[[Task], Metric]] = {
    "expected-drop": lambda task: ExpectedAccuracy(task.classes),
    "perplexity": lambda task: Perplexity(task.reading_as(OutputRole.VOCABULARY)),
    "kl": lambda task: KlDivergence(task.reading_as(OutputRole.VOCABULARY)),
    "token-agreement": lambda task: TokenAgreement(task.reading_as(OutputRole.VOCABULARY)),
    "expected-iou": _expected_iou,
    "mask-agreement": lambda task: MaskAgreement(task.class_map_reading),
    "rank-correlation": lambda task: RankCorrelation(task.ranking_scores),
    "cosine": lambda task: Cosine(_embeddings(task)),
    "centred-cosine": lambda task: CentredCosine(task.preview, _embeddings(task)),
    "neighbour-overlap": lambda task: NeighbourOverlap(reading.embedding_output(task.preview)),
    "box-agreement": _box_agreement,
    "shape-agreement": _shape_agreement,
    "spectral-distance": lambda task: SpectralDistance(task.likeliest(OutputRole.AUDIO)),
    "duration-error": lambda task: DurationError(task.likeliest(OutputRole.AUDIO)),
    "cut-off-agreement": _cut_off_agreement,
    "agreement": lambda task: Agreement(),
    "relative-error": lambda task: RelativeError(task.preview, reading.float_outputs(task.preview)),
}
_NAMES = (*_WITH_LABELS, *_EITHER_WAY, *_WITHOUT_LABELS)
_OTHER_SPELLINGS = {
    "auc": "roc-auc",
    "meaniou": "miou",
    "neighboroverlap": "neighbour-overlap",
    "centeredcosine": "centred-cosine",
}


def _letters(name: str) -> str:
    return re.sub("[-_@ ]", "", name.lower())


def build(spelling: str, task: Task, labelled: bool) -> Metric:
    """Build the metric of that name for this model."""
    known = {_letters(name): name for name in _NAMES} | _OTHER_SPELLINGS
    name = known.get(_letters(spelling), _letters(spelling))
    top = re.fullmatch(r"top([1-9]\d*)", name)
    if name in _EITHER_WAY:
        return _EITHER_WAY[name](task, labelled)
    if name in _WITHOUT_LABELS:
        return _WITHOUT_LABELS[name](task).renamed(name)
    if name not in _WITH_LABELS and not top:
        raise OptionError(
            f"Unknown metric {spelling!r}. Use one of {', '.join(_NAMES)}, "
            "or your own as file.py:function."
        )
    if not labelled:
        raise OptionError(
            f"The metric {name} needs labels, and the data has none. Pass --labels, "
            f"or use one of: {', '.join((*_WITHOUT_LABELS, *_EITHER_WAY))}."
        )
    return (TopK(task.classes, int(top[1])) if top else _WITH_LABELS[name](task)).renamed(name)
