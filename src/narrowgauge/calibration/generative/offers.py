"""The cost of each choice at each site: its share of what a model that is all of one kind takes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from narrowgauge.calibration.generative.fitting import Choices
from narrowgauge.formats.folder_source import Site
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.generation import ENCODER, Phases, TimedRequest
from narrowgauge.platforms.encodings import (
    BY_NAME,
    FLOAT,
    INT4_BLOCKS,
    INT4_TIED,
    INT8_BLOCKS,
    Encoding,
)
from narrowgauge.quantize.folder_plan import MatrixPlan
from narrowgauge.search.mixed_precision import Offers

ENCODINGS = (FLOAT, *BY_NAME.values())
"""The columns of the offers."""

_WORTH_OF_SIZE = 0.03
"""Under the latency objective, the share of its time that a model's whole size is worth."""
_FEWEST_ROWS = 8
"""With fewer, a product still takes the time of reading its weights."""


@dataclass(frozen=True)
class Sites:
    sites: Sequence[Site]
    choices: Sequence[Choices]

    def layers(self, picks: Sequence[int]) -> dict[str, MatrixPlan]:
        """For a Plan."""
        return {
            matrix.name: plan
            for site, own, pick in zip(self.sites, self.choices, picks, strict=True)
            for matrix, plan in zip(site.matrices, own.plans.get(ENCODINGS[pick], ()), strict=False)
        }

    def uniform(self, encoding: Encoding) -> tuple[int, ...]:
        """With the embeddings in 8 bits, where no time is spent."""
        wanted = (INT8_BLOCKS if e.is_embedding else encoding for e in self.sites)
        pairs = zip(wanted, self.choices, strict=True)
        return tuple(ENCODINGS.index(each) if each in own.plans else 0 for each, own in pairs)

    def work(self, request: TimedRequest) -> Array:
        """(sites, phases): each site's share of the encoder, the prompt and a later token."""
        work = np.zeros((len(self.sites), len(Phases._fields)))
        for row, site, own in zip(work, self.sites, self.choices, strict=True):
            if site.role == ENCODER:
                row[0] = own.rows
            elif site.reads_encoder_states:  # only once, with the prompt
                row[1] = own.rows * request.reply_length
            else:
                row[1] = _rows_paid_for(own.rows, len(request.prompt))
                row[2] = _rows_paid_for(own.rows, 1) / _FEWEST_ROWS
            row *= site.size
        return np.asarray(work / np.maximum(work.sum(axis=0), 1))

    def sizes(self) -> Array:
        """Bytes of weights, as (sites, encodings)."""
        return np.array([[_bytes(site, each) for each in ENCODINGS] for site in self.sites])

    def offers(
        self,
        errors: Sequence[Mapping[Encoding, float]],
        request: TimedRequest,
        phases: Mapping[str, Phases] | None,
        original: Phases | None,
    ) -> list[Offers]:
        """`phases` are those of the uniform models, by encoding. Without them the cost is size."""
        error = np.array([[0.0, *(own.get(e, math.inf) for e in ENCODINGS[1:])] for own in errors])
        size = self.sizes() / self.sizes()[:, 0].sum()
        if phases is None or original is None:
            return [Offers(size, np.zeros_like(size), each) for each in self._tied_or_not(error)]
        base, work = np.array(phases[FLOAT.name]), self.work(request)
        changes = np.array([np.array(phases.get(each.name, base)) - base for each in ENCODINGS])
        for column, encoding in enumerate(ENCODINGS):
            if encoding.name not in phases:  # it would not run
                error[work.any(axis=1), column] = math.inf
        times = work[:, None, :] * changes + base / len(work)
        counts = np.array([1, 1, request.reply_length - 1])
        whole = float(np.dot(original, counts))
        cost = times @ counts / whole + _WORTH_OF_SIZE * size
        first = times[..., :2].sum(axis=2) / whole
        return [Offers(cost, first, error, original.first_token / whole)]

    def _tied_or_not(self, error: Array) -> Iterator[Array]:
        """An embedding takes no room only where its output layer has the same 4-bit blocks."""
        tied, blocks = ENCODINGS.index(INT4_TIED), ENCODINGS.index(INT4_BLOCKS)
        others = np.arange(len(ENCODINGS)) != np.array([[tied], [blocks]])
        apart = np.where(others[0], error, math.inf)
        yield apart
        for at, own in enumerate(self.choices):
            if own.tied_to is not None:
                pair, together = [at, own.tied_to], apart.copy()
                together[pair] = np.where(others, math.inf, error[pair])
                yield together


def _rows_paid_for(rows_per_token: float, tokens: int) -> float:
    """Estimate a product's time for so many tokens, in rows. An idle expert takes none."""
    chance_of_running = 1 - (1 - min(rows_per_token, 1)) ** tokens
    return max(rows_per_token * tokens, _FEWEST_ROWS * chance_of_running)


def _bytes(site: Site, encoding: Encoding) -> float:
    if encoding == FLOAT:
        return sum(each.weights.nbytes for each in site.matrices)
    if encoding == INT4_TIED:
        return 0
    return site.size * (encoding.bits / 8 + 4 / (encoding.block_for(site.width) or 1))
