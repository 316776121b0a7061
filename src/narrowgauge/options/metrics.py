"""Builds the metrics and decoders that the options name."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from narrowgauge import formats
from narrowgauge.data.companions import model_config, model_vocabulary
from narrowgauge.data.dataset import Dataset
from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike, locate
from narrowgauge.layouts import class_names_of, conventions_of
from narrowgauge.measure.box_decoders import BOX_DECODERS
from narrowgauge.measure.catalogue import build
from narrowgauge.measure.custom import UserMetric
from narrowgauge.measure.defaults import (
    Guards,
    default_guards,
    labelled_names,
    labels_suit,
    transcribes,
)
from narrowgauge.measure.detector import is_users
from narrowgauge.measure.gate import TensorGate
from narrowgauge.measure.metric import Metric, Preview
from narrowgauge.measure.output_error import OutputError
from narrowgauge.measure.outputs import describe, first_text
from narrowgauge.measure.roles import OutputRole
from narrowgauge.measure.task import CTC, Task
from narrowgauge.options.groups import Function, MetricOptions
from narrowgauge.plugins import is_reference, load_function

PREVIEW = 16
"""How many samples are enough to tell what kind of model it is."""

_ROLES = {
    "classes": OutputRole.CLASSES,
    "class-map": OutputRole.CLASS_MAP,
    "mask": OutputRole.MASK,
    "vocabulary": OutputRole.VOCABULARY,
    "ctc": OutputRole.CTC,
    "score": OutputRole.SCORE,
    "embedding": OutputRole.EMBEDDING,
    "keypoints": OutputRole.KEYPOINTS,
    "image": OutputRole.IMAGE,
    "audio": OutputRole.AUDIO,
    "values": OutputRole.SIGNAL,
    "state": OutputRole.STATE,
    "answer": OutputRole.ANSWER,
    "ignore": None,
}

Requested: TypeAlias = tuple[str | Function, float | None]


def open_gate(
    samples: Dataset, preview: Preview, model: PathLike | None, options: MetricOptions
) -> TensorGate:
    """Build the Gate of the metrics that were asked for, or of those that suit the model."""
    task, labelled = _task(preview, model, options), samples.labelled
    wanted = requested(options.metric or ())
    unasked = labelled and samples.labels_unasked and not wanted and not task.class_map
    if unasked and not labels_suit(task):
        labelled = False
        logging.getLogger(__name__).warning(
            "The labels found with the data do not suit the model's outputs (%s), so the float "
            "model is the reference. A --decoder could put them to use; --labels none skips them.",
            describe(preview[0][1]),
        )
    guards = (
        Guards(_built(wanted, task, labelled), []) if wanted else default_guards(task, labelled)
    )
    for metric in guards.metrics:
        metric.view = task.view
    has_users_code = is_users(task.decoder) or any(
        isinstance(m, UserMetric) for m in guards.metrics
    )
    settings = (
        repr(task.decoder),
        {name: str(role) for name, role in task.roles.items()},
        task.pooling and task.preview[0][1],
        task.scored_output,
        task.class_map,
        task.config,
        vars(task).get("letters"),
    )
    return TensorGate(
        guards.metrics,
        task.output_error(),
        notes=guards.notes,
        class_names=(labelled and samples.class_names) or class_names_of(model),
        stand_ins=not wanted and not labelled,
        key=None
        if has_users_code
        else ([guard.name for guard in guards.metrics], labelled, settings),
    )


def metrics_to_report(
    samples: Dataset, preview: Preview, model: PathLike | None, options: MetricOptions
) -> list[Metric]:
    """Build the metrics that were asked for, or the labels' default and its companion."""
    task = _task(preview, model, options)
    wanted = requested(options.metric or labelled_names(task))
    return _built(wanted, task, samples.labelled)


def error_of(preview: Preview, model: PathLike | None, options: MetricOptions) -> OutputError:
    """Build the measure of output error alone, for a run that guards no metric."""
    return _task(preview, model, replace(options, decoder=None)).output_error()


def _task(preview: Preview, model: PathLike | None, options: MetricOptions) -> Task:
    """Join what the user says about the outputs with what the model's own files say."""
    conventions, decoder = conventions_of(model), _decoder(options.decoder)
    roles, scored = _roles(options.role, preview), _scored_output(options.scored_output, preview)
    outputs = preview[0][1]
    # What the user says of one output leaves the library's word on the others standing.
    tables = [name for name, value in outputs.items() if np.ndim(value) == 3]
    has_table = bool(tables) and scored in (None, tables[0])
    table_role = roles.get(tables[0], OutputRole.EMBEDDING) if has_table else None
    pooling = (
        conventions.pooling if decoder is None and table_role is OutputRole.EMBEDDING else None
    )
    if conventions.first_role and decoder is None:
        roles = {next(iter(outputs)): conventions.first_role, **roles}
    if conventions.head and decoder in (None, "yolov8") and has_table and tables[0] not in roles:
        is_whole = not scored and None not in roles.values()
        decoder = conventions.head if is_whole or len(outputs) == 1 else decoder
    return Task(
        preview,
        decoder,
        scored,
        _class_map(options.class_map),
        model_config(model),
        lambda: _vocabulary(model, options.vocabulary),
        roles,
        pooling,
    )


