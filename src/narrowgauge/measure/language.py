"""The metrics of a generative model, from the divergences of its passages."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from narrowgauge.data.passages import Passage
from narrowgauge.data.samples import Sample
from narrowgauge.errors import OptionError
from narrowgauge.measure.agreement import KlDivergence, Perplexity, TokenAgreement
from narrowgauge.measure.divergence import Divergence
from narrowgauge.measure.gate import Gate
from narrowgauge.measure.metric import Estimate, Metric, steadied
from narrowgauge.measure.roles import OutputRole, Reading
from narrowgauge.measure.scores import Row, Scores
from narrowgauge.measure.transcripts import ErrorRate

BESIDE_THE_MAIN_METRIC = ("kl", "token-agreement")
KL_ALLOWANCE = 2.0
"""Beside the main metric, kl may use this many times the threshold. It stops a pass by luck."""

_BROKEN_KL = 1e3
"""This KL divergence stands for logits that are not finite."""
_LOGITS = Reading("logits", OutputRole.VOCABULARY, -1)
_CHANGES_THAT_HARM = 0.5
"""The share of a transcript's changed tokens that are errors.

The rest mend a word, or change only case or punctuation.
"""


def language_metric(name: str, is_speech: bool, labelled: bool) -> Metric:
    """Build a metric by its name, which may be in any case and with any separator."""
    known: dict[str, Metric] = {
        kind.name: kind(_LOGITS) for kind in (Perplexity, KlDivergence, TokenAgreement)
    }
    for rate in ("wer", "cer") if is_speech else ():
        known[rate] = ErrorRate(lambda _, outputs: str(outputs["text"]), rate == "wer", labelled)
    known["kl"].caveat = known["kl"].caveat.partition(" It does not")[0]
    for known_name in known:
        if known_name.replace("-", "") == re.sub("[-_ ]", "", name.lower()):
            return known[known_name]
    raise OptionError(f"This model has no metric {name!r}. Use one of {', '.join(known)}.")


def plain_words(text: str) -> str:
    """Remove case and punctuation, which speech does not have. "Don't" stays one word."""
    folded = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())  # noqa: RUF001
    return " ".join(
        "".join(" " if unicodedata.category(c)[0] in "PS" else c for c in folded).split()
    )


@dataclass(frozen=True)
class LanguageGate(Gate):
    """The Gate of a generative model. A metric that is only shown has an infinite threshold."""

    decode: Callable[[Sequence[int]], str]

    def limits_at(self, threshold: float) -> tuple[float, ...]:
        main, *others = self.limits(None)
        return threshold, *(limit * threshold / main if main else math.inf for limit in others)

    @property
    def kl_limit(self) -> float:
        """Return the threshold of `kl`, which is infinite where it is not guarded."""
        pairs = zip(self.metrics, self.limits(None), strict=True)
        return next((limit for metric, limit in pairs if metric.name == "kl"), math.inf)

    def with_kl_limit(self, limit: float) -> "LanguageGate":
        """Return the Gate with another threshold for `kl`."""
        metrics = [m.renamed(m.name, limit) if m.name == "kl" else m for m in self.metrics]
        return replace(self, metrics=metrics)

    def scores(self, passages: Sequence[Passage], divergences: Sequence[Divergence]) -> Scores:
        """Score the first passages, as far as there are divergences. A document is one group."""
        pairs = list(zip(passages, divergences, strict=False))
        numbers = {passage.document: number for number, (passage, _) in enumerate(pairs)}
        rows = [
            Row(
                [self._record(metric, passage, divergence, True) for metric in self.metrics],
                [self._record(metric, passage, divergence, False) for metric in self.metrics],
                min(mean_kl([divergence]), _BROKEN_KL),
            )
            for passage, divergence in pairs
        ]
        return Scores(self.metrics, [numbers[passage.document] for passage, _ in pairs], rows)

    def _record(
        self, metric: Metric, passage: Passage, divergence: Divergence, is_float: bool
    ) -> Any:
        """Turn one passage's divergence into a metric's record, for the float model or another."""
        if not is_float and not math.isfinite(divergence.kl + divergence.surprise):
            return None
        if isinstance(metric, ErrorRate):
            expected, heard = (
                {"text": np.array(plain_words(self.decode(tokens)))}
                for tokens in (passage.reply or (), divergence.heard)
            )
            sample = Sample(passage.name, {}, plain_words(passage.transcript or ""))
            return metric.observe(sample, expected if is_float else heard, expected)
        before, after = {
            "perplexity": (divergence.float_surprise, divergence.surprise),
            "kl": (0.0, divergence.kl),
            "token-agreement": (100.0 * divergence.tokens, 100.0 * divergence.agreed),
        }[metric.name]
        return [before if is_float else after, divergence.tokens]


def steadied_estimates(scores: Scores, divergences: Sequence[Divergence]) -> tuple[Estimate, ...]:
    """Guess each drop for a search. The divergence steadies a few samples' noisy metric."""
    tokens = max(1, sum(divergence.tokens for divergence in divergences))
    kl = mean_kl(divergences)
    changed = 100 * sum(divergence.distance for divergence in divergences) / tokens

    def blended(noisy: Estimate, steady: float, bias: float) -> Estimate:
        if len(divergences) < 4:  # too few to show their own error
            return Estimate(max(noisy.value, steady), bias * steady)
        return steadied(noisy, Estimate(steady, 0.0), bias)

    estimates = []
    for metric, estimate in zip(scores.metrics, scores.estimates(), strict=True):
        if isinstance(metric, Perplexity) and math.isfinite(kl):
            estimate = blended(estimate, 100 * kl, 0.3)
        elif isinstance(metric, ErrorRate) and math.isfinite(changed):
            steady = changed * (_CHANGES_THAT_HARM if metric.needs_labels else 1)
            # A few clips with no edit show no error either, so a count's own error is put in.
            least = math.sqrt(100 * max(steady, estimate.value) / tokens)
            noisy = Estimate(estimate.value, max(estimate.standard_error, least))
            estimate = blended(noisy, steady, 0.4)
        estimates.append(estimate)
    return tuple(estimates)


def mean_kl(divergences: Sequence[Divergence]) -> float:
    """Return the KL divergence per token in nats, or infinity if some logits were not finite."""
    total = sum(divergence.kl for divergence in divergences) / max(
        1, sum(divergence.tokens for divergence in divergences)
    )
    return total if math.isfinite(total) else math.inf
