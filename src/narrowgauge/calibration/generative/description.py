"""Builds the part of a result that describes a generative model's folder."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.calibration import notes
from narrowgauge.calibration.contract import Circumstances, Decision, Description, Job, SampleUse
from narrowgauge.calibration.generative.finalist import FolderFinalist
from narrowgauge.calibration.generative.fitting import Choices
from narrowgauge.calibration.generative.offers import Sites
from narrowgauge.calibration.generative.workbench import FolderWorkbench
from narrowgauge.calibration.moves.encodings import ENCODINGS
from narrowgauge.calibration.stopwatch import CANDIDATE, FLOAT
from narrowgauge.files import bytes_in_folder
from narrowgauge.formats.folder_source import Site, count_stored_weights
from narrowgauge.generation.checks import generation_of
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.generation import TimedRequest
from narrowgauge.platforms import encodings
from narrowgauge.platforms.choice import HOST, name_of
from narrowgauge.quantize.exclusions import REASON
from narrowgauge.report import quantities as q
from narrowgauge.report.calibration import (
    KEPT,
    LayerOutcome,
)
from narrowgauge.report.generation import Generation
from narrowgauge.runtimes.contract import Settings

_NEEDS_OPSET = (
    "Its fused operators are those of ONNX opset 23, which needs onnxruntime 1.23 or later."
)
_LATE_FIRST_TOKEN = (
    "Its first token comes later than the float model's. If your prompts are longer or your "
    "replies shorter than those timed, give --prompt-length and --reply-length."
)


def recipe_in_words(sites: Sequence[Site], picks: Sequence[int], rewrites: Collection[str]) -> str:
    """Describe a mixture that has not been written, in one line."""
    matmuls, embeddings = Counter[str](), Counter[str]()
    for site, pick in zip(sites, picks, strict=True):
        (embeddings if site.is_embedding else matmuls)[ENCODINGS[pick].name] += site.size
    return "; ".join(_moves_in_words(matmuls, embeddings, rewrites).values())


def _moves_in_words(
    matmuls: Counter[str], embeddings: Counter[str], rewrites: Collection[str]
) -> dict[str, str]:
    """Describe a model by the share of its weights in each encoding, and by its fusions."""
    shares = (f"{q.share(n / matmuls.total())} {name}" for name, n in matmuls.most_common())
    moves = {"precision": ", ".join(shares)}
    if embeddings:
        moves["embeddings"] = f"embeddings {' and '.join(embeddings)}"
    if rewrites:
        fused = sorted(rewrite.removeprefix("fuse-") for rewrite in rewrites)
        moves["fusion"] = f"fused {' and '.join(fused)}"
    return moves


@dataclass(frozen=True, kw_only=True)
class FolderDescriber:
    """Describes the outcome of one folder's calibration."""

    job: Job
    workbench: FolderWorkbench
    sites: Sites
    excluded: Collection[Site]
    request: TimedRequest
    settings: Settings
    samples: SampleUse
    scored_on_device: bool

    def of_nothing(self) -> Description:
        """Describe a calibration that has no candidate to show."""
        return self._description({}, list(self._notes()))

    def of_model(
        self,
        decision: Decision,
        picks: Sequence[int],
        files: Path,
        finalist: FolderFinalist | None,
        other_moves: dict[str, str],
    ) -> Description:
        """Describe the chosen mixture, whose written files are in this folder."""
        chosen, size = decision.chosen, bytes_in_folder(files)
        assert chosen is not None
        stored = count_stored_weights(files, self.workbench.model.source.layout)
        moves = _moves_in_words(stored.matmuls, stored.embeddings, self.workbench.rewrites)
        moves |= other_moves
        fields: dict[str, Any] = {
            "size": size,
            "recipe": "; ".join(moves.values()),
            "moves": moves,
            "layers": list(self._layers(picks)),
            "needs_vnni": False,
            "ran_on": self.workbench.model.target.web_setting,
            "unreached": [
                matrix.name
                for site, choices in zip(self.sites.sites, self.sites.choices, strict=True)
                for matrix in site.matrices
                if choices.is_unreached
            ],
            "runtime_operators": self._runtime_operators(picks),
        }
        generation = None
        if chosen.speed and finalist:
            timings = chosen.speed.timings
            generation = fields["generation"] = generation_of(
                self.request,
                timings[FLOAT],
                timings[CANDIDATE],
                finalist.generation_checks,
                finalist.replies,
            )
        all_notes = [*(self._remarks(generation) if decision.delivers else ()), *self._notes()]
        return self._description(fields, all_notes)

    def _description(self, fields: dict[str, Any], all_notes: Sequence[str]) -> Description:
        model, timed = self.workbench.model, self.request
        shapes: dict[str, tuple[int, ...]] = {"input_ids": (1, len(timed.prompt))}
        if timed.source is not None:
            shapes["encoder"] = timed.source.shape
        machine = model.target.machine
        platform = name_of(machine.cpu) if machine.address else self.workbench.platform or HOST
        circumstances = Circumstances(model.target, self.settings, platform, shapes)
        return Description(model.source.size, circumstances, self.samples, fields, all_notes)

    def _runtime_operators(self, picks: Sequence[int]) -> list[str]:
        if (
            self.workbench.model.source.layout.format != "onnx"
            or self.job.options.standard_operators
        ):
            return []
        pairs = zip(picks, self.sites.sites, strict=True)
        used = {ENCODINGS[pick] for pick, site in pairs if not site.is_embedding} - {
            encodings.FLOAT
        }
        return sorted(
            {"MatMulNBits" if encoding.blocks else "DynamicQuantizeMatMul" for encoding in used}
        )

    @cached_property
    def _work_shares(self) -> Array:
        """Return each site's share of the work of the timed request."""
        request = self.request
        encoded = 0 if request.source is None else request.prompt_length
        tokens = np.array([encoded, len(request.prompt), request.reply_length - 1])
        work = self.sites.work(request) @ tokens
        return np.asarray(work / max(work.sum(), 1e-30))

    def _layers(self, picks: Sequence[int]) -> Iterator[LayerOutcome]:
        """Describe each weight matrix for the result, including those that cannot be quantized."""
        obstacles = {matrix.name: matrix for matrix in self.workbench.model.source.stored_matrices}
        rows = zip(self.sites.sites, self.sites.choices, picks, self._work_shares, strict=True)
        for site, choices, pick, share in rows:
            for matrix in site.matrices:
                stored = obstacles.pop(matrix.name, None)
                reason = (stored and stored.obstacle) or self._why_in_float(site, choices)
                yield LayerOutcome(
                    name=matrix.name,
                    type="Gather" if site.is_embedding else "MatMul",
                    precision=ENCODINGS[pick].name,
                    executed=None,
                    reason=None if pick else reason,
                    work_share=share * matrix.weights.size / site.size,
                    has_weights=True,
                )
        for left in obstacles.values():
            yield LayerOutcome(
                name=left.name,
                type="Gather" if left.is_embedding else "MatMul",
                precision="float" if "float" in left.storage else KEPT,
                executed=None,
                reason=left.obstacle,
                work_share=0.0,
                has_weights=True,
                work_is_whole=left.is_embedding,
            )

    def _why_in_float(self, site: Site, choices: Choices) -> str:
        if site in self.excluded:
            return REASON
        if choices.is_unreached:
            return "no calibration sample reached it"
        return (
            "too sensitive, or no quicker in integers" if choices.plans else "no encoding fits it"
        )

    def _remarks(self, generation: Generation | None) -> Iterator[str]:
        if self.workbench.rewrites:
            yield _NEEDS_OPSET
        if generation and generation.first_token_ms > 1.05 * generation.float_first_token_ms:
            yield _LATE_FIRST_TOKEN

    def _notes(self) -> Iterator[str]:
        has_replica = self.workbench.replica is not self.workbench.reference
        yield from notes.division(self.job.machine, has_replica, self.scored_on_device)
