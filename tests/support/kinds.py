"""A model file and a generative folder behind one face, so that one test body serves both."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import narrowgauge
from tests.calibrate.support import kernel, normal
from tests.support import toy_decoder
from tests.support.tiny_models import onnx_model

_TWO_LAYERS = """g (float[1,64] x) => (float[1,64] y) {
    h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v) }"""


@dataclass(frozen=True)
class Subject:
    model: Path
    data: Path
    output: Path
    options: dict

    @property
    def plan(self):
        return self.output.with_name("out.plan.json")

    @property
    def written_model(self):
        return self.output / "model.onnx" if self.model.is_dir() else self.output

    @property
    def flags(self):
        pairs = {**self.options, "data": self.data, "output": self.output}.items()
        return [str(word) for key, value in pairs for word in (f"--{key.replace('_', '-')}", value)]

    def calibrate(self, **options):
        usual = {"output": self.output, "isolate": False, **self.options}
        return narrowgauge.calibrate(self.model, options.pop("data", self.data), **usual | options)


def subject_of(kind, folder, seed=0):
    """Models of different seeds share their data and their output."""
    if kind == "folder":
        (folder / "text.txt").write_text(toy_decoder.prose(6000))
        model = toy_decoder.write_decoder(folder / f"float{seed}", seed)
        return Subject(model, folder / "text.txt", folder / "out", toy_decoder.SHORT)
    np.save(folder / "data.npy", normal(200, 64))
    weights = {"w": kernel(64, 64, seed=seed), "v": kernel(64, 64, seed=seed + 100)}
    onnx.save(onnx_model(_TWO_LAYERS, weights), model := folder / f"float{seed}.onnx")
    return Subject(model, folder / "data.npy", folder / "out.onnx", {"threads": 1})


def contents(folder):
    """All the files under a folder, but for the hidden ones of a run that was killed."""
    files = (file for file in folder.rglob("*") if file.is_file())
    named = {file.relative_to(folder).as_posix(): file for file in files}
    return {
        name: file.read_bytes() for name, file in named.items() if not name.startswith(".narrow")
    }
