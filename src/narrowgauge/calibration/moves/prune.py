"""The move that removes neurons, heads and whole blocks, and refits the layer after them."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from narrowgauge.calibration.moves.parts import Parts
from narrowgauge.calibration.moves.refit import Refitter
from narrowgauge.calibration.moves.structural import StructuralMove
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.calibration.workbench.trials import as_a_trial
from narrowgauge.data.samples import Samples
from narrowgauge.graph.editor import Editor, Op
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.outputs import attention_mask
from narrowgauge.passes.blocks import Block, blocks_of
from narrowgauge.passes.pruning import Pruning, prune, without_a_unit
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import PlanVersion
from narrowgauge.quantize.planner import Config, Planner
from narrowgauge.quantize.work import work_shares
from narrowgauge.search.candidates import Candidate, Candidates
from narrowgauge.search.recipes import Choice, Offer
from narrowgauge.search.trials import TrialFailedError

_ROWS_FOR_EACH_INPUT = 4
"""A refit wants this many rows for each input of the widest layer.

Twice as many leave only a few percent less error.
"""
_MOST_SAMPLES = 4096
_MOST_PADDED = 3
"""At most this many times the wanted tokens are computed.

At a fixed length, padding takes time and scratch space too.
"""
_PROBED_TOKENS, _PROBED_SAMPLES = 1500, (6, 128)
"""A block's share in the error is measured on about so many tokens, and so many samples."""
_WORTH_PROBING = 0.005
"""A block with less than this share of the cost is left whole."""


