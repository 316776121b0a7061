"""Numbers and names as people read them. What was not measured is a dash."""

from narrowgauge.results.calibrate import CalibrationResult, MetricOutcome

DASH = "–"

_LONGEST_NAME = 64


def short(name: str) -> str:
    """TFLite joins the names of all that it fuses into a layer."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half + 8]}…{name[-half + 9 :]}"


def number(value: float | None) -> str:
    """Three significant digits, without an exponent for ordinary sizes."""
    if value is None:
        return DASH
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def score(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:.4g}" if 0 < abs(value) < 1 else f"{value:.2f}"


def score_label(name: str) -> str:
    """What a metric's scores are. One that is named for its drop scores something else."""
    return name.replace("expected-drop", "expected accuracy")


def scores(metric: MetricOutcome) -> str:
    """The float model's score, and the other's."""
    return f"{score(metric.float_score)} → {score(metric.score)}"


def unit(metric: MetricOutcome) -> str:
    return " points" if metric.unit == "points" else "%"


def drop(metric: MetricOutcome) -> str:
    """A score that is better when lower, such as an error, does not drop when it worsens."""
    moved = 0 if metric.score is None else metric.score - metric.float_score
    word = "rise" if moved * metric.drop > 0 else "drop"
    return f"{word} {metric.drop:.2f}{unit(metric)}, 95% bound {metric.drop_bound:.2f}"


def percent(value: float | None) -> str:
    if value is None:
        return DASH
    return "<0.01%" if 0 < value < 0.01 else f"{value:.{2 if 0 < value < 1 else 1}f}%"


def share(value: float | None) -> str:
    return percent(None if value is None else 100 * value)


def integer_work(result: CalibrationResult) -> tuple[str, str]:
    """The share of the work that is in integers, and how it is known."""
    is_whole = all(each.work_is_whole for each in result.layers) or not result.integer_share
    executed = any(each.executed for each in result.layers)
    figure = f"{'' if is_whole else 'at most '}{result.integer_share or 0:.1%}"
    return figure, "as executed" if executed else "as planned"


def milliseconds(value: float | None) -> str:
    return DASH if value is None else f"{value:.{3 if value < 1 else 2 if value < 100 else 0}f}"


def count(value: int | None) -> str:
    if value is None:
        return DASH
    for size, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.1f} {prefix}"
    return str(value)


def size(value: int | None) -> str:
    return DASH if value is None else f"{value} B" if value < 1000 else f"{count(value)}B"
