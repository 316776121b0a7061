"""Fits each site of a generative model in each encoding, and measures the error that it causes.

A site is the set of matrices that read one input. There are no gradients, so its sensitivity is
measured: its own rounding error is added to the float model there and nowhere else, and the KL
divergence is read off the logits.
"""

import math
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from narrowgauge.calibration.generative.workbench import FolderWorkbench, tidy_memory
from narrowgauge.data.passages import Passage
from narrowgauge.errors import ModelError
from narrowgauge.execution.generators import WorkerGenerator, generate
from narrowgauge.execution.run_folder import Cache
from narrowgauge.formats.beside import release_all
from narrowgauge.formats.folder_source import Site, offset_port, tap_port
from narrowgauge.graph.tensor import Array
from narrowgauge.measure import divergence
from narrowgauge.platforms.encodings import INT4_BLOCKS, INT4_TIED, INT8_BLOCKS, Encoding
from narrowgauge.quantize.folder_plan import AudioTrim, MatrixPlan, encode
from narrowgauge.quantize.matrix_fitting import InputMoments, MatrixFitter, output_error
from narrowgauge.scratch import writing_scratch

_PROBE_LENGTH, _PROBE_TOKENS, _MOST_PROBES = 80, 160, 4
_PROBED_AT_ONCE = 16
_FITTERS = 2
"""The threads that fit sites. Each holds a few copies of a site's Hessian."""

Stop = Callable[[int], bool]


@dataclass
class Choices:
    """The encodings that one site could take."""

    plans: dict[Encoding, list[MatrixPlan]]
    """For each encoding, a plan for each of the site's matrices."""
    noise: dict[Encoding, float]
    """For each encoding, the squared error in the site's own outputs."""
    rows: float = 0
    """The rows that it reads for each of the decoder's tokens. For an expert, that is under 1."""
    is_unreached: bool = False
    """No input was seen, as for an unused expert or inside a subgraph. It stays in float."""
    tied_to: int | None = None
    """For an embedding: the site of the output layer that has the same weights."""


