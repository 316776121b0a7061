"""Works out what each output is for. That role gives its default metric and its error space."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import Preview
from narrowgauge.measure.outputs import (
    are_probabilities,
    first_text,
    image_size,
    is_vector,
    log_softmax,
    token_mask,
    unpadded,
    within_unit,
)

CLASS_NAME = re.compile("logit|prob|softmax|class|label", re.IGNORECASE)
_EMBEDDING_NAME = re.compile("embed|hidden|feat|pool", re.IGNORECASE)
_MASK_NAME = re.compile("mask|seg|logit|prob", re.IGNORECASE)
_KEYPOINT_NAME = re.compile("landmark|keypoint|kps|kpts|joints", re.IGNORECASE)
_POSITION_NAME = re.compile("(^|_)(start|end)(_|$)", re.IGNORECASE)
_STATE_NAME = re.compile(r"present|past_|cache|^(new_|next_|out_)?(state\w*|[hc]n)$", re.IGNORECASE)

SATURATED = 8.0
"""Beyond this logit, either way, a sigmoid hardly changes."""

_WIDEST_LOGITS = 40.0
"""The best class is seldom further above the median one, and coordinates usually are."""
_SMALLEST_VOCABULARY = 1000
_LEAST_PROBABILITY = 1e-7
_POSITIONS_EXAMINED = 256
_SHORTEST_WAVEFORM = 2000


class OutputRole(Enum):
    CLASSES = "class scores"
    POSITION = "scores of the positions in a text"
    VOCABULARY = "a distribution at each position"
    CLASS_MAP = "class scores for each token or pixel"
    CTC = "CTC scores"
    MASK = "yes-or-no scores"
    SCORE = "a score that ranks"
    EMBEDDING = "an embedding"
    BOXES = "boxes"
    KEYPOINTS = "keypoints"
    IMAGE = "an image"
    AUDIO = "generated audio"
    SIGNAL = "plain values"
    STATE = "state"
    ANSWER = "answers"


_WITH_CLASSES = (
    *(OutputRole.CLASSES, OutputRole.POSITION, OutputRole.VOCABULARY),
    *(OutputRole.CLASS_MAP, OutputRole.CTC, OutputRole.MASK),
)


@dataclass(frozen=True)
class Reading:
    """One plausible use of one output."""

    output: str
    role: OutputRole
    axis: int | None = None
    """The axis of the classes, or of a mask's channels."""
    probabilities: bool = False

    @property
    def ignores_offset(self) -> bool:
        """Say whether a softmax is to come, to which only differences along `axis` matter."""
        return self.axis is not None and not self.probabilities and self.role is not OutputRole.MASK

    @property
    def saturates(self) -> bool:
        """Say whether a sigmoid is to come, to which one very low logit is like another."""
        return self.role is OutputRole.MASK and not self.probabilities

    def rows(self, sample: Sample, outputs: Outputs) -> Array:
        """Return a row for each unpadded position, and a column for each class."""
        value = unpadded(sample, self.output, outputs[self.output])
        if self.role is OutputRole.POSITION and (mask := token_mask(sample)) is not None:
            value = value.reshape(mask.shape)[:, mask[0] != 0]
        if self.axis is None:
            return value.reshape(-1, 1)
        return np.moveaxis(value, self.axis, -1).reshape(-1, value.shape[self.axis])

    def log_probabilities(self, sample: Sample, outputs: Outputs) -> Array:
        """Return the logarithm of `rows` after the softmax or, for a mask, after the sigmoid."""
        rows = self.rows(sample, outputs).astype(np.float32)
        if self.probabilities:
            rows = np.log(np.maximum(rows, _LEAST_PROBABILITY))
        if self.role is OutputRole.MASK:
            return rows if self.probabilities else -np.logaddexp(0, -rows)
        return log_softmax(rows)


def read_roles(
    preview: Preview, config: Mapping[str, Any], stated: Mapping[str, OutputRole] | None = None
) -> list[Reading]:
    """List every plausible reading of every output, the likeliest of each first.

    `config` is the model's Hugging Face config.json, or empty. `stated` has the roles that the
    user or the model's own files give.
    """
    names = list(first_text(preview[0][1]))
    is_state = [bool(_STATE_NAME.search(name)) for name in names]
    readings = []
    for name, state in zip(names, is_state, strict=True):
        if stated and name in stated:
            readings.append(_Output(preview, name, config).as_stated(stated[name]))
        elif state and not all(is_state):
            readings.append(Reading(name, OutputRole.STATE))
        else:
            readings += _Output(preview, name, config).readings()
    return _beside_keypoints(preview, readings, stated or {})


