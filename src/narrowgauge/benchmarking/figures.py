"""A benchmark's figures, in the form in which they are reported."""

from collections import Counter
from collections.abc import Sequence

from narrowgauge.measure.timing import Ratio, Timing
from narrowgauge.report.benchmark import Latency, Speedup
from narrowgauge.runtimes.contract import Kernel

_NOTABLE_SHARE = 0.05


def precision_of(kernels: Sequence[Kernel]) -> str:
    """Name the types that take a notable share of the time, leaving out shape arithmetic."""
    times: Counter[str] = Counter()
    for kernel in kernels:
        if kernel.layers and kernel.precision not in ("int32", "int64", "bool"):
            times[kernel.precision] += 1 + round(kernel.milliseconds * 1e6)
    floor = _NOTABLE_SHARE * times.total()
    notable = [name for name, time in times.most_common() if time >= floor]
    return "+".join(notable) or next((first.precision for first in kernels), "unknown")


def latency_of(timing: Timing, percentile: float | None) -> Latency:
    """Return the reported latencies, with the `percentile` that the user asked for."""
    return Latency(
        median=timing.median_ms,
        mean=timing.mean_ms,
        p90=timing.percentile(90),
        p99=timing.percentile(99),
        min=min(timing.runs),
        max=max(timing.runs),
        percentiles={f"{percentile:g}": timing.percentile(percentile)} if percentile else {},
    )


def speedup_of(ratio: Ratio) -> Speedup:
    """Return the ratio as it is reported, with its verdict in words."""
    return Speedup(
        value=ratio.value,
        low=ratio.low,
        high=ratio.high,
        verdict="faster" if ratio.faster else "slower" if ratio.slower else "no clear difference",
    )
