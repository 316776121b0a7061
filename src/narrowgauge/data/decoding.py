"""Describes how a generative model starts, continues and ends a reply."""

from dataclasses import dataclass

DETECTED = -1
"""Stands in a prompt for the language's token, which the model itself is to choose."""


@dataclass(frozen=True)
class Decoding:
    """A model's settings for generation. Replies are always greedy, so that two can be compared."""

    start: tuple[int, ...] = ()
    """The prompt of a decoder that follows an encoder."""
    ends: tuple[int, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    languages: tuple[int, ...] = ()
    positions: int = 2**20
    """The longest sequence that is run: the model's own limit, or what fits in memory."""
    vocabulary: int | None = None
    is_limited_by_memory: bool = False
    """Whether the model itself would take more than `positions`."""
    head_size: int = 0
    """The width of the KV cache, for a model whose ports leave it open."""
