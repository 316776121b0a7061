"""What the timer calls. It is made, and called, on the machine that holds the sessions."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle

from narrowgauge.graph.tensor import Array
from narrowgauge.measure.timing import TimedCall
from narrowgauge.runtimes.contract import Session, to_time


def runner_for(session: Session, feeds: Sequence[Mapping[str, Array]]) -> TimedCall:
    """Return a call that runs the next of the feeds each time."""
    run = to_time(session)
    if len(feeds) == 1:
        return partial(run, feeds[0])
    upcoming = cycle(feeds)
    return lambda: run(next(upcoming))


def runner_of_all(session: Session, feeds: Sequence[Mapping[str, Array]]) -> TimedCall:
    """Return a runner whose every call runs all the feeds, so that its time is their sum."""
    run = to_time(session)

    def run_all() -> None:
        for feed in feeds:
            run(feed)

    return run_all


def requests_for(
    session: Session, feeds: Sequence[Mapping[str, Array]], count: int
) -> list[TimedCall]:
    """Return one call for each request. They may all be made at once."""
    sessions = [session, *(session.fork() for _ in range(count - 1))]
    return [runner_for(own, feeds) for own in sessions]
