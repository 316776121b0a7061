"""Every way in which a command can end, as one message and an exit status."""

import _thread
import atexit
import errno
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from narrowgauge import __version__
from narrowgauge.cli import BAD_INPUT, INTERRUPTED, OUR_FAULT
from narrowgauge.errors import InternalError, NarrowgaugeError
from narrowgauge.files import NO_ROOM
from narrowgauge.terminal import printable

_DEBUG = "NARROWGAUGE_DEBUG"
_REFUSED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP, errno.EMFILE)

_ctrl_c = threading.Event()


def explain(error: BaseException) -> int:
    """Say on stderr what went wrong, and give the exit status for it."""
    if os.environ.get(_DEBUG):
        traceback.print_exception(error)
    # A library that is interrupted, above all while it is imported, may raise anything.
    if isinstance(error, KeyboardInterrupt) or _ctrl_c.is_set():
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    message = _for_the_user(error)
    print("Error:", printable(message or _our_fault(error), keep="\n"), file=sys.stderr)
    return BAD_INPUT if message else OUR_FAULT


def _for_the_user(error: BaseException) -> str | None:
    """Return the message for an error that the user can fix, or None for any other."""
    if isinstance(error, NarrowgaugeError) and not isinstance(error, InternalError):
        return str(error)
    code = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or code == errno.ENOMEM:
        detail = f" ({error})" if str(error) else ""
        return f"Out of memory{detail}. Use a smaller shape or batch, or free some memory."
    if isinstance(error, OSError) and code in (*NO_ROOM, *_REFUSED):
        place = f": {error.filename}" if error.filename else ""
        fix = "Free some space, or set TMPDIR" if code in NO_ROOM else "Check the path and access"
        return f"{error.strerror}{place}. {fix}."
    return None


def _our_fault(error: BaseException) -> str:
    """Return the message for a fault of ours, with its place in the code."""
    what = str(error) if isinstance(error, InternalError) else f"{type(error).__name__}: {error}"
    package = Path(__file__).parents[1]
    places = [
        f", at {Path(frame.filename).relative_to(package).as_posix()}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_relative_to(package)
    ]
    return (
        f"{what.rstrip('.: ')}.\n"
        f"This is a fault in narrowgauge {__version__}{''.join(places[-1:])}. "
        f"Please report it, with the traceback that {_DEBUG}=1 prints."
    )


@contextmanager
def noting_ctrl_c() -> Iterator[None]:
    """Record Ctrl-C and raise KeyboardInterrupt as usual, so that it cannot pass for a fault."""

    def interrupt(*_: object) -> None:
        _ctrl_c.set()
        raise KeyboardInterrupt

    def unraisable(lost: "sys.UnraisableHookArgs") -> None:
        if lost.exc_type is KeyboardInterrupt:  # it came during a finalizer, so it is sent again
            threading.Timer(0.05, _thread.interrupt_main).start()
        else:
            hook(lost)

    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_usual or threading.current_thread() is not threading.main_thread():
        yield  # a shell's background job ignores it, and must go on doing so
        return
    hook, sys.unraisablehook = sys.unraisablehook, unraisable
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)  # the status is settled
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = hook
        _ctrl_c.clear()
