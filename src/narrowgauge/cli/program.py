"""Runs the command on streams that never raise, whatever their encoding and their reader."""

import codecs
import errno
import io
import logging
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, TextIO

from narrowgauge.cli.exit_status import explain, noting_ctrl_c
from narrowgauge.errors import OptionError
from narrowgauge.invocation import COMMAND_LINE
from narrowgauge.terminal import printable

_READER_LEFT = (errno.EPIPE, errno.EINVAL)  # the second is how Windows says so
_IN_ASCII = {
    "×": "x", "−": "-", "–": "-", "—": "-", "±": "+/-", "≤": "<=", "≥": ">=", "≈": "~", "∞": "inf",
    "→": "->", "←": "<-", "…": "...", "·": "|", "µ": "u", "█": "#", "─": "-",
}  # fmt: skip


def _spelled_out(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(
        _IN_ASCII.get(character) or ascii(character)[1:-1] for character in lacking
    ), error.end


codecs.register_error("narrowgauge", _spelled_out)


class SafeStream(io.RawIOBase):
    """Wraps stdout or stderr as `text`.

    After a failure it drops output, so that the work goes on.
    """

    def __init__(self, original: TextIO | None) -> None:
        if original is None:  # it was closed; the next file opened must not get its number
            original = open(os.devnull, "w", encoding="utf-8")  # noqa: PTH123, SIM115
            os.set_inheritable(original.fileno(), True)
        self._original = self.text = original
        self.failure: str | None = None
        """Why output was lost, unless it was only that its reader had seen enough."""
        if isinstance(original, io.TextIOWrapper):
            self.text = io.TextIOWrapper(self, original.encoding, "narrowgauge", write_through=True)

    @property
    def name(self) -> str:
        return self._original.name

    def write(self, data: Any) -> int:
        try:
            self._original.buffer.write(data)
            self._original.flush()
        except OSError as error:
            if error.errno not in _READER_LEFT:
                self.failure = error.strerror
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self.fileno())
            os.close(nowhere)
        return len(data)

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._original.isatty()

    def fileno(self) -> int:
        return self._original.fileno()


def run_command() -> int:
    """Run the command in `sys.argv`, and give its exit status."""
    stdout, stderr = SafeStream(sys.stdout), SafeStream(sys.stderr)
    with redirect_stdout(stdout.text), redirect_stderr(stderr.text), noting_ctrl_c():
        status = _run()
        if stdout.failure:
            lost = f"Cannot write to standard output: {stdout.failure}. Send it to another place."
            failed = explain(OptionError(lost))
            status = status or failed
    return status


def _run() -> int:
    warnings = logging.StreamHandler()
    warnings.setFormatter(_WarningFormat())
    logging.getLogger("narrowgauge").addHandler(warnings)
    typed = COMMAND_LINE.set(sys.argv[1:])
    try:
        from narrowgauge.cli.app import app

        app(prog_name="narrowgauge")
    except SystemExit as ending:
        return int(ending.code or 0)
    except BaseException as error:
        return explain(error)
    finally:
        COMMAND_LINE.reset(typed)
        logging.getLogger("narrowgauge").removeHandler(warnings)
    return 0


class _WarningFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        kind = "Note" if getattr(record, "note", False) else "Warning"
        return f"{kind}: {printable(record.getMessage())}"