def _beside_keypoints(
    preview: Preview, readings: list[Reading], stated: Container[str]
) -> list[Reading]:
    """Reread the outputs that have a row or a heat map for each keypoint of another output."""
    names = [reading.output for reading in readings if reading.role is OutputRole.KEYPOINTS]
    if not names:
        return readings
    points = [outputs[names[0]] for _, outputs in preview]
    count = points[0].size // (keypoint_width(points) or 1)
    settled = {}
    for name, value in first_text(preview[0][1]).items():
        if name in names or name in stated or value.dtype.kind != "f":
            continue
        if is_vector(value) and value.size in (2 * count, 3 * count):
            settled[name] = OutputRole.KEYPOINTS  # such as MediaPipe's, in metres
        elif value.ndim == 4 and count in value.shape[1::2]:
            settled[name] = OutputRole.SIGNAL
        elif value.size == 1 and within_unit(*(outputs[name] for _, outputs in preview)):
            settled[name] = OutputRole.CLASSES  # whether there is anything to find
    kept = [reading for reading in readings if reading.output not in settled]
    return kept + [Reading(name, role) for name, role in settled.items()]


def detector_readings(preview: Preview) -> list[Reading]:
    """Read a detector's outputs as logits or boxes. Logits are mostly negative, for background."""

    def holds_logits(name: str) -> bool:
        values = [outputs[name] for _, outputs in preview if outputs[name].size]
        if not values or values[0].dtype.kind != "f":
            return False
        usual, best = np.median([np.quantile(value, (0.75, 1)) for value in values], axis=0)
        return bool(usual < -1 and best > -SATURATED)

    names = first_text(preview[0][1])
    return [
        Reading(name, OutputRole.MASK if holds_logits(name) else OutputRole.BOXES) for name in names
    ]


def is_embedding(preview: Preview, name: str) -> bool:
    """Say whether its name, or else its width or its length, is that of an embedding."""
    values = [outputs[name] for _, outputs in preview]
    first = values[0]
    width = first.size if is_vector(first) else first.shape[-1]
    if width < 8 or not (is_vector(first) or first.ndim == 3):
        return False
    if _EMBEDDING_NAME.search(name):
        return True
    if CLASS_NAME.search(name) or any(value.shape[-1] != first.shape[-1] for value in values):
        return False
    if all(value.size and within_unit(value) and _sums_to_one(value, -1) for value in values):
        return False
    if not is_vector(first):
        return width % 32 == 0 and _follows_tokens(preview[0][0], first)
    return width % 64 == 0 or _have_unit_length(values)


def _have_unit_length(values: list[Array]) -> bool:
    return all(abs(np.linalg.norm(value) - 1) < 1e-2 for value in values)


def takes_tokens(sample: Sample) -> bool:
    """Say whether some input is a sequence of whole numbers."""
    return any(value.dtype.kind == "i" and value.ndim == 2 for value in sample.inputs.values())


def channel_axis(shape: tuple[int, ...], size: tuple[int, int]) -> int:
    """Return the axis of a map's last three without which it has the proportions of the input."""

    def misfit(axis: int) -> tuple[float, int]:
        height, width = np.delete(shape[-3:], axis)
        return round(abs(np.log(height * size[1] / (width * size[0]))), 1), shape[axis]

    return min((-3, -1), key=misfit)


def _follows_tokens(sample: Sample, value: Array) -> bool:
    inputs = sample.inputs.values()
    return any(array.dtype.kind == "i" and array.shape == value.shape[:2] for array in inputs)


def _sums_to_one(value: Array, axis: int) -> bool:
    return bool(np.abs(value.sum(axis) - 1).max() < 0.25)


def _are_centred(rows: Array) -> bool:
    """Say whether each row's mean is near zero, as training through a softmax leaves it."""
    return bool(np.abs(rows.mean(axis=1)).mean() <= 0.2 * rows.std())


