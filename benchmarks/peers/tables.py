"""From the contests' results to the summary, the tables and the plot."""

from statistics import geometric_mean, median

import numpy as np

from benchmarks.peers.contest import (
    ALLOWED,
    DEFAULT,
    FLOAT,
    LAST,
    LOOSE,
    OURS,
    SMALLEST,
    TIGHT,
    UNSEARCHED,
)
from benchmarks.peers.quantizers import CONTROL, QUANTIZERS
from benchmarks.peers.workloads import WORKLOADS

_RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "litert": "LiteRT"}


def holds(entry, threshold=1):
    return "milliseconds" in entry and entry["drop"] - entry["error"] <= threshold + 1e-9


def is_quantized(entry):
    """A tool may hand the float model back, which has no noise to compare."""
    return "size" in entry and entry["sqnr"] < 100


def ratios(entry, other):
    """How many times as fast `entry` is, round by round."""
    return np.divide(other["milliseconds"], entry["milliseconds"])


def fastest(entries, tools, threshold=1):
    holding = [tool for tool in tools if tool in entries and holds(entries[tool], threshold)]
    return max(holding, key=lambda t: median(ratios(entries[t], entries[FLOAT])), default=None)


def standing(contest):
    """Our figures against the peers', with None where there is nothing to compare."""
    entries = contest["entries"]
    peers = [tool for tool in QUANTIZERS if tool in entries and tool != CONTROL]
    floats = [FLOAT, DEFAULT]
    # Like a peer's, our model earns nothing unless it holds.
    counts = holds(entries[OURS])
    ours = entries[OURS if counts else fastest(entries, floats)]
    rival = fastest(entries, [*peers, *floats])
    integer = fastest(entries, [tool for tool in peers if is_quantized(entries[tool])])
    static = [tool for tool in peers if "dynamic" not in tool and holds(entries[tool])]
    found = {"rival": rival, "rounds": ratios(ours, entries[rival])}
    found["speed"] = median(found["rounds"])
    if counts and integer and max(ratios(ours, entries[integer])) >= 1:
        found["sqnr"] = ours["sqnr"] - entries[integer]["sqnr"]
    if static and "milliseconds" in entries[UNSEARCHED]:
        for key in ("seconds", "memory"):
            found[key] = entries[UNSEARCHED][key] / min(entries[tool][key] for tool in static)
        if not WORKLOADS[contest["workload"]].transformer:
            found["convolutional memory"] = found["memory"]
    if holds(entries[UNSEARCHED]):
        found["unsearched"] = median(ratios(ours, entries[UNSEARCHED]))
    if LAST in entries:
        found["last seconds"] = entries[OURS]["seconds"] / entries[LAST]["seconds"]
        found["last memory"] = entries[OURS]["memory"] / entries[LAST]["memory"]
    sizes = [entries[tool]["size"] for tool in peers if "size" in entries[tool]]
    if sizes and holds(entries.get(SMALLEST, {})):
        found["size"] = entries[SMALLEST]["size"] / min(sizes)
    if CONTROL in entries and "failure" not in entries[CONTROL]:
        for key in ("seconds", "memory"):
            found[f"search {key}"] = entries[TIGHT][key] / entries[CONTROL][key]
    return found


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _title(contest):
    return f"{contest['workload']}, {_RUNTIMES[contest['runtime']]}"


_FIGURES = {
    "speed": "Speed ÷ the rival's",
    "unsearched": "Speed ÷ that of `--no-search`, where its model holds",
    "sqnr": "SQNR over the fastest INT8 peer, dB",
    "last seconds": "Search time ÷ the last release's",
    "last memory": "Search memory ÷ the last release's",
    "search seconds": "Search time ÷ NNCF's accuracy control",
    "search memory": "Search memory ÷ NNCF's accuracy control",
    "seconds": "`--no-search` time ÷ the quickest static peer's",
    "convolutional memory": "`--no-search` memory ÷ the leanest static peer's, no transformers",
    "size": "File size for `--objective size` ÷ the smallest peer's",
}


def _over(standings, key):
    values = [each[key] for each in standings if key in each]
    if not values:
        return "not measured"
    middle, form = (median, "{:+.1f}") if key == "sqnr" else (geometric_mean, "{:.2f}")
    low, high = (form.format(pick(values)) for pick in (min, max))
    return form.format(middle(values)) + (f" ({low} to {high})" if len(values) > 1 else "")


def summary(contests):
    parts = {
        title: [each for each in contests if WORKLOADS[each["workload"]].untuned == untuned]
        for title, untuned in (("tuned on", False), ("never tuned on", True))
    }
    standings = [list(map(standing, each)) for each in parts.values()]
    rows = [[words, *(_over(each, key) for each in standings)] for key, words in _FIGURES.items()]
    written = [[e for c in part if "size" in (e := c["entries"][OURS])] for part in parts.values()]
    rows.append(
        ["Written models that hold", *(f"{sum(map(holds, e))} of {len(e)}" for e in written)]
    )
    return _table(
        ["figure", *(f"{title}, {len(each)} pairs" for title, each in parts.items())], rows
    )


