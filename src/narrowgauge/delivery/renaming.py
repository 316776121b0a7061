"""Several renames that happen all together or not at all, whatever signal ends the process.

The renames are listed in a journal, which is removed once the last is made. While the journal
exists, `undo` can take them back. A guard process waits to do that, should this process die.
It runs this very file, which therefore imports only the standard library.
"""

import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_JOURNAL = "journal.json"


@contextmanager
def all_or_nothing(staging: Path, renames: Sequence[tuple[Path, Path]]) -> Iterator[None]:
    """Let the body make these renames, in order, and take them back unless it finishes."""
    import subprocess  # the guard itself starts sooner without it

    listed = [[str(path.absolute()) for path in rename] for rename in renames]
    with subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, str(staging)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # out of reach of signals to this process's group
    ) as guard:
        assert guard.stdout is not None
        guard.stdout.read(1)  # from here on it ignores signals
        draft = staging / f"{_JOURNAL}.part"
        draft.write_text(json.dumps(listed), encoding="ascii")
        try:
            draft.replace(staging / _JOURNAL)
            yield
            (staging / _JOURNAL).unlink()
        finally:
            undo(staging)


def undo(staging: Path) -> bool:
    """Take back any unfinished renames. Return whether the staging folder may now be removed."""
    journal = staging / _JOURNAL
    with suppress(OSError, ValueError):
        renames = [list(map(Path, rename)) for rename in json.loads(journal.read_bytes())]
        for source, target in reversed(renames):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.rename(source)
        if all(os.path.lexists(source) for source, _ in renames) and not any(
            target.is_relative_to(staging.absolute()) and os.path.lexists(target)
            for _, target in renames
        ):
            journal.unlink()
    return not journal.exists()


def _guard(staging: Path) -> None:
    """Wait until the parent closes the pipe or dies, and undo what it left unfinished."""
    for name in {"SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"} & vars(signal).keys():
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    os.write(1, b"\n")
    sys.stdin.buffer.read()
    undo(staging)


if __name__ == "__main__":
    _guard(Path(sys.argv[1]))
