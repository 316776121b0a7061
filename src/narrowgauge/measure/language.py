"""The metrics of a generative model, from the divergences of its passages."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowgauge.data.passages import Passage
from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError, OptionError
from narrowgauge.measure.agreement import KlDivergence, Perplexity, TokenAgreement
from narrowgauge.measure.divergence import Divergence
from narrowgauge.measure.gate import cannot_be_missed
from narrowgauge.measure.metric import Drop, Estimate, Metric, Records, steadied
from narrowgauge.measure.roles import Reading, Role
from narrowgauge.measure.transcripts import ErrorRate

FOR_TEXT, FOR_SPEECH = ("perplexity", "kl", "token-agreement"), ("wer", "kl", "token-agreement")
KL_ALLOWANCE = 2.0
"""Beside the main metric, kl may take this many thresholds. It stops a pass by luck."""

_LOGITS = Reading("logits", Role.VOCABULARY, -1)
_CHANGES_THAT_HARM = 0.5
"""Of a transcript's changed tokens. The rest mend a word, or change only case or punctuation."""


def language_metric(name: str, is_speech: bool, labelled: bool) -> Metric:
    """By its name, in any case and with any separator."""
    known: dict[str, Metric] = {
        each.name: each(_LOGITS) for each in (Perplexity, KlDivergence, TokenAgreement)
    }
    for rate in ("wer", "cer") if is_speech else ():
        known[rate] = ErrorRate(lambda _, outputs: str(outputs["text"]), rate == "wer", labelled)
    known["kl"].caveat = known["kl"].caveat.partition(" It does not")[0]
    for each in known:
        if each.replace("-", "") == re.sub("[-_ ]", "", name.lower()):
            return known[each]
    raise OptionError(f"This model has no metric {name!r}. Use one of {', '.join(known)}.")


def plain_words(text: str) -> str:
    """Without case and punctuation, which speech does not have. "Don't" stays one word."""
    folded = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())  # noqa: RUF001
    return " ".join(
        "".join(" " if unicodedata.category(c)[0] in "PS" else c for c in folded).split()
    )


@dataclass(frozen=True)
class LanguageGate:
    metrics: Sequence[Metric]
    limits: Sequence[float]
    """Infinite for a metric that is only reported."""
    decode: Callable[[Sequence[int]], str]

    def scores(self, passages: Sequence[Passage], found: Sequence[Divergence]) -> "LanguageScores":
        """There may be fewer divergences than passages."""
        pairs = list(zip(passages, found, strict=False))
        records = [
            [
                [self._record(metric, *pair, is_float) for pair in pairs]
                for is_float in (True, False)
            ]
            for metric in self.metrics
        ]
        numbers = {passage.document: at for at, (passage, _) in enumerate(pairs)}
        rows = [(m, was, now) for m, (was, now) in zip(self.metrics, records, strict=True)]
        return LanguageScores(rows, found, [numbers[each.document] for each, _ in pairs])

    def _record(self, metric: Metric, passage: Passage, found: Divergence, is_float: bool) -> Any:
        if not is_float and not math.isfinite(found.kl + found.surprise):
            return None
        if isinstance(metric, ErrorRate):
            expected, heard = (
                {"text": np.array(plain_words(self.decode(each)))}
                for each in (passage.reply or (), found.heard)
            )
            sample = Sample(passage.name, {}, plain_words(passage.transcript or ""))
            return metric.observe(sample, expected if is_float else heard, expected)
        before, after = {
            "perplexity": (found.float_surprise, found.surprise),
            "kl": (0.0, found.kl),
            "token-agreement": (100.0 * found.tokens, 100.0 * found.agreed),
        }[metric.name]
        return [before if is_float else after, found.tokens]


@dataclass(frozen=True)
class LanguageScores:
    pairs: Sequence[tuple[Metric, Records, Records]]
    divergences: Sequence[Divergence]
    groups: Sequence[int]

    @property
    def kl(self) -> float:
        return mean_kl(self.divergences)

    def require_missable(self, limits: Sequence[float]) -> None:
        for (metric, was, _), limit in zip(self.pairs, limits, strict=True):
            if metric.headroom(was) <= limit < math.inf:
                raise DataError(cannot_be_missed(metric, was, limit))

    def drops(self, alpha: float) -> list[Drop]:
        """Their bounds resample passages, or documents, and never tokens."""
        return [metric.drop(was, now, alpha, self.groups) for metric, was, now in self.pairs]

    def estimates(self) -> list[Estimate]:
        """For a search. A few samples' perplexity or error rate is steadied by the divergence."""
        tokens = max(1, sum(each.tokens for each in self.divergences))
        changed = 100 * sum(each.distance for each in self.divergences) / tokens
        found = []
        for metric, was, now in self.pairs:
            estimate = metric.estimate(was, now)
            if isinstance(metric, Perplexity) and math.isfinite(self.kl):
                estimate = self._steadied(estimate, 100 * self.kl, 0.3)
            elif isinstance(metric, ErrorRate) and math.isfinite(changed):
                steady = changed * (_CHANGES_THAT_HARM if metric.needs_labels else 1)
                # No edit in a few clips shows no error either, so the count's own is put in.
                least = math.sqrt(100 * max(steady, estimate.value) / tokens)
                noisy = Estimate(estimate.value, max(estimate.standard_error, least))
                estimate = self._steadied(noisy, steady, 0.4)
            found.append(estimate)
        return found

    def _steadied(self, noisy: Estimate, steady: float, bias: float) -> Estimate:
        if len(self.divergences) < 4:  # too few to show their own error
            return Estimate(max(noisy.value, steady), bias * steady)
        return steadied(noisy, Estimate(steady, 0.0), bias)


def mean_kl(divergences: Sequence[Divergence]) -> float:
    """For each token, in nats. Infinite where some logits were not finite."""
    total = sum(each.kl for each in divergences) / max(1, sum(e.tokens for e in divergences))
    return total if math.isfinite(total) else math.inf


def kl_exponent(metric: Metric) -> int:
    """The KL divergence grows about as this power of the metric's drop."""
    return 1 if metric.unit == "percent" else 2
