"""From a generative model's verdict to the written folder and the result."""

import shutil
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge import __version__
from narrowgauge.calibration import figures, messages
from narrowgauge.calibration.cache_keys import HoldoutRecord
from narrowgauge.calibration.destination import plan_beside
from narrowgauge.calibration.generative.offers import ENCODINGS
from narrowgauge.calibration.generative.run import Checked, FolderCalibration
from narrowgauge.comparison.generation import FLOAT, OTHER, generation_of, holds_for, outcomes_of
from narrowgauge.files import bytes_in_folder, staged_folder
from narrowgauge.measure.language import kl_exponent
from narrowgauge.options.machine import host_of
from narrowgauge.platforms import encodings
from narrowgauge.platforms.choice import HOST, name_of
from narrowgauge.platforms.table import Scheme
from narrowgauge.quantize.exclusions import REASON
from narrowgauge.quantize.folder_plan import FUSE_ATTENTION
from narrowgauge.report import quantities as q
from narrowgauge.report.calibration import (
    Attempt,
    CalibrationResult,
    FrontierPoint,
    LayerOutcome,
    Reuse,
    SampleCounts,
    Setting,
    Verdict,
)
from narrowgauge.search.candidates import Candidate
from narrowgauge.search.mixed_precision import Mixture
from narrowgauge.search.recipes import Recipe

_THRESHOLDS = (0.5, 1, 2, 3, 5, 10)
_NEEDS_OPSET = (
    "Its fused operators are those of ONNX opset 23, which needs onnxruntime 1.23 or later."
)


