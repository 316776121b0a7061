"""The part of a result that describes a generative model's folder."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge import __version__
from narrowgauge.calibration import messages
from narrowgauge.calibration.contract import Checked, Decision, Description, Job
from narrowgauge.calibration.generative.finalist import FolderFinalist
from narrowgauge.calibration.generative.fitting import Choices
from narrowgauge.calibration.generative.offers import ENCODINGS, Sites
from narrowgauge.calibration.generative.searcher import FolderSearcher
from narrowgauge.calibration.generative.trials import FolderTrials
from narrowgauge.calibration.split import Split
from narrowgauge.calibration.stopwatch import CANDIDATE, FLOAT
from narrowgauge.comparison.generation_checks import generation_of
from narrowgauge.files import bytes_in_folder
from narrowgauge.formats.folder_source import Site, count_stored_weights
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.generation import TimedRequest
from narrowgauge.measure.metric import Metric
from narrowgauge.platforms import encodings
from narrowgauge.platforms.choice import HOST, name_of
from narrowgauge.quantize.exclusions import REASON
from narrowgauge.report import quantities as q
from narrowgauge.report.calibration import (
    KEPT,
    Attempt,
    FrontierPoint,
    LayerOutcome,
    SampleCounts,
    Setting,
)
from narrowgauge.report.generation import Generation
from narrowgauge.runtimes.contract import Settings
from narrowgauge.search.mixed_precision import Mixture

_THRESHOLDS = (0.5, 1, 2, 3, 5, 10)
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
    trials: FolderTrials
    sites: Sites
    excluded: Collection[Site]
    request: TimedRequest
    settings: Settings
    split: Split
    counts: tuple[int, int]
    """The passages that calibrated, and those that steered the search."""
    skipped: tuple[str, ...]
    scored_on_device: bool
    main_metric: Metric
    search: FolderSearcher | None

    def of_nothing(self, decision: Decision) -> Description:
        """Describe a calibration that has no candidate to show."""
        fields = {**self._common_fields(decision), "attempts": self._attempts(None, None, None)}
        return Description(fields, list(self._notes()))

    def of_model(
        self, decision: Decision, picks: Sequence[int], files: Path, finalist: FolderFinalist | None
    ) -> Description:
        """Describe the chosen mixture, whose written files are in this folder."""
        chosen, size = decision.chosen, bytes_in_folder(files)
        assert chosen is not None
        stored = count_stored_weights(files, self.trials.model.source.layout)
        moves = _moves_in_words(stored.matmuls, stored.embeddings, self.trials.rewrites)
        fields = self._common_fields(decision) | {
            "size": size,
            "recipe": "; ".join(moves.values()),
            "moves": moves,
            "layers": list(self._layers(picks)),
            "needs_vnni": False,
            "unreached": [
                matrix.name
                for site, choices in zip(self.sites.sites, self.sites.choices, strict=True)
                for matrix in site.matrices
                if choices.is_unreached
            ],
            "runtime_operators": self._runtime_operators(picks),
        }
        speedup = generation = None
        if chosen.speed and finalist:
            timings = chosen.speed.timings
            speedup = timings.ratio(CANDIDATE, FLOAT).value
            generation = fields["generation"] = generation_of(
                self.request,
                timings[FLOAT],
                timings[CANDIDATE],
                finalist.generation_checks,
                finalist.replies,
            )
        if self.search:
            own = self.search.mixture_of(chosen.candidate.recipe)
            fields["attempts"] = self._attempts(own, speedup, size)
            fields["frontier"] = self._frontier(self.search, chosen, speedup, size)
        notes = [*(self._remarks(generation) if decision.delivers else ()), *self._notes()]
        return Description(fields, notes)

    def _common_fields(self, decision: Decision) -> dict[str, Any]:
        scores = decision.chosen.scores if decision.chosen else None
        return {
            "float_size": self.trials.model.source.size,
            "setting": self._setting(),
            "samples": SampleCounts(
                calibration=self.counts[0],
                search=self.counts[1],
                holdout=scores.count if scores else 0,
                repeated=self.split.repeats,
                unreadable=self.skipped,
                holdout_groups=scores.group_count if scores else None,
            ),
        }

    def _runtime_operators(self, picks: Sequence[int]) -> list[str]:
        if self.trials.model.source.layout.format != "onnx" or self.job.request.standard_operators:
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
        obstacles = {matrix.name: matrix for matrix in self.trials.model.source.stored_matrices}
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

    def _attempts(
        self, chosen: Mixture | None, speedup: float | None, size: int | None
    ) -> list[Attempt]:
        """Only the finalist was timed and written whole. The others' figures follow from its."""
        return [
            Attempt(
                description=recipe_in_words(self.sites.sites, mixture.picks, self.trials.rewrites),
                speedup=self._speedup(mixture, chosen, speedup) if chosen else None,
                size=self._size(mixture, chosen, size) if chosen and size else None,
                estimated_drop=tried.estimates[0].value if tried.estimates else None,
                output_error=tried.kl,
                failure=tried.failure,
                chosen=mixture == chosen,
            )
            for mixture, tried in (self.search.tried.items() if self.search else ())
        ]

    def _frontier(
        self, search: FolderSearcher, chosen: Checked, speedup: float | None, size: int
    ) -> list[FrontierPoint]:
        """Estimate what other thresholds would buy, taking the drop to follow the estimated KL."""
        own, searched = search.mixture_of(chosen.candidate.recipe), chosen.candidate.assessment
        if not (chosen.drops and own.error):
            return []
        drop = max(chosen.drops[0].value, searched.estimates[0].value if searched else 0.0)
        exponent, rows = self.main_metric.noise_exponent, []
        for threshold in _THRESHOLDS if drop > 0 else ():
            if mixture := search.walk.within(own.error * (0.85 * threshold / drop) ** exponent):
                rows.append(
                    FrontierPoint(
                        threshold=threshold,
                        recipe=recipe_in_words(
                            self.sites.sites, mixture.picks, self.trials.rewrites
                        ),
                        speedup=self._speedup(mixture, own, speedup),
                        size=self._size(mixture, own, size),
                        drop=drop * (mixture.error / own.error) ** (1 / exponent),
                    )
                )
        return rows

    def _speedup(self, mixture: Mixture, chosen: Mixture, measured: float | None) -> float | None:
        if measured is None or self.job.request.objective != "latency":
            return measured if mixture == chosen else None
        return measured * chosen.cost / mixture.cost

    def _size(self, mixture: Mixture, chosen: Mixture, written_size: int) -> int:
        """Scale the size of the chosen mixture's files as the weights are."""
        sizes = self.sites.sizes()
        own, known = (sizes[range(len(sizes)), m.picks].sum() for m in (mixture, chosen))
        return round(written_size * float(own / known))

    def _remarks(self, generation: Generation | None) -> Iterator[str]:
        if self.trials.rewrites:
            yield _NEEDS_OPSET
        if generation and generation.first_token_ms > 1.05 * generation.float_first_token_ms:
            yield _LATE_FIRST_TOKEN

    def _notes(self) -> Iterator[str]:
        if self.split.leaks:
            yield messages.LEAKS
        has_twin = self.trials.twin is not self.trials.reference
        yield from messages.division(self.job.machine, has_twin, self.scored_on_device)

    def _setting(self) -> Setting:
        model, request, timed = self.trials.model, self.job.request, self.request
        shapes: dict[str, tuple[int, ...]] = {"input_ids": (1, len(timed.prompt))}
        if timed.source is not None:
            shapes["encoder"] = timed.source.shape
        return Setting(
            narrowgauge=__version__,
            runtime=model.runtime.name,
            runtime_version=model.runtime.version,
            device=self.settings.device,
            threads=self.settings.threads,
            cpu=model.machine.cpu.name,
            platform=name_of(model.machine.cpu) if model.machine.address else HOST,
            objective=request.objective,
            strict=request.strict,
            seed=request.seed,
            timed_shapes=shapes,
        )
