"""The command line, which turns flags into calls and shows their results."""

import os
import sys

__all__ = ["main"]

GATE_FAILED, BAD_INPUT, OUR_FAULT, INTERRUPTED = 1, 2, 3, 130


def main() -> None:
    """Run the command, and exit with its status."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its advice is for its own callers
    try:
        from narrowgauge.cli.program import run_command

        status = run_command()
    except KeyboardInterrupt:
        status = INTERRUPTED
    sys.exit(status)
