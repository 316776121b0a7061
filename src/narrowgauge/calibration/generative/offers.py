"""Predicts the cost of each encoding at each site, from timings of models with one encoding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from narrowgauge.calibration.generative.fitting import Choices
from narrowgauge.calibration.moves.encodings import ENCODINGS, EncodingTable
from narrowgauge.formats.folder_source import Site
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.generation import ENCODER, Phases, TimedRequest
from narrowgauge.platforms.encodings import (
    FLOAT,
    INT4_TIED,
    INT8_BLOCKS,
    Encoding,
)
from narrowgauge.quantize.folder_plan import MatrixPlan

_WORTH_OF_SIZE = 0.03
"""Under the latency objective, the share of its time that a model's whole size is worth."""
_FEWEST_ROWS = 8
"""A MatMul with fewer rows still takes the time of reading its weights."""


@dataclass(frozen=True)
class Sites:
    """A generative model's sites, with the encodings that each could take."""

    sites: Sequence[Site]
    choices: Sequence[Choices]

    def layers(self, picks: Sequence[int]) -> dict[str, MatrixPlan]:
        """Return the plan of each quantized matrix, by name, for these picks."""
        return {
            matrix.name: plan
            for site, own, pick in zip(self.sites, self.choices, picks, strict=True)
            for matrix, plan in zip(site.matrices, own.plans.get(ENCODINGS[pick], ()), strict=False)
        }

    def uniform(self, encoding: Encoding) -> tuple[int, ...]:
        """Return the picks that give every MatMul this encoding, and the embeddings 8 bits."""
        wanted = (INT8_BLOCKS if site.is_embedding else encoding for site in self.sites)
        pairs = zip(wanted, self.choices, strict=True)
        return tuple(ENCODINGS.index(option) if option in own.plans else 0 for option, own in pairs)

    def work(self, request: TimedRequest) -> Array:
        """Return each site's share of the encoder, the prompt and a later token, as (sites,
        phases).
        """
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
        """Return the bytes of weights, as (sites, encodings)."""
        return np.array([[_bytes(site, encoding) for encoding in ENCODINGS] for site in self.sites])

    def table(
        self,
        errors: Sequence[Mapping[Encoding, float]],
        request: TimedRequest,
        phases: Mapping[str, Phases] | None,
        original: Phases | None,
    ) -> EncodingTable:
        """Tabulate cost and error.

        `phases` are the uniform models' times. Without them, cost is size.
        """
        error = np.array(
            [[0.0, *(own.get(option, math.inf) for option in ENCODINGS[1:])] for own in errors]
        )
        size = self.sizes() / self.sizes()[:, 0].sum()
        if phases is None or original is None:
            readers = {own.tied_to: site for site, own in enumerate(self.choices)}
            ties = {site: layer for layer, site in readers.items() if layer is not None}
            return EncodingTable(size, error, np.zeros_like(size), ties=ties)
        base, work = np.array(phases[FLOAT.name]), self.work(request)
        changes = np.array([np.array(phases.get(option.name, base)) - base for option in ENCODINGS])
        for column, encoding in enumerate(ENCODINGS):
            if encoding.name not in phases:  # it would not run
                error[work.any(axis=1), column] = math.inf
        times = work[:, None, :] * changes + base / len(work)
        counts = np.array([1, 1, request.reply_length - 1])
        whole = float(np.dot(original, counts))
        cost = times @ counts / whole + _WORTH_OF_SIZE * size
        first = times[..., :2].sum(axis=2) / whole
        return EncodingTable(cost, error, first, original.first_token / whole)


def _rows_paid_for(rows_per_token: float, tokens: int) -> float:
    """Estimate a MatMul's time for so many tokens, in rows. An idle expert takes none."""
    chance_of_running = 1 - (1 - min(rows_per_token, 1)) ** tokens
    return max(rows_per_token * tokens, _FEWEST_ROWS * chance_of_running)


def _bytes(site: Site, encoding: Encoding) -> float:
    if encoding == FLOAT:
        return sum(matrix.weights.nbytes for matrix in site.matrices)
    if encoding == INT4_TIED:
        return 0
    return site.size * (encoding.bits / 8 + 4 / (encoding.block_for(site.width) or 1))
