"""Text that is safe, and short enough, to show in a terminal."""

from collections.abc import Iterable


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, which names from a file could use to drive the terminal."""
    return "".join(
        character if character.isprintable() or character in keep else ascii(character)[1:-1]
        for character in text
    )


def some(names: Iterable[object], shown: int = 5) -> str:
    """Join the first few names, and say how many more there are."""
    every = [str(name) for name in names]
    more = f" and {len(every) - shown} more" if len(every) > shown else ""
    return ", ".join(every[:shown]) + more
