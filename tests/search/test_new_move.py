"""A move is one class. Neither of these is known to anything under src/."""

from dataclasses import replace

import numpy as np

from narrowgauge.calibration import file_calibrator
from narrowgauge.quantize.plan import read_plan
from narrowgauge.search.moves import Move
from narrowgauge.search.recipes import Choice, Offer
from tests.calibrate.support import calibrated, kernel, normal, sqnr, write
from tests.search.simulation import LIMIT, Simulation


class Shrink(Move):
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


class IntegerAttention(Move):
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
