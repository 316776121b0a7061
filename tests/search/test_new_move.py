"""A move is one class. None of these is known to anything under src/."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import narrowgauge
from narrowgauge.calibration.file import calibrator as file_calibrator
from narrowgauge.calibration.moves import catalogue
from narrowgauge.calibration.moves.structural import StructuralMove
from narrowgauge.document import Record
from narrowgauge.graph.editor import Op
from narrowgauge.quantize.plan import read_plan
from narrowgauge.search.planning import ConfigMove
from narrowgauge.search.recipes import Choice, Offer
from tests.calibrate.support import calibrated, kernel, normal, outputs, sqnr, write
from tests.search.simulation import LIMIT, Simulation


class Shrink(ConfigMove):
    """Spends the threshold on a smaller input. It underrates the error by half."""

    name = "shrink"

    def offers(self, base, candidates, missed):
        shares = np.arange(0.95, 0.3, -0.05)
        return [
            Offer(
                Choice(self.name, "input", each),
                (each - 1) * base.cost.value,
                0.05 * (1 - each) ** 2,
            )
            for each in shares
        ]

    def apply(self, config, choices):
        return config

    def describe(self, config, choices):
        return f"input at {choices['input']:.0%}"


class Shrinkable(Simulation):
    def true_cost(self, recipe):
        return super().true_cost(recipe) * recipe.of("shrink").get("input", 1)

    def true_drop(self, recipe):
        return super().true_drop(recipe) + 10 * (1 - recipe.of("shrink").get("input", 1)) ** 2


def test_the_search_spends_the_threshold_on_a_new_move():
    model = Shrinkable(0, moves=[*file_calibrator.MOVES, Shrink])
    model.errors, model.in_integers = model.errors / model.errors.sum() / 20, 0.3 * model.in_float
    found = next(model.search().finalists()).recipe
    assert model.planning.describe(found) == "static; input at 70%"
    assert model.true_drop(found) <= LIMIT


class IntegerAttention(ConfigMove):
    name = "attention"

    def offers(self, base, candidates, missed):
        return [Offer(Choice(self.name, "all", True), cost=-0.1, error=base.error)]

    def apply(self, config, choices):
        return replace(config, scheme=replace(config.scheme, activation_matmuls=True))

    def describe(self, config, choices):
        return "attention in integers"


def test_a_new_move_reaches_the_file_and_the_result(tmp_path, monkeypatch):
    monkeypatch.setattr(file_calibrator, "MOVES", [*file_calibrator.MOVES, IntegerAttention])
    text = """net (float[N, 96, 128] x) => (float[N, 96, 96] y) {
        q = MatMul (x, w)  k = Transpose <perm = [0, 2, 1]> (x)  [scores] y = MatMul (q, k) }"""
    path, x = write(tmp_path, text, {"w": kernel(128, 128)}), normal(100, 96, 128)
    result = calibrated(path, x, metric="relative-error")
    assert (result.verdict, result.moves) == ("met", {"attention": "attention in integers"})
    assert "scores" in read_plan(result.plan).layers
    assert sqnr(path, result.output, x[:8]) > 20


class Skipped(Record):
    sums: tuple[str, ...]


class SkipBlocks(StructuralMove):
    """Removes residual blocks: what read an addition reads its shortcut."""

    name, plan_key, record_type = "skip-blocks", "skipped", Skipped

    @classmethod
    def suits(cls, view, planner, inputs):
        return any(node.op is Op.ADD for node in view.nodes)

    def offers(self, base, candidates, missed):
        view = self.restructurer.workbench.source.view()
        choices = [Choice(self.name, node.name, True) for node in view.nodes if node.op is Op.ADD]
        saving = base.cost.value / (len(choices) + 1)
        return [Offer(choice, -saving, self.probed(candidates, [choice], 8)) for choice in choices]

    def record(self, choices):
        return Skipped(sums=tuple(sorted(choices)))

    @staticmethod
    def edit(editor, network, record):
        for name in record.sums:
            node = editor.by_name[name]
            editor.redirect(node.outputs[0], node.inputs[0])

    def describe(self, config, choices):
        return f"skipped {', '.join(choices)}"


RESIDUAL = """net (float[N, 128] x) => (float[N, 128] y) {
    a = MatMul (x, w1)  b = Relu (a)  [vital] c = Add (x, b)
    [faint] d = MatMul (c, w2)  e = Relu (d)  [idle] f = Add (c, e)
    y = MatMul (f, w3) }"""


def test_a_new_move_edits_the_graph_and_its_plan_replays(tmp_path, monkeypatch):
    weights = {"w1": kernel(128, 128), "w2": kernel(128, 128, seed=3) / 50}
    path = write(tmp_path, RESIDUAL, weights | {"w3": kernel(128, 128, seed=4)})
    x, again = normal(200, 128), tmp_path / "again.onnx"
    with monkeypatch.context() as patch:
        patch.setattr(catalogue, "STRUCTURAL_MOVES", [*catalogue.STRUCTURAL_MOVES, SkipBlocks])
        result = calibrated(path, x, metric="relative-error", allow="skip-blocks")
        narrowgauge.apply(path, result.plan, again)
    assert (result.verdict, result.moves["skip-blocks"]) == ("met", "skipped idle")
    assert read_plan(result.plan).structure == {"skipped": {"sums": ["idle"]}}
    assert not any("faint" in node.name for node in onnx.load(result.output).graph.node)
    assert sqnr(path, result.output, x[:8]) > 20
    np.testing.assert_array_equal(outputs(again, x[:8]), outputs(result.output, x[:8]))
    with pytest.raises(
        narrowgauge.OptionError, match="'skipped', which this release does not know"
    ):
        narrowgauge.apply(path, result.plan, tmp_path / "refused.onnx")
