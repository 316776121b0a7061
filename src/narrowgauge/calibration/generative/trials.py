"""The search's trials for a generative model: mixtures of encodings, scored on search passages."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeAlias

from narrowgauge.calibration.contract import Job
from narrowgauge.calibration.generative.offers import Sites
from narrowgauge.calibration.generative.trim_audio import TrimAudio
from narrowgauge.calibration.generative.workbench import BuiltFolder, FolderWorkbench
from narrowgauge.calibration.moves.encodings import Encodings
from narrowgauge.data.passages import Passage
from narrowgauge.errors import ModelError
from narrowgauge.execution.agreement import errors_agree
from narrowgauge.execution.client import Client
from narrowgauge.measure import divergence
from narrowgauge.measure.language import LanguageGate, mean_kl, steadied_estimates
from narrowgauge.measure.metric import Estimate
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.trials import Assessment, Cost, LayerTimes, OutOfTimeError, TrialFailedError

Sketched: TypeAlias = Sequence[tuple[Passage, divergence.Sketch]]

_PASSAGES_ON_BOTH_MACHINES = 8
_MOST_MARGIN = 0.4
"""The margin takes at most this share of a limit.

Few samples prove nothing in any case, so they should not force a slow model.
"""


class FolderTrials:
    """The Trials of a folder.

    Costs and quick errors are predicted, since a folder is slow to write.
    """

    def __init__(
        self,
        job: Job,
        workbench: FolderWorkbench,
        sites: Sites,
        move: Encodings,
        trimming: TrimAudio,
        gate: LanguageGate,
        sketched: Sketched,
        holdout_size: int,
    ) -> None:
        """`sketched` are the search passages, each with the float model's distributions."""
        self._job, self._workbench, self._sites, self._move = job, workbench, sites, move
        self._gate, self._sketched, self._holdout_size = gate, sketched, holdout_size
        self._trimming = trimming
        self._scorers: dict[frozenset[int], Client] = {}
        self._longest_trial = 0.0
        self.note = job.progress.note

    @property
    def scored_on_device(self) -> bool:
        return any(client.is_remote for client in self._scorers.values())

    def costs(self, recipes: Sequence[Recipe]) -> list[Cost | TrialFailedError]:
        # Only the finalist's timing can rule a mixture out, and a fused float model may win it.
        is_for_speed = self._job.options.objective == "latency"
        return [
            Cost(self._move.cost(recipe), beats_float=is_for_speed or any(self._move.picks(recipe)))
            for recipe in recipes
        ]

    def layer_times(self, recipe: Recipe | None) -> LayerTimes:
        raise TrialFailedError("a generative model is not profiled by layer")

    def error(self, recipe: Recipe, samples: int) -> float:
        return self._move.error(recipe)

    def assess(self, recipe: Recipe, is_clear: Callable[[Assessment], bool]) -> Assessment:
        budget, started, picks = self._job.budget, time.monotonic(), self._move.picks(recipe)
        budget.seconds_to_deliver = 2 * self._workbench.seconds_to_write
        if self._longest_trial and budget.left_to_search < self._longest_trial:
            raise OutOfTimeError
        built = self._workbench.built(self._sites.layers(picks), trim=self._trimming.of(recipe))
        try:
            divergences = self._scored(built, self._scorer(picks, built), len(self._sketched))
        except ModelError as cause:
            raise TrialFailedError(str(cause)) from cause
        finally:
            built.discard()
            self._longest_trial = max(self._longest_trial, time.monotonic() - started)
        scores = self._gate.scores([passage for passage, _ in self._sketched], divergences)
        estimates = steadied_estimates(scores, divergences)
        return Assessment(
            mean_kl(divergences), estimates, len(divergences), cautious_use=self._use(estimates)
        )

    def _use(self, estimates: Sequence[Estimate]) -> float:
        """Return the share of the allowed KL divergence that these drops take, with a margin."""
        # The margin is for the estimate's own error, and for the bound that the holdout will add.
        holdout_share = math.sqrt(len(self._sketched) / self._holdout_size)
        standard_errors = 0.5 + 2.2 * holdout_share + self._job.options.strict
        shares, limits = [0.0], self._gate.limits(None)
        for metric, limit, drop in zip(self._gate.metrics, limits, estimates, strict=True):
            most_margin = drop.value * _MOST_MARGIN / (1 - _MOST_MARGIN)
            margin = max(min(standard_errors * drop.standard_error, most_margin), 0)
            if (wanted := drop.value + margin) > 1e-6:
                shares.append((wanted / limit if limit else math.inf) ** metric.noise_exponent)
        return max(shares)

    def _scorer(self, picks: Sequence[int], built: BuiltFolder) -> Client:
        """Return this machine's client, unless these encodings lose more or less on the device."""
        here, there, kind = self._workbench.replica.client, self._workbench.client, frozenset(picks)
        if here is not there and kind not in self._scorers:
            on_both = (self._scored(built, c, _PASSAGES_ON_BOTH_MACHINES) for c in (here, there))
            self._scorers[kind] = here if errors_agree(*map(mean_kl, on_both)) else there
        return self._scorers.get(kind, here)

    def _scored(
        self, built: BuiltFolder, client: Client, count: int
    ) -> list[divergence.Divergence]:
        return self._workbench.runner.for_each(
            "Scoring a mixture of precisions",
            divergence.against_sketches,
            lambda: [built.load(0, client)],
            built.cache.within(client is self._workbench.client),
            (self._sketched_when_trimmed if built.plan.trim else self._sketched)[:count],
        )

    @cached_property
    def _sketched_when_trimmed(self) -> Sketched:
        """Return the trimmed float model's distributions, so that quantization is judged alone.

        Trimming mostly moves punctuation, which a divergence counts and an error rate does not.
        The transcripts are still compared with the original's.
        """
        setting, workbench = self._trimming.setting, self._workbench
        assert setting is not None
        passages, cache = (
            [passage for passage, _ in self._sketched],
            workbench.cache.within(setting),
        )
        with self._trimming.in_float(setting) as trimmed:
            sketches = workbench.runner.for_each(
                "Running the trimmed model", divergence.sketches, trimmed, cache, passages
            )
        return list(zip(passages, sketches, strict=True))