class Fitting:
    """Collects the sites' Hessians, fits their encodings, and probes their sensitivity."""

    def __init__(
        self,
        workbench: FolderWorkbench,
        encodings: Sequence[Encoding],
        excluded: Collection[Site],
        cache: Cache,
        trim: AudioTrim | None = None,
    ) -> None:
        """`cache` is that of the calibration samples. With `trim`, only what it keeps is seen."""
        self._trim = trim
        self._workbench, self._encodings, self._excluded = workbench, encodings, excluded
        self._sites, self._progress = workbench.model.source.sites, workbench.runner.progress
        self._cache = cache.within(workbench.rewrites, trim, encodings)
        self.choices = [Choices({}, {}) for _ in self._sites]
        self.observed = 0

    def fit(
        self,
        passages: Sequence[Passage],
        is_for_size: bool,
        stop: Stop,
        is_late: Callable[[], bool],
    ) -> None:
        """Fill in `choices`, and keep each in the run folder as it is done.

        `stop` ends the statistics early. Once `is_late` says so, weights are rounded to nearest.
        """
        wanted = {
            index: self._cache.within(index)
            for index, site in enumerate(self._sites)
            if site not in self._excluded
        }
        matmuls = {
            index: cache for index, cache in wanted.items() if not self._sites[index].is_embedding
        }
        kept = {
            index: stored for index, cache in matmuls.items() if (stored := cache.get("statistics"))
        }
        if missing := [index for index in matmuls if index not in kept]:
            moments, tokens = self._observe(missing, passages, stop)
            self.release()
            with (
                self._progress.step("Fitting the weights", len(missing)) as advance,
                threadpool_limits(1, "blas"),
            ):
                pool = ThreadPoolExecutor(_FITTERS)
                try:
                    fitted = pool.map(
                        lambda index: self._fitted(index, moments.pop(index), tokens, is_late()),
                        missing,
                    )
                    for position, entry in zip(missing, fitted, strict=True):
                        kept[position] = entry
                        matmuls[position].put("statistics", entry)
                        release_all()
                        advance()
                finally:
                    pool.shutdown(cancel_futures=True)
            tidy_memory()
        for position, entry in kept.items():
            self.choices[position], self.observed = self._read(entry), entry["samples"]
        for position in wanted.keys() - matmuls.keys():
            self.choices[position] = self._embedding(self._sites[position], is_for_size)

    def errors(self, passages: Sequence[Passage], stop: Stop) -> list[dict[Encoding, float]]:
        """Estimate the KL divergence for each token, were a site alone to take an encoding.

        A site that the probes do not reach, for lack of time or as a rare expert, gets the median.
        """
        probes = [
            (index, encoding)
            for index, own in enumerate(self.choices)
            for encoding in _to_probe(own)
        ]
        passages, measured = _probe_passages(passages), dict[tuple[int, Encoding], list[float]]()
        reached = set[tuple[int, Encoding]]()
        title = "Measuring each layer's sensitivity"
        with self._progress.step(title, len(probes) * len(passages)) as advance:
            for passage in passages:
                for trial, kl in self._probed(
                    passage, probes, lambda index: bool(measured) and stop(index)
                ):
                    if kl is None:  # then the site's error costs this passage nothing
                        kl = 0.0
                    else:
                        reached.add(trial)
                    measured.setdefault(trial, []).append(kl if math.isfinite(kl) else 1e3)
                    advance()
        self.release()
        tokens = np.cumsum([len(passage.reply or ()) for passage in passages])
        kls = {trial: sum(measured[trial]) / tokens[len(measured[trial]) - 1] for trial in reached}
        typical = float(np.median(list(kls.values()) or [1.0]))
        errors = []
        for position, own in enumerate(self.choices):
            known = {
                encoding: kls.get((position, encoding), typical) for encoding in _to_probe(own)
            }
            gain = next(
                (kl / max(own.noise[encoding], 1e-30) for encoding, kl in known.items()), 0.0
            )
            errors.append(
                {
                    encoding: known.get(encoding, gain * own.noise[encoding])
                    for encoding in own.plans
                }
            )
        return errors

    def release(self) -> None:
        """Free the probed model's memory. It is loaded again when it is needed."""
        if "_probe" in vars(self):
            self._probe.unload()

    def close(self) -> None:
        self.release()
        tidy_memory()
        shutil.rmtree(self._workbench.scratch / "probe", ignore_errors=True)

    @cached_property
    def _probe(self) -> WorkerGenerator:
        """Load a copy of the float model that exposes each site's input and takes an offset to its
        output.
        """
        workbench, folder = self._workbench, self._workbench.scratch / "probe"
        workbench.replica.unload()
        with writing_scratch(workbench.scratch):
            route = workbench.model.source.write_probe(
                workbench.built({}, trim=self._trim).plan, folder
            )
        tidy_memory()
        return workbench.model.load(workbench.replica.client, folder, route, trusted=True)

    def _observe(
        self, sites: Sequence[int], passages: Sequence[Passage], stop: Stop
    ) -> tuple[dict[int, InputMoments], int]:
        """Run the passages, and return the moments of each site's input and the count of tokens."""
        moments, tokens = (
            {position: InputMoments(self._sites[position].width) for position in sites},
            0,
        )
        with self._progress.step("Collecting statistics", len(passages)) as advance:
            for self.observed, passage in enumerate(passages, 1):
                taps = generate(divergence.taps, [self._probe], passage)
                for index, moment in moments.items():
                    if (read := taps.pop(tap_port(index), None)) is None:
                        continue
                    if not np.isfinite(read).all():
                        raise ModelError(
                            f"The float model gives NaN or infinity for {passage.name}."
                        )
                    moment.add(read)
                tokens += len(passage.tokens)
                advance()
                if stop(self.observed):
                    break
        return moments, tokens

    def _fitted(
        self, index: int, moments: InputMoments, tokens: int, quickly: bool
    ) -> dict[str, Any]:
        """Fit a site in each encoding, and give the result as the run folder keeps it.

        A site without statistics gets no choice: an expert that no sample reached, or a site
        inside a subgraph, which has no tap.
        """
        site, fits = self._sites[index], {}
        fitter = (
            MatrixFitter([matrix.weights for matrix in site.matrices], moments)
            if moments.rows
            else None
        )
        for encoding in self._encodings:
            if fitter and encoding.block_for(site.width):
                plans, noise = fitter.fit(encoding, quickly)
                fits[encoding.name] = [_stored(plan) for plan in plans], noise
        return {
            "fits": fits,
            "rows": moments.rows_read / tokens,
            "is_unreached": not moments.rows,
            "samples": self.observed,
        }

    def _read(self, entry: Mapping[str, Any]) -> Choices:
        fits = {
            encoding: entry["fits"][encoding.name]
            for encoding in self._encodings
            if encoding.name in entry["fits"]
        }
        plans = {encoding: list(map(_restored, stored)) for encoding, (stored, _) in fits.items()}
        noises = {encoding: noise for encoding, (_, noise) in fits.items()}
        return Choices(plans, noises, entry["rows"], entry["is_unreached"])

    def _embedding(self, site: Site, is_for_size: bool) -> Choices:
        """List an embedding's encodings.

        A lookup takes no time, so 4 bits are only offered for size.
        """
        embedding, choices = site.matrices[0].weights, Choices({}, {})
        for encoding in (INT8_BLOCKS, INT4_BLOCKS) if is_for_size else (INT8_BLOCKS,):
            if block := encoding.block_for(site.width):
                choices.plans[encoding] = [MatrixPlan(encoding=encoding.name, block=block)]
        for position, other in enumerate(self._sites if is_for_size else ()):
            weights, plans = (
                other.matrices[0].weights,
                self.choices[position].plans.get(INT4_BLOCKS),
            )
            is_tied = weights.shape == embedding.shape and np.array_equal(
                weights[:64], embedding[:64]
            )
            if plans and is_tied and not other.is_embedding:
                choices.plans[INT4_TIED] = [
                    plans[0].model_copy(update={"encoding": INT4_TIED.name})
                ]
                choices.tied_to = position
        choices.noise = {option: 4.0**-option.bits for option in choices.plans}
        return choices

    def _probed(
        self, passage: Passage, probes: Sequence[tuple[int, Encoding]], stop: Stop
    ) -> Iterator[tuple[tuple[int, Encoding], float | None]]:
        """Yield each trial's KL divergence, or None where the passage does not reach its site."""
        taps: dict[str, Array] = {}
        for start in range(0, len(probes), _PROBED_AT_ONCE):
            some = probes[start : start + _PROBED_AT_ONCE]
            cache = self._cache.within(passage, some)
            if (kls := cache.get("scores")) is None:
                if stop(start):
                    return
                taps = taps or generate(divergence.taps, [self._probe], passage)
                offsets = {
                    (position, encoding): self._offsets(position, encoding, read)
                    for position, encoding in some
                    if (read := taps.get(tap_port(position))) is not None and _has_input(read)
                }
                scores = generate(
                    divergence.with_offsets, [self._probe], passage, [*offsets.values()]
                )
                by_trial = dict(zip(offsets, scores, strict=True))
                kls = [by_trial.get(trial) for trial in some]
                cache.put("scores", kls)
            yield from zip(some, kls, strict=True)

    def _offsets(self, index: int, encoding: Encoding, read: Array) -> dict[str, Array]:
        """Return the error that this encoding would add to each of the site's outputs, by port."""
        site, offsets = self._sites[index], {}
        for member, matrix in enumerate(site.matrices):
            encoded = encode(matrix.weights, self.choices[index].plans[encoding][member])
            if site.is_embedding:
                rows = read.reshape(-1)
                error = encoded.restored(rows) - matrix.weights[rows]
            else:
                error = output_error(read, matrix.weights, encoded)
            offsets[offset_port(index, member)] = error.astype(np.float32, copy=False)
        release_all()
        return offsets


