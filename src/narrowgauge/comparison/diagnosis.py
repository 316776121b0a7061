"""Turns the table of layers into a few sentences on what went wrong."""

from collections import Counter
from collections.abc import Iterator, Sequence

from narrowgauge.comparison.layer_study import LayerStudy
from narrowgauge.comparison.tally import BROKEN
from narrowgauge.comparison.times import conversion_ms
from narrowgauge.report.layers import ComparedLayer, Finding, by_own_error
from narrowgauge.report.quantities import short

_SERIOUS = 20.0
"""Rounding to well-chosen 8 bits seldom gives a layer this much own error, in percent."""
_STANDS_OUT = 3.0
_CLIPS = 0.01
_FAR_TOO_WIDE = 8.0
_MOSTLY_ZEROED = 0.5
_NOTABLE_TIME = 0.15
_MASKED = 1e4


def _culprits(ranked: list[ComparedLayer]) -> list[ComparedLayer]:
    """Return the layers, worst first, whose own error is serious or far above the others'."""
    errors = [layer.own_error or 0 for layer in ranked]
    if len(errors) > 1 and errors[0] > _STANDS_OUT * max(errors[1], 1.0):
        return ranked[:1]
    return [layer for layer in ranked if (layer.own_error or 0) >= max(_SERIOUS, errors[0] / 2)]


def accuracy_findings(layers: Sequence[ComparedLayer], lost: bool) -> list[Finding]:
    """Return at most two findings on where the error arises. `lost` means the drop is too large."""
    ranked = by_own_error(layers)
    if not ranked:
        return []
    worst, guilty = ranked[0], _culprits(ranked)
    if not worst.own_error:
        return [Finding(kind="sound", text="Every matched layer gives the float model's values.")]
    if not guilty or (not lost and worst.own_error < _SERIOUS):
        most = f"The greatest own error is {worst.own_error:.2g}%, in {_title(worst)}."
        if not lost and (layers[-1].accumulated_error or 0) < _SERIOUS:
            return [Finding(kind="sound", text=f"No layer does serious harm. {most}")]
        text = f"No single layer is to blame: small errors add up. {most}"
        return [Finding(kind="spread-error", text=text, layers=_names(ranked[:3]))]
    groups: dict[str, list[ComparedLayer]] = {}
    for layer in guilty:
        groups.setdefault(_fault(layer).kind, []).append(layer)
    return [_for_all(group) for group in groups.values()][:2]


def _for_all(group: Sequence[ComparedLayer]) -> Finding:
    """Word one finding for layers that all have the same kind of fault."""
    first = _fault(group[0])
    more = f" The same holds for {_counted(group[1:], 'more ')}." if len(group) > 1 else ""
    return Finding(kind=first.kind, text=first.text + more, layers=_names(group))


def _fault(layer: ComparedLayer) -> Finding:
    """Say what is wrong with one layer: NaN, too coarse a range, clipping, or its weights."""
    if layer.own_error == BROKEN:
        return Finding(kind="not-finite", text=f"{_title(layer)} gives NaN or infinity.")
    opening = f"{_title(layer)} adds an error of {layer.own_error:.3g}% by itself"
    if layer.range is None or layer.seen is None:
        return Finding(kind="layer-error", text=f"{opening}, in its weights or rounded inputs.")
    held, seen = (f"{low:.3g} to {high:.3g}" for low, high in (layer.range, layer.seen))
    width, needed = layer.range[1] - layer.range[0], layer.seen[1] - layer.seen[0]
    if width > _FAR_TOO_WIDE * needed or (layer.zeroed or 0) > _MOSTLY_ZEROED:
        text = (
            f"{opening}. Its range, {held}, is so wide that {layer.zeroed or 0:.0%} of its values"
        )
        if (
            layer.range[0] < -_MASKED * max(needed, 1)
            or layer.range[0] < -_MASKED / 2 < layer.seen[0]
        ):
            cause = (
                "The range was stretched by a mask's huge negative value, which must stay float."
            )
        elif width > _FAR_TOO_WIDE * needed:
            cause = "Its scale is far too large."
        else:
            cause = "A few outliers set the scale for all the rest."
        return Finding(kind="coarse-range", text=f"{text}, from {seen}, round to zero. {cause}")
    if (layer.clipped or 0) > _CLIPS:
        text = f"{opening}. It clips {layer.clipped:.1%} of its values"
        return Finding(kind="clipping", text=f"{text}: they span {seen}, but its range is {held}.")
    return Finding(
        kind="layer-error",
        text=f"{opening}. Its range fits its values, so look at its weights' scales and its bias.",
    )


def speed_findings(study: LayerStudy, faster: bool) -> Iterator[Finding]:
    """Say where the time went: to fallbacks, to conversions, or to layers that became slower."""
    total = sum(kernel.milliseconds for kernel in study.kernels)
    if not total:
        return
    fallen = [layer for layer in study.layers if layer.fell_back]
    fallen.sort(key=lambda row: -(row.ms or 0))
    spent, converting = (
        sum(row.ms or 0 for row in fallen),
        conversion_ms(study.kernels),
    )
    falls_back = spent > _NOTABLE_TIME * total
    if falls_back:
        before = sum(row.float_ms or 0 for row in fallen)
        text = (
            f"The file marks {_counted(fallen)} as INT8, but the runtime executes them in float, "
            f"between conversions. They take {spent:.3g} ms, against {before:.3g} ms in the float "
            f"model.{study.obstacle}"
        )
        yield Finding(kind="float-fallback", text=text, layers=_names(fallen))
    extra = converting - conversion_ms(study.float_kernels)
    converts = extra > _NOTABLE_TIME * total and (falls_back or not faster)
    if converts:
        count = sum(not kernel.layers for kernel in study.kernels)
        share = f"{converting:.3g} ms, {converting / total:.0%} of the time"
        yield Finding(
            kind="conversions", text=f"{count} conversions of type or layout take {share}."
        )
    slower = sorted(
        study.layers,
        key=lambda row: (row.float_ms or 0) - (row.ms or 0),
    )[:3]
    slower = [row for row in slower if (row.ms or 0) - (row.float_ms or 0) > total / 50]
    if slower and not (faster or falls_back or converts):
        times = (f"{short(row.name)} ({row.float_ms or 0:.3g} → {row.ms:.3g} ms)" for row in slower)
        text = f"Most time is lost in {', '.join(times)}."
        yield Finding(kind="slow-layers", text=text, layers=_names(slower))


def _title(layer: ComparedLayer) -> str:
    return f"{short(layer.name)} ({layer.type})"


def _names(layers: Sequence[ComparedLayer]) -> tuple[str, ...]:
    return tuple(layer.name for layer in layers)


def _counted(layers: Sequence[ComparedLayer], more: str = "") -> str:
    common = Counter(layer.type for layer in layers).most_common()
    types = ", ".join(f"{count} {name}" for name, count in common[:3]) + (
        ", …" if len(common) > 3 else ""
    )
    return f"{len(layers)} {more}layer{'s' if len(layers) > 1 else ''} ({types})"
