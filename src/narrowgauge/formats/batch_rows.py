"""Decides whether a cascade's later stage can run on only some rows of a batch."""

from collections.abc import Sequence


def takes_fewer_rows(shapes: Sequence[list[int | str | None]]) -> bool:
    """Say whether the batch is open, and inputs of these shapes surely have a row for each sample.

    An open size is a name or None. Inputs whose shapes differ may hold something else along their
    first axis, such as the prompts that every image is compared with.
    """
    first, *others = shapes
    return bool(first) and not isinstance(first[0], int) and all(own == first for own in others)