def _roles(
    asked: str | Sequence[str] | Mapping[str, str] | None, preview: Preview
) -> dict[str, OutputRole | None]:
    """Parse --role into each named output's role, which is None for one that is ignored."""
    if not isinstance(asked, Mapping):
        given = [asked] if isinstance(asked, str) else asked or ()
        pairs = [part.rpartition("=") for text in given for part in text.split(",") if part.strip()]
        asked = {name.strip(): word for name, _, word in pairs}
    roles = {}
    for name, word in asked.items():
        if not name or (key := word.strip().lower().replace("_", "-")) not in _ROLES:
            raise OptionError(
                f"Cannot read the role {word!r}. Write --role OUTPUT=ROLE, with one of: "
                f"{', '.join(_ROLES)}. For boxes, give --decoder."
            )
        roles[str(_scored_output(name, preview))] = _ROLES[key]
    if roles and all(roles.get(name, True) is None for name in first_text(preview[0][1])):
        raise OptionError("--role ignores every output, so nothing would be guarded. Keep one.")
    return roles


def _vocabulary(model: PathLike | None, given: PathLike | None) -> Sequence[str]:
    """Read the model's letters from the given file, its metadata (as in RapidOCR) or its folder."""
    if given is None and model is not None:
        metadata = formats.load(locate(model, "model")).metadata
        if letters := metadata.get("character"):
            return letters.removesuffix("\n").split("\n")
    return model_vocabulary(model, given)


def _built(wanted: list[Requested], task: Task, labelled: bool) -> list[Metric]:
    if not wanted:
        raise OptionError("--metric names no metric. Name one, or leave it out.")
    metrics: dict[str, Metric] = {}
    for source, threshold in wanted:
        if callable(source) or is_reference(source):
            metric = _users_own(load_function(source, "metric"), task)
        else:
            metric = build(source, task, labelled)
        metric.view = task.view
        name = metric.name if metric.name not in metrics else f"{metric.name}-{len(metrics) + 1}"
        metrics[name] = metric.renamed(name, threshold)
    return list(metrics.values())


def _users_own(function: Function, task: Task) -> Metric:
    transcribe = task.ctc if task.decoder == CTC else None
    return UserMetric(function, task.preview, transcribes(task), transcribe)


def requested(asked: Any) -> list[Requested]:
    """Parse --metric into pairs of a name or function and its own threshold, if any."""
    if callable(asked):
        return [(asked, None)]
    if isinstance(asked, str):
        return [_with_threshold(part.strip()) for part in asked.split(",") if part.strip()]
    if not isinstance(asked, Sequence):
        raise OptionError(f"A metric is a name, file.py:function or a callable, not {asked!r}.")
    if len(asked) == 2 and isinstance(asked[1], int | float):
        return [(source, _threshold(asked[1])) for source, _ in requested(asked[0])]
    return [request for item in asked for request in requested(item)]


def _with_threshold(text: str) -> tuple[str, float | None]:
    if ending := re.fullmatch(r"(.+)[:=]\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)%?", text):
        return ending[1].strip(), _threshold(float(ending[2]))
    return text, None


def _threshold(value: float) -> float:
    if not 0 <= value < math.inf:
        raise OptionError(f"A metric's threshold is {value:g}. It must be 0 or more.")
    return float(value)


def _decoder(asked: str | Function | None) -> str | Function | None:
    if asked is None:
        return None
    if callable(asked) or is_reference(asked):
        return load_function(asked, "decoder")
    name = re.sub("[-_ ]", "", asked.lower())
    if version := re.fullmatch(r"yolov?(\d+)", name):
        name = "yolov8" if int(version[1]) >= 8 else "yolov5" if version[1] == "5" else name
    if name not in (*BOX_DECODERS, CTC):
        raise OptionError(
            f"Unknown decoder {asked!r}. Use one of {', '.join(BOX_DECODERS)}, {CTC}, "
            "or your own as file.py:function."
        )
    return name


def _scored_output(name: str | None, preview: Preview) -> str | None:
    if name is not None and name not in preview[0][1]:
        raise OptionError(f"The model has no output {name!r}. It has {describe(preview[0][1])}.")
    return name


def _class_map(asked: str | Mapping[int, int] | None) -> dict[int, int]:
    if not asked:
        return {}
    text = asked if isinstance(asked, str) else ",".join(f"{a}={b}" for a, b in asked.items())
    matches = [re.fullmatch(r"\s*(\d+)\s*[=:]\s*(\d+)\s*", part) for part in text.split(",")]
    pairs = {int(pair[1]): int(pair[2]) for pair in matches if pair}
    if len(set(pairs.values())) != len(matches):
        raise OptionError(
            f"Cannot read the class map {text!r}. Write LABEL=MODEL pairs such as 1=15,2=7, "
            "with each class once."
        )
    return pairs
