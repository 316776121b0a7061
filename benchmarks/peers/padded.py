"""DistilBERT on batches of 16 real sentences, each padded to its longest, beside the peers."""

import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import narrowgauge
from benchmarks.peers import bare
from benchmarks.peers.workloads import ROOT, WORKLOADS

BATCH, BATCHES = 16, 6
WORKLOAD = WORKLOADS["DistilBERT"]
RIVALS = {"onnxruntime": "ort-dynamic-with-tables", "openvino": "nncf"}
"""As a run of the peers has left them."""


def batch_of(rows):
    runs = (WORKLOAD.read(row)[0][0] for row in rows)
    ids, mask = map(np.concatenate, zip(*runs, strict=True))
    return [np.ascontiguousarray(each[:, : mask.sum(axis=1).max()]) for each in (ids, mask)]


def seconds_of(model, batches):
    model(batches[0])
    start = time.perf_counter()
    for each in batches:
        model(each)
    return time.perf_counter() - start


def race(runtime, scratch):
    (given, scored), suffix = WORKLOAD.halves(), bare.SUFFIXES[runtime]
    _, data, _, tokenizer, *_ = WORKLOAD.for_narrowgauge(given[:500], scratch)
    result = narrowgauge.calibrate(
        WORKLOAD.model,
        data,
        tokenizer=tokenizer,
        batch_size=BATCH,
        threads=bare.THREADS[runtime],
        output=scratch / f"model{suffix}",
    )
    peer = ROOT / ".cache/peers" / f"distilbert-{runtime}" / RIVALS[runtime] / f"model{suffix}"
    paths = {"float": WORKLOAD.model, "peer": peer, "ours": result.output or WORKLOAD.model}
    batches = [batch_of(scored[at : at + BATCH]) for at in range(0, len(scored), BATCH)]
    rounds = [
        {name: seconds_of(bare.load(runtime, e), batches[:BATCHES]) for name, e in paths.items()}
        for _ in range(bare.ROUNDS)
    ]
    print(runtime, result.verdict, result.recipe, *result.notes, sep="\n  ")
    for name in ("float", "peer"):
        gains = [each[name] / each["ours"] for each in rounds]
        print(f"  speed ÷ {name}: {median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})")
    ours, labels = bare.load(runtime, paths["ours"]), [int(row[1]) for row in scored]
    answers = np.concatenate([ours(each).argmax(axis=1) for each in batches])
    print(f"  accuracy: {100 * np.mean(answers == labels):.1f}")


if __name__ == "__main__":
    for each in RIVALS:
        with tempfile.TemporaryDirectory() as folder:
            race(each, Path(folder))