def standings(contests):
    rows = []
    for contest in contests:
        found, ours = standing(contest), contest["entries"][OURS]
        misses = "milliseconds" in ours and not holds(ours)
        speed = f"{found['speed']:.2f} ({min(found['rounds']):.2f} to {max(found['rounds']):.2f})"
        keys = ("unsearched", "last seconds", "seconds", "memory")
        forms = {"sqnr": "{:+.1f}", **dict.fromkeys(keys, "{:.2f}")}
        rows.append(
            [
                _title(contest) + " †" * WORKLOADS[contest["workload"]].untuned,
                "VNNI" if contest["vnni"] else "AVX2",
                f"{contest['given']} / {contest['scored']}",
                ours.get("verdict", "failed") + (", does not hold" if misses else ""),
                found["rival"],
                speed,
                *(form.format(found[key]) if key in found else "" for key, form in forms.items()),
            ]
        )
    header = ["workload", "CPU", "rows given / scored", "verdict", "rival", "speed", "SQNR"]
    return _table([*header, "÷ unsearched", "search time", "time", "memory"], rows)


def spending(contests):
    """Speed over the rival's, with and without --allow."""
    rows, speeds = [], {1: [], 3: []}
    for contest in contests:
        entries = contest["entries"]
        others = [tool for tool in entries if not tool.startswith(OURS)]
        title = _title(contest) + " †" * WORKLOADS[contest["workload"]].untuned
        for threshold, ending in ((1, ""), (3, LOOSE)):
            rival = fastest(entries, others, threshold)
            whole, allowed = entries[OURS], entries[ALLOWED + ending]
            counted = (
                fastest(entries, [each], threshold) or fastest(entries, [FLOAT, DEFAULT])
                for each in (OURS, ALLOWED + ending)
            )
            speeds[threshold].append([median(ratios(entries[e], entries[rival])) for e in counted])
            figures = (f"{each:.2f}" for each in speeds[threshold][-1])
            seconds = f"{allowed['seconds'] / whole['seconds']:.1f}" * (not ending)
            rows.append([title, threshold, rival, *figures, _drop(allowed, threshold), seconds])
            title = ""
    for threshold, pairs in speeds.items():
        means = (f"{geometric_mean(each):.2f}" for each in zip(*pairs, strict=True))
        rows.append(["geometric mean", threshold, "", *means, "", ""])
    header = ["workload", "points", "rival", "speed without", "with `--allow all`", "its drop"]
    return _table([*header, "its search time"], rows)


def _drop(entry, threshold):
    if "milliseconds" not in entry:
        return entry.get("verdict", "failed")
    return f"{entry['drop']:.1f} ± {entry['error']:.1f}" + ("" if holds(entry, threshold) else " ✗")


def details(contests):
    rows = []
    for contest in contests:
        entries = contest["entries"]
        title = f"**{_title(contest)}** ({contest['float_score']:.1f})"
        for tool, entry in entries.items():
            if tool != FLOAT:
                rows.append([title, tool, *_cells(entry, entries[FLOAT])])
                title = ""
    header = ["workload (float score)", "tool", "speed-up", "drop", "SQNR, dB", "file, MB"]
    return _table([*header, "seconds", "memory, GB"], rows)


def _cells(entry, reference):
    cost = [f"{entry['seconds']:.0f}", f"{entry['memory'] / 1e9:.2f}"] if "seconds" in entry else []
    if "milliseconds" not in entry:
        return [entry.get("verdict", "failed"), "", "", "", *cost]
    drop = _drop(entry, 3 if entry.get("threshold") == 3 else 1)
    size = f"{entry['size'] / 1e6:.3g}" if "size" in entry else ""
    speed = f"{median(ratios(entry, reference)):.2f}"
    return [speed, drop, f"{entry['sqnr']:.1f}", size, *(cost or ["", ""])]


def markdown(contests):
    return "\n\n".join(each(contests) for each in (summary, standings, details)) + "\n"


def _name_points(axes, points):
    for name, (speed, sqnr) in points.items():
        crowded = any(0 < x - speed < 0.5 and abs(y - sqnr) < 1 for x, y in points.values())
        offset, side = ((-4, 4), "right") if crowded else ((4, 4), "left")
        axes.annotate(name, (speed, sqnr), offset, textcoords="offset points", size=7, ha=side)


def plot(contests, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    styles = {"ORT": ("s", "#e69f00"), "NNCF": ("^", "#009e73"), "ai-edge": ("D", "#cc79a7")}
    for axes, (runtime, title) in zip(figure.subplots(1, 3), _RUNTIMES.items(), strict=True):
        labelled, ours = set(), {}
        for contest in (each for each in contests if each["runtime"] == runtime):
            entries = contest["entries"]
            points = {
                tool: (median(ratios(entry, entries[FLOAT])), entry["sqnr"])
                for tool, entry in entries.items()
                if is_quantized(entry) and (tool == OURS or tool in QUANTIZERS) and tool != CONTROL
            }
            if OURS in points:
                ours[contest["workload"]] = points[OURS]
                if rival := fastest(entries, points.keys() - {OURS}):
                    line = zip(points[OURS], points[rival], strict=True)
                    axes.plot(*line, color="0.75", linewidth=0.8, zorder=0)
            for tool, point in points.items():
                family = tool.split()[0]
                marker, colour = styles.get(family, ("o", "#0072b2"))
                face = colour if holds(entries[tool]) else "none"
                label = None if family in labelled or face == "none" else family
                labelled.add(label)
                axes.scatter(*point, 30, marker=marker, fc=face, ec=colour, label=label)
        _name_points(axes, ours)
        axes.axvline(1, color="0.5", linestyle=":")
        axes.margins(x=0.25)
        axes.set(title=title, xlabel="speed ÷ f32", ylabel="output SQNR, dB")
        if labelled - {None}:
            axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)
