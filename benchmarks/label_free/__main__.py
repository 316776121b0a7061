"""Prints the table in docs/benchmarks.md:  python -m benchmarks.label_free [MODEL ...]

Exits with 1 if a default passes a model that lost over three times the threshold of 1.
"""

import sys
import tempfile
from pathlib import Path

import narrowgauge
from benchmarks.label_free.models import load, round_weights
from benchmarks.label_free.tasks import TASKS

BITS = (8, 6, 4)


def row(name):
    task = TASKS[name]()
    ports, run = load(task.model)
    before, cells, is_wrong = task.score(run), [], False
    data = [dict(zip(ports, arrays, strict=False)) for arrays in task.samples]
    for bits in BITS:
        with tempfile.TemporaryDirectory() as folder:
            rounded = Path(folder) / task.model.name
            round_weights(task.model, rounded, bits)
            own = task.drop(before, task.score(load(rounded)[1]))
            found = narrowgauge.compare(task.model, rounded, data, batch_size=1, layer_samples=1)
        failed = [each for each in found.metrics if each.drop > each.threshold]
        main, others = found.metrics[0], [e for e in failed if e is not found.metrics[0]]
        mark = " ✗" if main in failed else " ✗*" if others else ""
        cells.append(f"{main.drop:.1f}{mark} / {own:.1f}")
        is_wrong |= own > 3 and not failed
        print(bits, *(f"{e.name} {e.drop:.2f}" for e in found.metrics), sep=", ", file=sys.stderr)
    guard = f"`{main.name.split()[0]}`, {main.threshold:g}"
    print("|", " | ".join([name, guard, f"{task.metric} ({before:.1f})", *cells]), "|", flush=True)
    return is_wrong


if __name__ == "__main__":
    heading = [
        "model",
        "default, threshold",
        "the task's own (float)",
        *(f"{n} bits" for n in BITS),
    ]
    print("|", " | ".join(heading), "|\n|" + " --- |" * len(heading))
    sys.exit(any([row(name) for name in sys.argv[1:] or TASKS]))  # noqa: C419 - every row is wanted