def _has_input(read: Array) -> bool:
    """Tell whether a site got any token. An embedding reads integers, of which 0 is a token too."""
    return bool(read.any() if read.dtype.kind == "f" else read.size)


def _to_probe(choices: Choices) -> list[Encoding]:
    """Choose the encodings to measure.

    The coarsest shows the error best, and the rest are scaled.
    """
    coarsest = sorted(
        (option for option in choices.plans if option != INT4_TIED),
        key=lambda encoding: encoding.bits,
    )
    return [*coarsest[:1], INT4_TIED] if INT4_TIED in choices.plans else coarsest[:1]


def _probe_passages(passages: Sequence[Passage]) -> list[Passage]:
    chosen: list[Passage] = []
    for passage in passages[:_MOST_PROBES]:
        if sum(len(earlier.reply or ()) for earlier in chosen) < _PROBE_TOKENS:
            chosen.append(replace(passage, reply=(passage.reply or ())[:_PROBE_LENGTH]))
    return chosen


def _stored(plan: MatrixPlan) -> dict[str, Any]:
    return {**dict(plan), "rounding_offsets": np.frombuffer(plan.rounding_offsets or b"", np.uint8)}


def _restored(stored: Mapping[str, Any]) -> MatrixPlan:
    return MatrixPlan(
        **{**stored, "rounding_offsets": stored["rounding_offsets"].tobytes() or None}
    )
