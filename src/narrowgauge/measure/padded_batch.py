"""A generative model's KL divergence in a padded batch, beside that of the same rows alone.

A dynamic scale that spans the batch sees the other rows and the padding too.
"""

from collections.abc import Sequence

import numpy as np

from narrowgauge.data.passages import Passage
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.divergence import Divergence, exact
from narrowgauge.measure.generation import Generator, source_of

_MOST_TOKENS = 512
"""The most tokens in the whole batch, whose logits are all in memory at once."""


def in_batch_and_alone(
    models: Sequence[Generator], passages: Sequence[Passage]
) -> tuple[list[Divergence], list[Divergence]]:
    """Return the second model's divergence from the first for each row, both ways."""
    tokens, sources = _rows(passages)
    logits = [_logits(model, tokens, sources) for model in models]
    in_batch = [exact(expected, actual, row) for expected, actual, row in zip(*logits, tokens)]
    alone = []
    for row, source in zip(tokens, sources):
        expected, actual = (_logits(model, [row], [source])[0] for model in models)
        alone.append(exact(expected, actual, row))
    return in_batch, alone


def _rows(passages: Sequence[Passage]) -> tuple[list[Sequence[int]], list[Array | None]]:
    """Return each row's decoder tokens and encoder input. Texts are cut to different lengths."""
    longest = max(2, _MOST_TOKENS // len(passages))
    shares = np.linspace(1, 0.25, len(passages))

    def cut(length: int, row: int) -> int:
        return max(1, round(min(length, longest) * shares[row]))

    sources = [source_of(passage) for passage in passages]
    if sources[0] is None:
        return [p.tokens[-cut(len(p.tokens), row) :] for row, p in enumerate(passages)], sources
    shortest = min(longest, *(len(passage.tokens) for passage in passages))
    return [passage.tokens[:shortest] for passage in passages], [
        source[:, : cut(source.shape[1], row)]
        if source is not None and source.dtype.kind != "f"
        else source
        for row, source in enumerate(sources)
    ]


def _logits(
    model: Generator, tokens: Sequence[Sequence[int]], sources: Sequence[Array | None]
) -> list[Array]:
    """Run the rows as one batch, padded as transformers pads them, and return each row's logits."""
    padding = next(iter(model.decoding.ends), 0)
    context = {}
    if inputs := [source[0] for source in sources if source is not None]:
        context = model.encode(*_padded(inputs, 0, on_the_left=False))
    batch, mask = _padded([np.array(row, np.int64) for row in tokens], padding, on_the_left=True)
    logits = model.start(batch, context, mask)
    return [logits[row, -len(own) :] for row, own in enumerate(tokens)]


def _padded(rows: Sequence[Array], value: int, on_the_left: bool) -> tuple[Array, Array]:
    """Return the rows, padded along their last axis and stacked, and their attention mask."""
    length = max(row.shape[-1] for row in rows)
    batch = np.full((len(rows), *rows[0].shape[:-1], length), value, rows[0].dtype)
    mask = np.zeros((len(rows), length), np.int64)
    for number, row in enumerate(rows):
        place = slice(length - row.shape[-1], None) if on_the_left else slice(row.shape[-1])
        batch[number, ..., place], mask[number, place] = row, 1
    return batch, mask