class _Output:
    """One output over the preview, and the evidence for each role."""

    def __init__(self, preview: Preview, name: str, config: Mapping[str, Any]) -> None:
        self._preview, self._name, self._config = preview, name, config
        self._sample, self._first = preview[0][0], preview[0][1][name]
        self._values = [unpadded(sample, name, outputs[name]) for sample, outputs in preview]
        self._size = image_size(self._sample)
        self._named = bool(CLASS_NAME.search(name))
        self._signal = self._as(OutputRole.SIGNAL)

    def readings(self) -> list[Reading]:
        first, values = self._first, self._values
        if first.dtype.kind != "f":
            colour = first.dtype == np.uint8 and first.ndim == 4 and 3 in first.shape[1::2]
            return [self._as(OutputRole.IMAGE if colour else OutputRole.ANSWER)]
        if any(value.ndim != first.ndim or not value.size for value in values):
            return [self._signal]
        if all(value.size == 1 for value in values) and first.size == 1:
            return self._of_one_number()
        if _POSITION_NAME.search(self._name) and _follows_tokens(self._sample, first):
            return [self._as(OutputRole.POSITION, 1)] if first.ndim == 2 else [self._signal]
        if self._is_a_waveform():
            return [self._as(OutputRole.AUDIO)]
        if self._are_keypoints():
            return [self._as(OutputRole.KEYPOINTS), self._signal]
        if is_vector(first) and all(
            outputs[self._name].shape == first.shape for _, outputs in self._preview
        ):
            return self._of_a_vector(int(np.argmax(first.shape)))
        if self._size and (first.ndim == 4 or self._is_a_plane(self._size)):
            return self._of_a_map(self._size)
        if first.ndim == 3 and len({value.shape[-1] for value in values}) == 1:
            return self._of_a_sequence()
        return [self._signal]

    def as_stated(self, role: OutputRole) -> Reading:
        """Return the reading for a role that is given, with its axis found from the values."""
        first, unit = self._first, within_unit(*self._values)
        if role not in _WITH_CLASSES or first.size == 1:
            return self._as(role, None, unit and role is OutputRole.MASK)
        axis: int | None = int(np.argmax(first.shape)) if is_vector(first) else -1
        if self._size and first.ndim == 4 and not is_vector(first):
            axis = channel_axis(first.shape, self._size)
        elif self._size and role is OutputRole.MASK and self._is_a_plane(self._size):
            axis = None
        if role is not OutputRole.MASK:
            unit = unit and all(_sums_to_one(value, axis or 0) for value in self._values)
        return self._as(role, axis, unit)

    def _as(
        self, role: OutputRole, axis: int | None = None, probabilities: bool = False
    ) -> Reading:
        return Reading(self._name, role, axis, probabilities)

    def _is_for(self, *tasks: str) -> bool:
        """Say whether config.json names one of these tasks, and the output is called logits."""
        architectures = str(self._config.get("architectures", ""))
        return self._named and any(task in architectures for task in tasks)

    def _of_one_number(self) -> list[Reading]:
        """List the readings of an output that is a single number."""
        score, yes = self._as(OutputRole.SCORE), self._as(OutputRole.CLASSES)
        if self._is_for("ForSequenceClassification"):
            measures = self._config.get("problem_type") == "regression"
            return [score, self._signal if measures else yes]
        if self._named:
            return [yes, score, self._signal]
        is_signed = min(map(np.min, self._values)) < 0 < max(map(np.max, self._values))
        decides = [yes] if is_signed or within_unit(*self._values) else []
        if takes_tokens(self._sample):
            return [score, *decides, self._signal]
        return [self._signal, score, *decides]

    def _of_a_vector(self, axis: int) -> list[Reading]:
        """List the readings of an output with one long axis."""
        values, signal = self._values, self._signal
        classes, unit = self._as(OutputRole.CLASSES, axis), within_unit(*values)
        if self._named and self._config.get("problem_type") == "multi_label_classification":
            return [self._as(OutputRole.MASK, axis, unit)]
        if self._named and self._config.get("problem_type") == "regression":
            return [signal]
        if is_embedding(self._preview, self._name):
            return self._of_an_embedding(classes)
        if all(map(are_probabilities, values)):
            softmaxed = self._as(OutputRole.CLASSES, axis, probabilities=True)
            return [softmaxed] if self._lead(softmaxed) > 0.1 else [softmaxed, signal]
        if unit:  # independent sigmoids or coordinates: a softmax would flatten them
            mask = self._as(OutputRole.MASK, axis, probabilities=True)
            return [mask, signal] if self._named else [signal, mask]
        if self._named or (np.min(values) < 0 and np.abs(values).max() < 100):
            is_settled = self._named or (self._first.size >= 100 and self._picks_one(classes))
            readings = [classes, *self._as_sigmoids(classes)]
            return readings if is_settled and self._lead(classes) > 0.1 else [*readings, signal]
        return [signal, classes] if self._may_be_logits(classes) else [signal]

    def _of_a_sequence(self) -> list[Reading]:
        """List the readings of an output of (batch, positions, channels)."""
        softmaxed = within_unit(*self._values) and all(_sums_to_one(v, -1) for v in self._values)
        words, tags, ctc = (
            self._as(role, -1, softmaxed)
            for role in (OutputRole.VOCABULARY, OutputRole.CLASS_MAP, OutputRole.CTC)
        )
        of_tokens = _follows_tokens(self._sample, self._first)
        if self._first.shape[-1] == 1:
            decides = self._sample.stream is not None and within_unit(*self._values)
            mask = self._as(OutputRole.MASK, -1, probabilities=True)
            return [mask, self._signal] if decides else [self._signal]
        if is_embedding(self._preview, self._name):
            return self._of_an_embedding(words)
        for reading, tasks in (
            (words, ("LMHead", "CausalLM", "MaskedLM", "ConditionalGeneration")),
            (tags, ("ForTokenClassification", "FrameClassification")),
            (ctc, ("ForCTC",)),
        ):
            if self._is_for(*tasks):
                return [reading]
        is_sure = softmaxed or self._named
        if not is_sure and not self._may_be_logits(words):
            return [self._signal]
        readings = [words, tags] if self._first.shape[-1] < _SMALLEST_VOCABULARY else [words]
        if not of_tokens and self._is_mostly_blank(ctc):
            readings = [ctc, *readings]
        elif tags in readings and not softmaxed:
            readings += self._as_sigmoids(tags)
        if is_sure:
            is_settled = softmaxed or of_tokens or ctc in readings
            return readings if is_settled and self._lead(words) > 0.1 else [*readings, self._signal]
        return [*readings, self._signal] if of_tokens else [self._signal, *readings]

    def _of_a_map(self, size: tuple[int, int]) -> list[Reading]:
        """List the readings of an output with the height and width of an image."""
        values, signal = self._values, self._signal
        axis = channel_axis(self._first.shape, size) if self._first.ndim == 4 else None
        channels = 1 if axis is None else self._first.shape[axis]
        unit = within_unit(*values)
        mask = self._as(OutputRole.MASK, axis, unit)
        if unit and channels > 1 and all(_sums_to_one(value, axis or 0) for value in values):
            return [self._as(OutputRole.CLASS_MAP, axis, probabilities=True)]
        if channels == 1 and (_MASK_NAME.search(self._name) or (unit and self._is_decided())):
            return [mask, signal] if not unit or not self._is_decided() else [mask]
        if channels in (1, 3) and not self._named and self._resembles_the_input(axis):
            return [self._as(OutputRole.IMAGE), signal]
        if channels == 1 or unit:
            return [signal, mask] if unit or min(map(np.min, values)) < 0 else [signal]
        classes = self._as(OutputRole.CLASS_MAP, axis)
        readings = [classes, *self._as_sigmoids(classes)]
        if self._named:
            return readings if self._lead(classes) > 0.1 else [*readings, signal]
        if _EMBEDDING_NAME.search(self._name) or not self._may_be_logits(classes):
            return [signal]
        likely = channels % 32 and self._lead(classes) > 0.3
        return [*readings, signal] if likely else [signal, *readings]

    def _of_an_embedding(self, logits: Reading) -> list[Reading]:
        """List an embedding's readings. If only its round width says so, it may be logits too."""
        readings = [self._as(OutputRole.EMBEDDING)]
        if _EMBEDDING_NAME.search(self._name) or _have_unit_length(self._values):
            return readings
        is_peaked = self._may_be_logits(logits) and self._lead(logits) > 0.1
        return [*readings, logits, self._signal] if is_peaked else [*readings, self._signal]

    def _as_sigmoids(self, classes: Reading) -> list[Reading]:
        """Add the reading as independent yes-or-no logits, if the values allow it."""
        if self._config.get("problem_type") or self._is_for("Segmentation", "ForImageClass"):
            return []
        rows = self._some_rows(classes)
        yeses = (rows > 0).sum(axis=1)
        unlike_one_choice = (yeses > 1) | ((yeses == 0) & (rows.shape[1] < 100))
        if _are_centred(rows) or not rows.min() < 0 < rows.max() or unlike_one_choice.mean() < 0.1:
            return []
        return [self._as(OutputRole.MASK, classes.axis)]

    def _picks_one(self, classes: Reading) -> bool:
        """Say whether the values are like a classifier's logits, and unlike a spectrum."""
        rows = self._some_rows(classes)
        peak = np.median((rows.max(axis=1) - rows.mean(axis=1)) / (rows.std(axis=1) + 1e-12))
        return _are_centred(rows) or bool(peak > 4 and np.ptp(rows.argmax(axis=1)))

    def _some_rows(self, reading: Reading) -> Array:
        """Return a few rows from each sample of the preview."""
        by_sample = (reading.rows(sample, outputs) for sample, outputs in self._preview)
        wanted = max(1, _POSITIONS_EXAMINED // len(self._preview))
        picked = [rows[np.linspace(0, len(rows) - 1, wanted).astype(int)] for rows in by_sample]
        width = picked[0].shape[1]
        return np.concatenate([rows for rows in picked if rows.shape[1] == width])

    def _lead(self, reading: Reading) -> float:
        """Return how far the best class is typically above chance.

        A flat softmax shows no damage.
        """
        rows = self._some_rows(reading)
        shares = rows if reading.probabilities else np.exp(log_softmax(rows))
        return float(np.median(shares.max(axis=1)) - 1 / rows.shape[1])

    def _may_be_logits(self, reading: Reading) -> bool:
        rows = self._some_rows(reading)
        spread = np.median(rows.max(axis=1) - np.median(rows, axis=1))
        rectified = rows.min() == 0
        return bool(0.5 < spread < _WIDEST_LOGITS and not rectified)

    def _is_mostly_blank(self, reading: Reading) -> bool:
        rows = self._some_rows(reading)
        counts = np.bincount(rows.argmax(axis=1), minlength=rows.shape[1])
        return bool(rows.shape[1] > 10 and max(counts[0], counts[-1]) > 0.3 * len(rows))

    def _is_decided(self) -> bool:
        """Say whether nearly all values lie near 0 or 1, as in a mask and unlike a grey image."""
        return bool(np.mean([np.mean(np.abs(value - 0.5) > 0.4) for value in self._values]) > 0.8)

    def _is_a_plane(self, size: tuple[int, int]) -> bool:
        shape: tuple[int, ...] = self._first.shape
        if len(shape) != 3 or _EMBEDDING_NAME.search(self._name):
            return False
        return min(shape[1:]) >= 8 and abs(shape[1] * size[1] / (shape[2] * size[0]) - 1) < 0.05

    def _resembles_the_input(self, axis: int | None) -> bool:
        """Say whether it is bright where the input is, as a restored or enlarged image is."""
        likeness = []
        for (sample, _), value in zip(self._preview, self._values, strict=True):
            given = max(sample.inputs.values(), key=np.size)
            if given.ndim < 4:
                return False
            planes = given.mean(-1 if given.shape[-1] <= 4 else -3), value.mean(axis or 0)
            if min(planes[1].shape[-2:]) < 8:
                return False
            one, other = (_thumbnail(plane.reshape(-1, *plane.shape[-2:])[0]) for plane in planes)
            likeness.append(one @ other / max(np.linalg.norm(one) * np.linalg.norm(other), 1e-30))
        return bool(np.median(likeness) > 0.7)

    def _is_a_waveform(self) -> bool:
        """Say whether tokens give a long signal from −1 to 1, of a length that varies."""
        values = self._values
        is_long = all(is_vector(value) and value.size > _SHORTEST_WAVEFORM for value in values)
        if not (is_long and takes_tokens(self._sample)) or len({v.size for v in values}) == 1:
            return False
        return all(-1.5 < value.min() < 0 < value.max() < 1.5 for value in values)

    def _are_keypoints(self) -> bool:
        """Say whether it holds points in two or three dimensions, by its name or by being in
        pixels.
        """
        first = self._first
        if self._size is None or any(value.shape != first.shape for value in self._values):
            return False
        if first.size < 6 or not (is_vector(first) or first.squeeze().shape[1:] in ((2,), (3,))):
            return False
        if (width := keypoint_width(self._values)) is None:
            return False
        places = np.reshape(self._values, (-1, width))[:, :2] / max(self._size)
        in_pixels = np.mean((places > 0.05) & (places < 1.1)) > 0.9 and places.std() > 0.05
        return bool(_KEYPOINT_NAME.search(self._name) or (in_pixels and max(self._size) >= 32))


def keypoint_width(values: list[Array]) -> int | None:
    """Return how many numbers each point has. In a flat list, depth has a level of its own."""
    if not is_vector(values[0]):
        return int(values[0].squeeze().shape[-1])
    widths = [width for width in (2, 3, 4, 5) if values[0].size % width == 0]
    # Each column's level is steady only at the true width, or at a multiple of it.
    steadiness = {n: np.reshape(values, (-1, n)).mean(axis=0).std() for n in widths}
    if 2 in steadiness and steadiness.get(4, 0) < 2 * steadiness[2]:
        steadiness.pop(4, None)
    return max(steadiness, key=steadiness.__getitem__, default=None)


def _thumbnail(plane: Array) -> Array:
    rows, columns = (np.linspace(0, size, 9).astype(int)[:-1] for size in plane.shape)
    sums = np.add.reduceat(np.add.reduceat(plane - plane.mean(), rows, 0), columns, 1)
    return np.asarray(sums.ravel(), np.float64)