def _tokens_each(view: Editor, blocks: list[Block], samples: Samples) -> float:
    """Estimate how many rows one sample gives a block, without counting padding."""
    some = list(samples.read(range(0, len(samples), -(-len(samples) // 32))))
    texts = (text for sample in some for text in (sample, sample.second) if text)
    masks = [mask for text in texts if (mask := attention_mask(text.inputs)) is not None]
    shape = view.shape(blocks[0].last.outputs[0]) or ()
    if masks:
        computed = math.prod(size or 1 for size in shape[1:-1])
        return max(float(sum(map(np.sum, masks))) / len(some), computed / _MOST_PADDED, 1.0)
    length = next((array.shape[1] for array in some[0].inputs.values() if array.ndim > 1), 1)
    return math.prod(size or length for size in shape[1:-1])


class Prune(StructuralMove):
    """Prunes neurons and heads. A site is a block, and its choice is how many of them to keep."""

    name = "prune"
    plan_key, record_type = "pruned", dict[str, Pruning]

    @classmethod
    def suits(cls, view: Editor, planner: Planner, inputs: Mapping[str, Array]) -> bool:
        shares, blocks = (
            work_shares(planner.network, planner.statistics),
            blocks_of(view, planner.network),
        )
        return (
            sum(
                shares[layer.name] for block in blocks for layer in (*block.projections, block.last)
            )
            > 0.5
        )

    def offers(self, base: Candidate, candidates: Candidates, missed: bool) -> list[Offer]:
        costs, owners = self.layer_costs(base, candidates), self.planning.planner.network.owners
        worth = {}
        for block in self._blocks.values():
            inner = (owners[node.name] for node in block.inner if node.name in owners)
            own = {layer.name for layer in (*block.projections, block.last)}
            cost = sum(costs[name] for name in own.union(inner))
            if cost > _WORTH_PROBING * base.cost.value and own.isdisjoint(
                self.restructurer.excluded
            ):
                worth[block.name] = cost
        try:
            with as_a_trial(self.restructurer.workbench):
                errors = self._probed(worth) if worth else {}
        except TrialFailedError as cause:
            self.restructurer.obstacles[self.name] = str(cause)
            return []
        return [
            Offer(
                Choice(self.name, name, count),
                worth[name] * (count / self._blocks[name].units - 1),
                error * share,
            )
            for name, error in errors.items()
            for count, share in self._refitter.rankings[name].errors.items()
            if not (count and self._blocks[name].attention) or self._may_lose_heads
        ]

    def record(self, choices: Mapping[str, Any]) -> dict[str, Pruning]:
        return self._refitter.refit(choices)

    @staticmethod
    def edit(editor: Editor, network: Network, record: Mapping[str, Pruning]) -> None:
        prune(editor, network, record)

    @staticmethod
    def format_version(record: object) -> PlanVersion:
        return 2

    @classmethod
    def samples_wanted(cls, workbench: Workbench, samples: Samples) -> int:
        view = workbench.source.view()
        if not (blocks := blocks_of(view, workbench.source.network)):
            return 0
        rows = _ROWS_FOR_EACH_INPUT * max(block.units * block.width for block in blocks)
        wanted = math.ceil(max(rows, _MOST_SAMPLES) / _tokens_each(view, blocks, samples))
        return min(wanted, _MOST_SAMPLES)

    def describe(self, config: Config, choices: Mapping[str, Hashable]) -> str:
        alike = defaultdict(list)
        for block in self._blocks.values():
            alike[f"{'heads' if block.attention else 'neurons'} of {block.units}"].append(block)
        return "pruned to " + " and ".join(
            f"{', '.join(str(choices.get(block.name, block.units)) for block in blocks)} {words}"
            for words, blocks in alike.items()
            if any(block.name in choices for block in blocks)
        )

    def weights_kept(self, choices: Mapping[str, Any]) -> Mapping[str, float]:
        pruned = ((self._blocks[name], count) for name, count in choices.items())
        return {
            layer.name: count / b.units for b, count in pruned for layer in (*b.projections, b.last)
        }

    @cached_property
    def _blocks(self) -> dict[str, Block]:
        source, unreached = self.restructurer.workbench.source, self.planning.planner.unreached
        blocks = blocks_of(source.view(), source.network)
        return {block.name: block for block in blocks if block.name not in unreached}

    @cached_property
    def _may_lose_heads(self) -> bool:
        """Say whether single heads can be removed. If not, attention blocks stay or go as a whole.

        A bias for each head, for example, stands in the way.
        """
        workbench = self.restructurer.workbench
        blocks = [block for block in self._blocks.values() if block.attention and block.units > 1]
        # A runtime may crash on a reshape that counts the heads, so that is not put to the test.
        if any(n.op is Op.RESHAPE and n not in b.tails(1) for b in blocks for n in b.inner):
            return False
        with suppress(TrialFailedError), as_a_trial(workbench):
            # Blocks may share a mask that is expanded to all heads, so they must differ in count.
            for some in filter(None, (blocks[::2], blocks[1::2])):
                fewer = {self.plan_key: {block.name: without_a_unit(block) for block in some}}
                source = workbench.restructure(workbench.source, fewer)
                with workbench.probe((), source) as (session, _):
                    session.run(workbench.timed_inputs)
            return True
        return False

    def _probed(self, names: Iterable[str]) -> dict[str, float]:
        """Measure each block's output error when halved, on search samples.

        The calibration samples would flatter the refit that was made from them.
        """
        context, blocks = self.restructurer, list(self._blocks.values())
        samples, ranked = context.workload.checking, self._refitter.rankings.keys() & names
        count = _PROBED_TOKENS / _tokens_each(context.workbench.source.view(), blocks, samples)
        chosen = context.split.search[: int(np.clip(count, *_PROBED_SAMPLES))]
        if context.error is None or not self._parts.outputs:
            return {}
        return self._refitter.probe(ranked, samples.read(chosen), context.error)

    @cached_property
    def _parts(self) -> Parts:
        return Parts(self.restructurer.workbench, list(self._blocks.values()))

    @cached_property
    def _refitter(self) -> Refitter:
        context, samples = self.restructurer, self.restructurer.workload.calibration
        chosen = context.split.calibration[: self.samples_wanted(context.workbench, samples)]
        blocks = list(self._blocks.values())
        context.check_time()
        return Refitter(
            self._parts, blocks, samples.read(chosen), context.progress, context.check_time
        )
