"""Measures work without a clock, by counting the lines of narrowgauge that run."""

import sys
from collections import Counter
from pathlib import Path

import narrowgauge

_PACKAGE = str(Path(narrowgauge.__file__).parent)


def lines_run(action):
    """Call `action`, and return how often each line ran, by its file and number."""
    counts = Counter()

    def count_line(frame, event, _):
        if event == "line":
            counts[frame.f_code.co_filename, frame.f_lineno] += 1
        return count_line

    def enter(frame, *_):
        return count_line if frame.f_code.co_filename.startswith(_PACKAGE) else None

    earlier = sys.gettrace()
    sys.settrace(enter)
    try:
        action()
    finally:
        sys.settrace(earlier)
    return counts


def superlinear_lines(small, large, growth, fewest):
    """List the lines that ran over `fewest` times, and grew half as much again as the input."""
    return {
        f"{Path(file).relative_to(_PACKAGE)}:{line}": (small[file, line], count)
        for (file, line), count in large.items()
        if count > fewest and count > 1.5 * growth * small[file, line]
    }