class FolderOutcome:
    def __init__(self, run: FolderCalibration, output: Path, holdout: HoldoutRecord) -> None:
        self._run, self._output, self._holdout = run, output, holdout
        self._source, self._sites = run.model.source, run.sites
        request = run.timed_request
        counts = np.array(
            [
                (request.source is not None) * request.prompt_length,
                len(request.prompt),
                request.reply_length - 1,
            ]
        )
        shares = run.sites.work(request) @ counts
        self._shares = shares / max(shares.sum(), 1e-30)

    def result(self, checked: Checked | None, skipped: Sequence[str]) -> CalibrationResult:
        run, cache = self._run, self._run.trials.cache.folder
        verdict: Verdict = (checked and checked.verdict) or "keep-float"
        verdict = verdict if run.request.search else "unchecked"
        scores = checked.scores if checked else None
        result = CalibrationResult(
            verdict=verdict,
            summary="",
            model=run.model.name,
            float_size=self._source.size,
            attempts=self._attempts(checked),
            samples=SampleCounts(
                calibration=len(run.calibration),
                search=len(run.searched),
                holdout=len(scores.groups) if scores else 0,
                repeated=run.split.repeats,
                unreadable=tuple(skipped),
                holdout_groups=len(set(scores.groups)) if scores else None,
            ),
            setting=self._setting(),
            reused=Reuse(run_dir=cache.path, **{k: bool(n) for k, n in cache.recalled.items()}),
            holdout_used_before=self._holdout.used_before,
            **(self._figures(checked) | self._deliver(checked, verdict) if checked else {}),
            on=host_of(run.model.machine),
            seconds=time.monotonic() - run.started,
        )
        out_of_time = bool(run.search and run.search.ran_out_of_time)
        closest = Candidate(Recipe(Scheme(result.recipe or "", {}))) if checked else None
        summary = messages.summary(result, closest, out_of_time)
        if checked and checked.objection:
            summary = f"Float is best. The closest attempt did not pass. {checked.objection}"
        noisy = bool(checked and checked.timed and checked.timed.timings.noisy)
        left = [each for each in (self._output, plan_beside(self._output)) if each.exists()]
        has_twin = run.trials.twin is not run.trials.reference
        notes = (
            *[messages.LEAKS] * run.split.leaks,
            *messages.left_over([] if result.output else left),
            *(self._remarks(result) if result.output else ()),
            *messages.notes(result, out_of_time, noisy),
            *messages.division(result, has_twin, run.scored_on_device),
            *messages.history(result, self._holdout.other_uses),
        )
        return result.model_copy(update={"summary": summary, "notes": notes})

    def _deliver(self, checked: Checked, verdict: Verdict) -> dict[str, Any]:
        """The very files that were checked."""
        candidate, size = checked.candidate, self._size(checked.mixture, checked)
        candidate.unload()
        if verdict == "keep-float":
            return {"size": size}
        with staged_folder(self._output) as folder:
            shutil.copytree(candidate.folder, folder, dirs_exist_ok=True)
            self._source.copy_companions(folder)
            plan_beside(folder).write_text(candidate.plan.model_dump_json(), encoding="utf-8")
        return {"size": size, "output": self._output, "plan": plan_beside(self._output)}

    def _figures(self, checked: Checked) -> dict[str, Any]:
        run, picks = self._run, checked.mixture.picks
        used = {
            ENCODINGS[at]
            for at, e in zip(picks, self._sites.sites, strict=True)
            if not e.is_embedding
        }
        on_onnx = self._source.layout.format == "onnx"
        operators = {
            "MatMulNBits" if e.blocks else "DynamicQuantizeMatMul" for e in used - {encodings.FLOAT}
        }
        found: dict[str, Any] = {
            "recipe": "; ".join(self._moves(picks).values()),
            "moves": self._moves(picks),
            "layers": self._layers(picks),
            "needs_vnni": False,
            "runtime_operators": sorted(operators)
            * (on_onnx and not run.request.standard_operators),
        }
        if checked.timed:
            found |= figures.speed(checked.timed.timings, OTHER)
            found["generation"] = generation_of(run.timed_request, checked.timed, checked.checks)
        if checked.scores:
            metrics = outcomes_of(checked.scores, checked.drops, run.gate)
            found |= figures.headline(metrics, run.gate.metrics)
            scored = run.holdout[: len(checked.scores.groups)]
            found["holds_for"] = holds_for(run.model, scored, encodings.INT8_DYNAMIC not in used)
            found["frontier"] = self._frontier(checked, found["speedup"])
        return found

    def _moves(self, picks: Sequence[int]) -> dict[str, str]:
        weights, tables = Counter[str](), list[str]()
        for site, pick in zip(self._sites.sites, picks, strict=True):
            if site.is_embedding:
                tables.append(ENCODINGS[pick].name)
            else:
                weights[ENCODINGS[pick].name] += site.size
        rewrites = self._run.trials.rewrites
        moves = {
            "precision": ", ".join(
                f"{q.share(n / weights.total())} {e}" for e, n in weights.most_common()
            ),
            "embeddings": f"embeddings {' and '.join(dict.fromkeys(tables))}" * bool(tables),
            "fusion": f"fused {'attention and ' * (FUSE_ATTENTION in rewrites)}norms"
            * bool(rewrites),
        }
        return {move: text for move, text in moves.items() if text}

    def _layers(self, picks: Sequence[int]) -> list[LayerOutcome]:
        found = []
        for site, own, pick, share in zip(
            self._sites.sites, self._sites.choices, picks, self._shares, strict=True
        ):
            reason = (
                "too sensitive, or no quicker in integers" if own.plans else "no encoding fits it"
            )
            found += [
                LayerOutcome(
                    name=matrix.name,
                    type="Gather" if site.is_embedding else "MatMul",
                    precision=ENCODINGS[pick].name,
                    executed=None,
                    reason=None if pick else REASON if site in self._run.excluded else reason,
                    work_share=share * matrix.weights.size / site.size,
                    has_weights=True,
                )
                for matrix in site.matrices
            ]
        return found

    def _attempts(self, checked: Checked | None) -> tuple[Attempt, ...]:
        """Only the finalist was timed as a whole. The others' speeds follow from the offers."""
        timed = checked.timed if checked else None
        speedup = timed.timings.ratio(OTHER, FLOAT).value if timed else None
        return tuple(
            Attempt(
                description="; ".join(self._moves(mixture.picks).values()),
                speedup=self._speedup(mixture, checked, speedup) if checked else None,
                size=self._size(mixture, checked) if checked else None,
                estimated_drop=tried.estimates[0].value if tried.estimates else None,
                output_error=tried.kl,
                failure=tried.failure,
                chosen=bool(checked and checked.mixture == mixture),
            )
            for mixture, tried in self._run.tried.items()
        )

    def _frontier(self, checked: Checked, speedup: float) -> list[FrontierPoint]:
        """The drop is taken to follow the estimated error, from the finalist's."""
        run, own = self._run, checked.mixture
        estimates = run.tried[own].estimates if own in run.tried else ()
        drop, power = (
            max(e[0].value for e in (estimates, checked.drops) if e),
            kl_exponent(run.gate.metrics[0]),
        )
        rows = []
        for threshold in _THRESHOLDS if drop > 0 and own.error and run.search else ():
            if run.search and (
                mixture := run.search.within(own.error * (0.85 * threshold / drop) ** power)
            ):
                rows.append(
                    FrontierPoint(
                        threshold=threshold,
                        recipe="; ".join(self._moves(mixture.picks).values()),
                        speedup=self._speedup(mixture, checked, speedup),
                        size=self._size(mixture, checked),
                        drop=drop * (mixture.error / own.error) ** (1 / power),
                    )
                )
        return rows

    def _speedup(self, mixture: Mixture, checked: Checked, measured: float | None) -> float | None:
        if measured is None or self._run.request.objective != "latency":
            return measured if mixture == checked.mixture else None
        return measured * checked.mixture.cost / mixture.cost

    def _size(self, mixture: Mixture, checked: Checked) -> int:
        """That of the finalist's files, scaled as the weights are."""
        sizes, written = self._sites.sizes(), checked.candidate.written(list(self._source.parts))
        own, known = (sizes[range(len(sizes)), e.picks].sum() for e in (mixture, checked.mixture))
        return round(bytes_in_folder(written) * float(own / known))

    def _remarks(self, result: CalibrationResult) -> list[str]:
        run, generation = self._run, result.generation
        found = [_NEEDS_OPSET] * bool(run.trials.rewrites)
        if generation and generation.first_token_ms > 1.05 * generation.float_first_token_ms:
            found.append(
                "Its first token comes later than the float model's. If your prompts are longer "
                "or your replies shorter than those timed, give --prompt-length and --reply-length."
            )
        return found

    def _setting(self) -> Setting:
        run, timed, machine = self._run, self._run.timed_request, self._run.model.machine
        shapes: dict[str, tuple[int, ...]] = {"input_ids": (1, len(timed.prompt))}
        return Setting(
            narrowgauge=__version__,
            runtime=run.model.runtime.name,
            runtime_version=run.model.runtime.version,
            device=run.settings.device,
            threads=run.settings.threads,
            cpu=machine.cpu.name,
            platform=name_of(machine.cpu) if machine.address else HOST,
            objective=run.request.objective,
            strict=run.request.strict,
            seed=run.request.seed,
            timed_shapes=shapes | ({} if timed.source is None else {"encoder": timed.source.shape}),
        )
