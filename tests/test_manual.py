"""The commands of the README and of the task pages, run as they stand."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import narrowgauge
from tests.calibrate.support import kernel, write
from tests.support import toy_decoder
from tests.support.command import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BRIGHTEST_COLOUR = """net (float[N, 3, 16, 16] x) => (float[N, 3] y) {
    a = Conv (x, spread)  b = Relu (a)  c = Conv (b, gather)
    d = GlobalAveragePool (c)  y = Flatten (d) }"""


MOOD = """net (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, 2] logits) {
    a = Gather (table, input_ids)  m = Cast <to = 1> (attention_mask)  n = Unsqueeze (m, last)
    b = Mul (a, n)  c = ReduceSum <keepdims = 0> (b, one)  d = MatMul (c, w)
    logits = MatMul (d, v) }"""


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_commands(page, folder):
    """Run a page's commands in order, and return what each printed."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    printed = []
    for program, *arguments in map(shlex.split, lines):
        done = run(*arguments, cwd=folder)
        float_was_faster = done.stdout.startswith("keep-float") and "size" not in arguments
        assert program == "narrowgauge"
        assert done.returncode == int(float_was_faster), done.stdout + done.stderr
        printed.append(done.stdout)
    return printed


@pytest.fixture
def folder(tmp_path):
    half = kernel(256, 3, 3, 3)
    spread = np.concatenate([half, -half])
    gather = 20 * spread.sum(axis=(2, 3), keepdims=True).transpose(1, 0, 2, 3) / 256
    write(tmp_path, BRIGHTEST_COLOUR, {"spread": spread, "gather": gather})
    (tmp_path / "photos").mkdir()
    random, labels = np.random.default_rng(0), []
    for number in range(60):
        pixels = random.integers(0, 100, (24, 24, 3), np.uint8)
        pixels[..., number % 3] += 150
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number}.png")
        labels.append(f"{number}.png {number % 3}")
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    return tmp_path


def test_the_readme(folder):
    assert len(run_commands("README.md", folder)) == 5
    assert narrowgauge.load(folder / "stem.onnx").operators[-1].type == "Relu"


def test_the_image_classifier_page(folder):
    score, *_ = run_commands("docs/image-classifier.md", folder)
    assert "top1  100" in score
    assert all((folder / name).exists() for name in ("small.onnx", "small.html"))


def test_the_text_model_page(tmp_path):
    model = toy_decoder.write_decoder(tmp_path / "sst2")  # for its tokenizer
    table = kernel(64, 64)
    table[:, 0] = np.where(np.arange(64) < 32, -1, 1)
    to_logits = np.zeros((64, 2), np.float32)
    to_logits[0] = -1, 1
    weights = {"table": table, "w": np.eye(64, dtype=np.float32), "v": to_logits}
    write(model, MOOD, weights | {"one": np.array([1]), "last": np.array([2])})
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {0: "NO", 1: "YES"}}
    (model / "config.json").write_text(json.dumps(config))
    moods = {"NO": slice(1, 32), "YES": slice(32, None)}
    rows = [f"{toy_decoder.prose(9, n, moods[mood])},{mood}" for n in range(60) for mood in moods]
    (tmp_path / "reviews.csv").write_text("\n".join(["text,label", *rows]))
    score, verdict = run_commands("docs/text-model.md", tmp_path)
    assert "top1  100" in score
    assert (tmp_path / "sst2-fast/tokenizer.json").exists() != verdict.startswith("keep-float")


def test_the_language_model_page(tmp_path):
    # It is wide enough that integers are several times faster, on any machine.
    toy_decoder.write_decoder(tmp_path / "smollm2", width=1024)
    for seed, name in enumerate(("text.txt", "other.txt")):
        (tmp_path / name).write_text(toy_decoder.prose(4000, seed))
    _, compared, timed = run_commands("docs/language-model.md", tmp_path)
    assert "perplexity" in compared
    assert "smollm2-fast" in timed


def test_the_python_page(folder):
    (code,) = blocks("docs/python.md", "python")
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True)
    assert printed.split()[0] in ("met", "inconclusive", "keep-float")


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
