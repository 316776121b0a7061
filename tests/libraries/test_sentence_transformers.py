"""A sentence-transformers folder goes in and comes out, and that library is the judge."""

import os
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.stats import spearmanr

import narrowgauge
from tests.conftest import OPTIMUM
from tests.generative.support import SMALLEST, prose

WORDS = prose()
TEXTS = [prose(4 + seed % 14, seed) for seed in range(1, 121)]
PAIRS = [[first, second] for first, second in zip(TEXTS[::2], TEXTS[1::2], strict=True)]


def parquet(path, **columns):
    pq.write_table(pa.table(columns), path)
    return path


def cosines(first, second):
    return (np.array(first) * second).sum(axis=1)


@pytest.mark.parametrize(("pooling", "backend"), [("mean", "onnx"), ("cls", "openvino")])
def test_the_embedding_that_the_library_gives_is_guarded(optimum, tmp_path, pooling, backend):
    model, output = tmp_path / "model", tmp_path / "fast"
    optimum("save_embedder", model, WORDS, pooling, backend)
    corpus = parquet(tmp_path / "corpus.parquet", text=TEXTS)

    result = narrowgauge.calibrate(model, corpus, output=output, threshold=3, **SMALLEST)

    assert result.verdict in ("met", "inconclusive")
    assert result.output.parent == output / backend
    before, after = (optimum("embed", folder, TEXTS, backend) for folder in (model, output))
    compared = narrowgauge.compare(model, output, corpus, metric="cosine")
    drop = 100 * (1 - cosines(before, after).mean())
    assert drop > 0
    assert compared.metrics[0].drop == pytest.approx(drop, rel=0.2)


def test_pairs_are_scored_as_the_library_scores_them(optimum, tmp_path):
    optimum("save_embedder", model := tmp_path / "model", WORDS, "max", "onnx")
    first, second = map(list, zip(*PAIRS, strict=True))
    similarity = cosines(*(optimum("embed", model, side, "onnx") for side in (first, second)))
    pairs = parquet(tmp_path / "pairs.parquet", sentence1=first, sentence2=second, score=similarity)

    assert narrowgauge.evaluate(model, pairs).metrics["spearman"] == pytest.approx(100, abs=0.05)


def test_a_cross_encoder_loads_again(optimum, tmp_path):
    optimum("save_reranker", model := tmp_path / "model", WORDS)
    first, second = zip(*PAIRS, strict=True)
    pairs = parquet(tmp_path / "pairs.parquet", query=first, passage=second)

    result = narrowgauge.calibrate(model, pairs, output=tmp_path / "fast", threshold=5, **SMALLEST)

    assert result.metrics[0].name == "rank-correlation"
    before, after = (optimum("rerank", folder, PAIRS) for folder in (model, tmp_path / "fast"))
    assert 0.9 < spearmanr(before, after).statistic <= 1
    assert before != after


def test_a_checkpoint_is_exported_with_all_its_modules(optimum, tmp_path, monkeypatch):
    model, output, programs = tmp_path / "model", tmp_path / "fast", tmp_path / "bin"
    optimum("save_embedder", model, WORDS, "mean", "torch")
    programs.mkdir()
    for name in ("python", "optimum-cli"):  # an environment that has the exporter
        (programs / name).write_text(
            f'#!/bin/sh\nPYTHONPATH={OPTIMUM} exec {sys.executable} "$@"\n'
        )
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    files = sorted(model.rglob("*"))

    narrowgauge.calibrate(model, TEXTS, output=output, search=False)

    assert sorted(model.rglob("*")) == files
    before, after = optimum("embed", model, TEXTS, "torch"), optimum("embed", output, TEXTS, "onnx")
    assert cosines(before, after).min() > 0.97
