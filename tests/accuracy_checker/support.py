"""Building single entries and small configs."""

from pathlib import Path

import numpy as np
import yaml

from narrowgauge.accuracy_checker import tables
from narrowgauge.accuracy_checker.document import Place, Section
from narrowgauge.accuracy_checker.entries import Parser
from narrowgauge.accuracy_checker.scoring import Chain
from narrowgauge.data.geometry import Geometry
from narrowgauge.data.samples import Boxes, Sample
from tests.accuracy_checker import cases

GEOMETRY = Geometry(cases.ORIGINAL, cases.ORIGINAL).resized(cases.RESIZED)
GEOMETRY = GEOMETRY.framed(cases.NETWORK, 0, 0)


class Passing:
    """An adapter for predictions that are ready."""

    def adapt(self, outputs, geometry):
        return outputs["found"]


def entry(table, written, key="type"):
    section, parser = Section(Place(Path("test.yml"), 1)), Parser()
    section.update(written)
    built = parser.typed(table, section, "entry", key)
    parser.finish()
    return built


def score(written, steps, pairs):
    """A metric's score for pairs of an annotation and a prediction."""
    chain = Chain(Passing(), [entry(tables.POSTPROCESSING, step) for step in steps])
    metric, records = entry(tables.METRICS, written).build(chain), []
    for truth, found in pairs:
        sample = Sample("x", {}, truth, {"geometry": GEOMETRY})
        records.append(metric._observe(sample, *[{"found": found}] * 2))
    return metric.score(records)


def score_scenes(written, steps):
    pairs = [
        (Boxes(objects, classes, difficult=np.asarray(difficult)), Boxes(*guesses))
        for (objects, classes, difficult), guesses in map(cases.scene, range(12))
    ]
    return score(written, steps, pairs)


def model_entry(name="net", launchers=None, **dataset):
    usual = {
        "name": "set",
        "annotation_conversion": {"converter": "imagenet", "annotation_file": "val.txt"},
        "metrics": [{"type": "accuracy"}],
    }
    launchers = launchers or [{"framework": "onnx_runtime", "model": f"{name}.onnx"}]
    return {
        "name": name,
        "launchers": [{"adapter": "classification"} | each for each in launchers],
        "datasets": [usual | dataset],
    }


def write_config(folder, *models):
    file = folder / "config.yml"
    file.write_text(yaml.safe_dump({"models": list(models)}, sort_keys=False))
    return file
