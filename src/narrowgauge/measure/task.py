"""A model as a few samples show it, and the ways in which its outputs can be decoded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.errors import OptionError
from narrowgauge.measure import reading
from narrowgauge.measure.detection import Detect
from narrowgauge.measure.detector import (
    call_decoder,
    detector,
    is_users,
    labelled_detector,
    recognised_decoder,
)
from narrowgauge.measure.embeddings import pair_similarity
from narrowgauge.measure.inference import SECOND, Outputs
from narrowgauge.measure.metric import Preview, only_tensors
from narrowgauge.measure.output_error import OutputError
from narrowgauge.measure.outputs import Decode, describe, first_text, image_size, within_unit
from narrowgauge.measure.pooling import EMBEDDING, Pooling
from narrowgauge.measure.ranking import ranking_score
from narrowgauge.measure.roles import (
    OutputRole,
    Reading,
    channel_axis,
    detector_readings,
    is_embedding,
    read_roles,
)
from narrowgauge.measure.spans import Answer, best_span
from narrowgauge.measure.speech import aligned_levels
from narrowgauge.measure.transcripts import CtcDecoder, Transcribe, ctc_decoder
from narrowgauge.measure.yolo_heads import YoloHead

CTC = "ctc"
_DECODED = "decoded"


@dataclass
class Task:
    """The preview, with what the user and the model's files say about reading the outputs."""

    seen: Preview
    decoder: str | Callable[..., Any] | None = None
    scored_output: str | None = None
    class_map: Mapping[int, int] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    vocabulary: Callable[[], Sequence[str]] = tuple
    """The letter or tag of each class. It is read only if a metric needs it."""
    roles: Mapping[str, OutputRole | None] = field(default_factory=dict)
    """The roles that are stated, by output. None leaves an output out."""
    pooling: Pooling | None = None

    @cached_property
    def detects(self) -> bool:
        """Say whether the decoder gives boxes.

        A user's may give one array for another task instead.
        """
        if not is_users(self.decoder):
            return self.decoder not in (None, CTC)
        return isinstance(call_decoder(self.decoder, *self.scored[0]), tuple)

    def view(self, sample: Sample, outputs: Outputs) -> Outputs:
        """Return the outputs that are scored, through the user's decoder if that gives no boxes."""
        outputs = self._picked(outputs)
        if self.pooling:
            return self.pooling(sample, outputs)
        if not is_users(self.decoder) or self.detects:
            return outputs
        decoded = np.asarray(call_decoder(self.decoder, sample, outputs))
        if decoded.dtype.kind not in "biufU":
            raise OptionError("A decoder must return an array, text, or (boxes, scores, classes).")
        return {_DECODED: decoded[None]}

    def _picked(self, outputs: Outputs) -> Outputs:
        if not self.scored_output:
            ignored = {name for name, role in self.roles.items() if role is None}
            if not ignored:
                return outputs
            return {key: outputs[key] for key in outputs if key.removesuffix(SECOND) not in ignored}
        keys = (self.scored_output, self.scored_output + SECOND)
        return {key: outputs[key] for key in keys if key in outputs}

    @cached_property
    def scored(self) -> Preview:
        """Return the preview with only the output that the user chose, if any."""
        return [(sample, self._picked(outputs)) for sample, outputs in self.seen]

    @cached_property
    def preview(self) -> Preview:
        return [(sample, only_tensors(self.view(sample, outputs))) for sample, outputs in self.seen]

    @cached_property
    def readings(self) -> list[Reading]:
        """Return the readings of the outputs in `preview`."""
        if self.decoder == CTC:
            return [self.reading_as(OutputRole.CTC, [])]
        return read_roles(self.preview, self.config, self._stated)

    @property
    def _stated(self) -> dict[str, OutputRole]:
        pooled = {EMBEDDING: OutputRole.EMBEDDING} if self.pooling else {}
        return pooled | {name: role for name, role in self.roles.items() if role}

    @property
    def head(self) -> YoloHead | None:
        """Return the head of an Ultralytics model that predicts more than upright boxes."""
        decoder = self.decoder
        return decoder if isinstance(decoder, YoloHead) and decoder.task != "detect" else None

    def output_error(self) -> OutputError:
        """Build the measure of error that steers a search, in the space where errors matter."""
        if self.pooling:
            return OutputError(self.scored, self.readings, self._both_pooled)
        if isinstance(self.decoder, YoloHead) and self.decoder.is_listed:
            return OutputError(self.scored, self.own_readings, self.decoder.aligned)
        if any(reading.role is OutputRole.AUDIO for reading in self.own_readings):
            return OutputError(self.scored, self.own_readings, self._as_spectra)
        return OutputError(self.scored, self.own_readings)

    def _both_pooled(self, sample: Sample, outputs: Outputs, reference: Outputs) -> list[Outputs]:
        return [self.view(sample, side) for side in (outputs, reference)]

    def _as_spectra(self, sample: Sample, outputs: Outputs, reference: Outputs) -> list[Outputs]:
        own, expected = dict(outputs), dict(reference)
        for name in (r.output for r in self.own_readings if r.role is OutputRole.AUDIO):
            levels = aligned_levels(outputs[name], reference[name])
            own[name], expected[name] = (
                (side - levels[1].mean()).reshape(1, -1) for side in levels
            )
        return [own, expected]

    @cached_property
    def own_readings(self) -> list[Reading]:
        """Return the readings of the model's own outputs, before any decoder.

        Errors are taken there.
        """
        if self.gives_boxes:
            return detector_readings(self.scored)
        if is_users(self.decoder) or self.pooling:
            return read_roles(self.scored, self.config, self._stated)
        return self.readings

    @cached_property
    def letters(self) -> Sequence[str]:
        return self.vocabulary()

    def outputs_with(self, *roles: OutputRole) -> list[str]:
        return list(
            dict.fromkeys(seen_as.output for seen_as in self.readings if seen_as.role in roles)
        )

    def reading_as(self, role: OutputRole, known: Sequence[Reading] | None = None) -> Reading:
        """Return a reading with this role, even if unlikely, for a metric that the user named."""
        known = self.readings if known is None else known
        with_classes = [
            seen_as
            for seen_as in known
            if seen_as.axis is not None and seen_as.role is not OutputRole.MASK
        ]
        if readings := [seen_as for seen_as in known if seen_as.role is role] or with_classes:
            return readings[0]
        sample, outputs = self.preview[0]
        name = max(reading.float_outputs(self.preview), key=lambda output: outputs[output].size)
        value, size = outputs[name], image_size(sample)
        if value.ndim < 2 or value.size == 1:
            raise OptionError(f"No output holds scores of several classes: {describe(outputs)}.")
        axis = channel_axis(value.shape, size) if size and value.ndim == 4 else -1
        return Reading(
            name, role, axis, within_unit(*(by_name[name] for _, by_name in self.preview))
        )

    @cached_property
    def class_output(self) -> str:
        stated = (name for name, role in self.roles.items() if role is OutputRole.CLASSES)
        return next(stated, None) or reading.class_output(self.preview)

    @cached_property
    def classes(self) -> Decode:
        return reading.class_scores(self.preview, self.class_output, self.class_map)

    @cached_property
    def masks(self) -> Decode:
        return reading.class_maps(self.preview, reading.map_output(self.preview), self.class_map)

    @cached_property
    def class_map_reading(self) -> Reading:
        """Return the reading of each token's or pixel's class: scores, one channel or class
        numbers.
        """
        for seen_as in self.readings:
            if seen_as.role in (OutputRole.CLASS_MAP, OutputRole.MASK, OutputRole.ANSWER):
                return seen_as
        as_classes = self.reading_as(OutputRole.CLASS_MAP)
        first = self.preview[0][1][as_classes.output]
        if first.shape[as_classes.axis or 0] == 1 or (
            first.ndim == 3 and image_size(self.seen[0][0])
        ):
            return Reading(as_classes.output, OutputRole.MASK, None, as_classes.probabilities)
        return as_classes

    @cached_property
    def boxes(self) -> Detect:
        return labelled_detector(self.preview, self.decoder, self.class_map)

    @cached_property
    def unlabelled_boxes(self) -> Detect:
        """Return the decoder of boxes with the model's own class numbers."""
        if self.box_decoder is None:
            raise OptionError("This metric needs to know how to read the boxes. Pass --decoder.")
        return detector(self.box_decoder)

    @cached_property
    def box_decoder(self) -> str | Callable[..., Any] | None:
        """Return the way to read boxes without labels, if the model gives any."""
        if self.decoder is None:
            return None if any(self.roles.values()) else recognised_decoder(self.preview)
        return self.decoder if self.detects else None

    @cached_property
    def gives_boxes(self) -> bool:
        """Say whether it is a detector.

        Unless the user said so, the outputs must hold some boxes.
        """
        if self.box_decoder is None or self.detects:
            return self.detects
        detect = detector(self.box_decoder)
        return any((detect(*seen).scores >= 0.25).any() for seen in self.preview)

    @cached_property
    def number_output(self) -> str:
        """Name the output that answers to a number or an array as the label."""
        sample, outputs = self.preview[0]
        if sample.second is not None:
            return reading.embedding_output(self.preview)
        wanted = 1 if sample.label is None else np.size(sample.label)
        return max(reading.float_outputs(self.preview), key=lambda n: outputs[n].size == wanted)

    @cached_property
    def numbers(self) -> Decode:
        name = self.number_output
        if self.preview[0][0].second is not None:
            return pair_similarity(name)
        return lambda sample, outputs: outputs[name]

    @cached_property
    def ranking_scores(self) -> Decode:
        return lambda sample, outputs: ranking_score(np.asarray(self.numbers(sample, outputs)))

    @cached_property
    def embeddings(self) -> list[str]:
        names = reading.float_outputs(self.preview)
        stated = self._stated
        return [
            name
            for name in names
            if (
                stated[name] is OutputRole.EMBEDDING
                if name in stated
                else is_embedding(self.preview, name)
            )
        ]

    def likeliest(self, role: OutputRole) -> str:
        """Name the output with this role, or else the largest."""
        outputs = first_text(self.preview[0][1])
        return max(self.outputs_with(role) or outputs, key=lambda name: outputs[name].size)

    @cached_property
    def text_output(self) -> str | None:
        """Name the output that is text already, if there is one."""
        outputs = self.preview[0][1].items()
        texts = (n for n, v in outputs if v.size == 1 and isinstance(v.item(), str))
        return next(texts, None)

    @cached_property
    def ctc(self) -> CtcDecoder:
        return ctc_decoder(self.preview, self.reading_as(OutputRole.CTC), self.letters)

    @cached_property
    def transcribe(self) -> Transcribe:
        if name := self.text_output:
            return lambda sample, outputs: outputs[name].item().strip()
        return self.ctc

    @cached_property
    def span_outputs(self) -> list[str]:
        """Name the outputs that score an answer's start and its end."""
        names = self.outputs_with(OutputRole.POSITION) or reading.float_outputs(self.preview)
        return sorted(names, key=lambda name: "end" in name.lower())

    @cached_property
    def answer(self) -> Answer:
        if len(self.span_outputs) != 2:
            return lambda sample, outputs: str(self.transcribe(sample, outputs))
        may_abstain = any(sample.label == () for sample, _ in self.preview)
        start, end = self.span_outputs
        return best_span(start, end, may_abstain)
