"""The move that gives a transformer heads after its inner blocks, for the inputs that are easy."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from narrowgauge.calibration.moves.parts import in_batches
from narrowgauge.calibration.moves.structural import StructuralMove
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.calibration.workbench.exits import are_probabilities
from narrowgauge.data.samples import Samples
from narrowgauge.data.spool import Spool
from narrowgauge.errors import ModelError
from narrowgauge.graph.editor import Editor, Node
from narrowgauge.graph.tensor import Array
from narrowgauge.passes import exits
from narrowgauge.passes.blocks import blocks_of
from narrowgauge.passes.exits import ExitHead
from narrowgauge.passes.padding import mask_input
from narrowgauge.passes.rewrites import ignores_padding
from narrowgauge.passes.tokens import has_tokens
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.planner import Config, Outline, Planner
from narrowgauge.quantize.regression import Moments, correction
from narrowgauge.quantize.source import Source
from narrowgauge.search.candidates import Candidate, Candidates
from narrowgauge.search.recipes import Choice, Offer, Recipe

_FORMATS = ("onnx", "openvino")
_DEPTHS = (1 / 3, 1 / 2, 2 / 3)
"""Heads are tried after these shares of the blocks. An earlier one is seldom sure of anything."""
_SAMPLES, _LEAST_SAMPLES_FOR_EACH_CLASS = 512, 8
_LEAST_PROBABILITY = 1e-7


@dataclass
class ExitEarly(StructuralMove):
    """Ends a model at an inner block. Its one choice is that block's residual addition.

    Such a model is only ever an early stage of a cascade, and the next stage goes on from there.
    """

    _heads: dict[Outline, dict[str, ExitHead]] = field(default_factory=dict)

    name = "exit-early"
    plan_key, record_type = "exit", ExitHead
    mark, reason = exits.MARK, "is the head of an early exit"

    @classmethod
    def suits(cls, view: Editor, planner: Planner, inputs: Mapping[str, Array]) -> bool:
        return False  # the next step suggests a cascade, which usually gains more

    @classmethod
    def samples_wanted(cls, workbench: Workbench, samples: Samples) -> int:
        return 0 if _obstacle(workbench, len(samples)) else _SAMPLES

    def offers(self, base: Candidate, candidates: Candidates, missed: bool) -> list[Offer]:
        return []

    def has_place(self) -> bool:
        """Say whether the model suits it, and if not, note why."""
        context = self.restructurer
        if obstacle := _obstacle(context.workbench, len(context.split.calibration)):
            context.obstacles[self.name] = obstacle
        return not obstacle

    def exits_of(self, host: Recipe) -> list[Recipe]:
        """List the models that end at an inner block of this one."""
        return [host.choosing([Choice(self.name, "after", name)]) for name in self._places]

    def apply(self, config: Config, choices: Mapping[str, Hashable]) -> Config:
        # A head is fitted to the model as the earlier moves leave it.
        return super().apply(config, {**choices, "host": config.outline})

    def record(self, choices: Mapping[str, Any]) -> ExitHead:
        if (host := choices["host"]) not in self._heads:
            structure = self.restructurer.structure(host) or None
            self._heads[host] = self._fitted(self.restructurer.workbench.source_for(structure))
        return self._heads[host][choices["after"]]

    @staticmethod
    def edit(editor: Editor, network: Network, record: ExitHead) -> None:
        exits.end_at(editor, record)

    def describe(self, config: Config, choices: Mapping[str, Any]) -> str:
        ends = [node.name for node in self._ends]
        return f"a head after block {ends.index(choices['after']) + 1} of {len(ends)}"

    @cached_property
    def _ends(self) -> list[Node]:
        return _block_ends(self.restructurer.workbench.source)

    @cached_property
    def _places(self) -> list[str]:
        counts = {max(1, round(depth * len(self._ends))) for depth in _DEPTHS}
        return [self._ends[count - 1].name for count in sorted(counts)]

    def _fitted(self, source: Source) -> dict[str, ExitHead]:
        """Run the float model once, and fit a head at each place to its class scores."""
        context, view = self.restructurer, source.view()
        context.check_time()
        if not view.by_name.keys() >= set(self._places):
            raise ModelError("The blocks that an early exit would follow are gone.")
        tensors = {name: view.by_name[name].outputs[0] for name in self._places}
        mask, (output,) = mask_input(view, source.network), context.workbench.reference.outputs
        samples = context.workload.calibration.read(context.split.calibration[:_SAMPLES])
        features, scores = {name: list[Array]() for name in tensors}, []
        with (
            closing(Spool()) as spool,
            context.workbench.probe(tensors.values(), source) as (session, ports),
        ):
            batches = in_batches(context.workbench, samples, spool)
            with context.progress.step("Fitting early exits", len(batches)) as advance:
                for batch in batches:
                    outputs = session.run(inputs := batch.inputs.read())
                    scores.append(outputs[output.name])
                    for name, tensor in tensors.items():
                        features[name].append(
                            _pooled(outputs[ports[tensor]], inputs.get(mask or ""))
                        )
                    advance()
        return {name: _head(name, mask, own, scores) for name, own in features.items()}


def _obstacle(workbench: Workbench, samples: int) -> str | None:
    """Say why this model cannot have early exits, if there is a reason."""
    source, (output, *others) = workbench.source, workbench.reference.outputs
    if source.format not in _FORMATS:
        return "It is for ONNX and OpenVINO IR."
    if ignores_padding(source.rewrites):
        return "This model skips its padding, which rules it out."
    is_scores = output.dtype == np.float32 and len(output.shape or ()) == 2
    if others or not is_scores or len(_block_ends(source)) < 2:
        return "It needs a transformer whose only output is the class scores, in float32."
    classes = (output.shape or ())[1] or 2
    if min(samples, _SAMPLES) < _LEAST_SAMPLES_FOR_EACH_CLASS * classes:
        return f"There are too few samples to fit a head for {classes} classes."
    return None


def _block_ends(source: Source) -> list[Node]:
    """List the residual additions after the feed-forward blocks of a transformer."""
    blocks = blocks_of(view := source.view(), source.network)
    if not any(block.attention for block in blocks):
        return []
    ends = (block.residual for block in blocks if not block.attention)
    return [node for node in ends if node and has_tokens(view, node.outputs[0])]


def _pooled(tokens: Array, mask: Array | None) -> Array:
    """Return each sample's first token, followed by the mean of its real tokens."""
    if mask is not None and mask.shape != tokens.shape[:2]:
        raise ModelError("The model's mask does not cover its tokens.")
    is_real = np.ones(tokens.shape[:2], np.float32) if mask is None else mask.astype(np.float32)
    sums = np.einsum("stc,st->sc", tokens, is_real)
    return np.hstack([tokens[:, 0], sums / np.maximum(is_real.sum(axis=1, keepdims=True), 1)])


def _head(
    after: str, mask: str | None, features: Sequence[Array], scores: Sequence[Array]
) -> ExitHead:
    """Fit a head by ridge regression. Where the model gives probabilities, it fits their logs."""
    rows, wanted = np.concatenate(features), np.concatenate(scores)
    if not (np.isfinite(rows).all() and np.isfinite(wanted).all()):
        raise ModelError("The float model gives NaN or infinity.")
    gives_probabilities = are_probabilities(wanted)
    if gives_probabilities:
        wanted = np.log(np.maximum(wanted, _LEAST_PROBABILITY))
    # A few channels of a residual stream are huge, and would set the ridge for all.
    spreads = rows.std(axis=0)
    spreads[spreads <= 1e-6 * spreads.max()] = np.inf
    moments = Moments(is_centred=True)
    moments.add(rows / spreads, wanted)
    weights = (correction(*moments.covariances()) / spreads).T.astype(np.float32)
    return ExitHead(
        after=after,
        mask=mask,
        weights=weights.reshape(2, -1, wanted.shape[1]),
        bias=(wanted.mean(axis=0) - rows.mean(axis=0) @ weights).astype(np.float32),
        gives_probabilities=gives_probabilities,
    )
