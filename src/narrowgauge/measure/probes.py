"""The checks of a model file: on longer inputs, in a batch, and with its state carried on.

Static scales are fitted to the values that the samples gave, and dynamic ones span a whole input.
So a quantized model can fail in a use in which the float model is fine.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle, islice

import numpy as np

from narrowgauge.data.limits import longest_axis
from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError, ModelError, RuntimeLostError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.checks import Check
from narrowgauge.measure.gate import Gate
from narrowgauge.measure.inference import Outputs, Runnable, infer, real_outputs, resumed
from narrowgauge.measure.open_axes import (
    LARGE_BATCH,
    cropped_alike,
    depends_on_batch,
    differ_in_size,
    growing_axes,
    sample_length,
    size_phrase,
)
from narrowgauge.measure.output_error import OutputError, RelativeError
from narrowgauge.measure.outputs import token_mask
from narrowgauge.terminal import some

MOST_SAMPLES = 6
CARRIED_STEPS = 32
USUAL_TOLERANCE = 0.1
"""The output error, in amplitude, that a check allows unless the user has set that metric."""

_SHORTEST_PIECE = 2

Results = Sequence[tuple[Sample, Outputs]]
Trial = Callable[[Runnable], Results]
"""Runs a model on some inputs in some way."""


@dataclass
class _Probe:
    """One use of a model, and the ordinary uses whose error it is compared with."""

    use: str
    trial: Trial
    controls: Sequence[Trial]


@dataclass
class Probes:
    """The checks that suit one model, made from a few of its samples."""

    reference: Runnable
    samples: Sequence[Sample]
    error: OutputError
    tolerance: float
    longest: Sample
    """The longest sample of the data. Only its length is used, so it may be a held-out one."""
    state: Mapping[str, str] | None = None
    """The ports of a state that no sample carries on. It is empty for a state in variables."""
    _expected: dict[Trial, Results] = field(default_factory=dict, init=False)

    @property
    def key(self) -> object:
        """Return all that the checks depend on besides the model, for a cache's key."""
        inputs = [(sample.inputs, sample.stream) for sample in self.samples]
        return inputs, self.error.names, self.tolerance, self._longest_shapes, self.state

    def checks(self, model: Callable[[], Runnable]) -> list[Check]:
        """Run every check on the model, which is loaded only if there is one."""
        probes = (*self._longer, self._in_a_batch, self._carried)
        return [self._check(probe, model()) for probe in probes if probe]

    def state_checks(self, model: Runnable) -> list[Check]:
        """Run only the check that carries the state on, if there is one."""
        return [self._check(self._carried, model)] if self._carried else []

    @property
    def holds_for(self) -> tuple[str, ...]:
        """Name the longest input and the state that a model which passes was checked with."""
        # Only a joined text fills the padding with real tokens.
        size = size_phrase(self.reference.inputs, self.longest, with_padding=bool(self._longer))
        phrases = [size] if size else []
        if self._carried:
            phrases.append(f"state carried through {CARRIED_STEPS} steps")
        elif self.state is not None:
            phrases.append("single steps from the samples' own state")
        return tuple(phrases)

    @property
    def _longest_shapes(self) -> object:
        return [value.shape for value in self.longest.inputs.values()], sample_length(self.longest)

    @property
    def carries_state(self) -> bool:
        return self._carried is not None

    def _check(self, probe: _Probe, model: Runnable) -> Check:
        """Measure the probe's error and, if that is high, the usual error to compare it with."""
        try:
            error = self._error(probe.trial, model)
        except RuntimeLostError:
            raise
        except ModelError:
            error = math.inf
        check = Check(probe.use, error, 0.0, self.tolerance**2)
        for control in probe.controls:  # a later one is run only if it could clear the model
            if check.excess(room=0) > 1:
                usual = max(check.usual_error, self._error(control, model))
                check = check._replace(usual_error=usual)
        return check

    def _error(self, trial: Trial, model: Runnable) -> float:
        """Return the median error, since one input near a decision boundary can swamp a mean."""
        pairs = zip(self._float_results(trial), trial(model), strict=True)
        errors = [
            self.error.relative(sample, outputs, expected)
            for (sample, expected), (_, outputs) in pairs
        ]
        return statistics.median(errors) if math.isfinite(sum(errors)) else math.inf

    def _float_results(self, trial: Trial) -> Results:
        if trial not in self._expected:
            self._expected[trial] = trial(self.reference)
        return self._expected[trial]

    def _suits_float_model(self, trial: Trial) -> bool:
        """Say whether the float model can run this trial. An axis may be open in name only."""
        try:
            results = self._float_results(trial)
        except RuntimeLostError:
            raise
        except (ModelError, DataError, ValueError):
            return False
        arrays = (array for _, outputs in results for array in outputs.values())
        return not any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays)

    @cached_property
    def _as_they_are(self) -> Trial:
        return _one_by_one(self.samples)

    @cached_property
    def _longer(self) -> list[_Probe]:
        """Build the probes of samples joined to twice their length, or to that of the longest."""
        if self.samples[0].stream:
            steps = max(2 * sample_length(self.samples[0]), sample_length(self.longest))
            streams = [_joined_streams(order, steps) for order in _rotations(self.samples)]
            use = f"on {size_phrase(self.reference.inputs, streams[0])}"
            probe = _Probe(use, _one_by_one(streams), [self._as_they_are])
            return [probe] if self._suits_float_model(probe.trial) else []
        growing = growing_axes(self.reference.inputs, self.samples[0])
        growing = {name: axes for name, axes in growing.items() if name not in (self.state or ())}
        # The inputs' last open axes grow together, as ids and their mask must; then those before.
        turns = [
            {name: axes[-turn] for name, axes in growing.items() if len(axes) >= turn}
            for turn in range(1, max(map(len, growing.values()), default=0) + 1)
        ]
        return list(filter(None, map(self._longer_along, turns)))

    def _longer_along(self, axes: Mapping[str, int]) -> _Probe | None:
        """Build the probe that makes these axes longer, if the float model can run one."""
        first = self.samples[0].inputs
        usual = {name: first[name].shape[axis] for name, axis in axes.items()}
        longest = {n: max(usual[n], self.longest.inputs[n].shape[axes[n]]) for n in axes}
        doubled = {
            name: max(min(2 * usual[name], longest_axis(first[name], axis)), longest[name])
            for name, axis in axes.items()
        }
        for lengths in (doubled, longest):
            joined = self._joined(axes, lengths)
            if joined and self._suits_float_model(trial := _one_by_one(joined)):
                # A mixture of samples may be harder than any of them, whatever its length.
                mixed = _one_by_one(self._joined(axes, usual, in_halves=True))
                controls = [self._as_they_are, *filter(self._suits_float_model, [mixed])]
                use = f"on {size_phrase(self.reference.inputs, joined[0])}"
                return _Probe(use, trial, controls)
        return None

    def _joined(
        self, axes: Mapping[str, int], lengths: Mapping[str, int], in_halves: bool = False
    ) -> list[Sample]:
        try:
            return [_joined(order, axes, lengths, in_halves) for order in _rotations(self.samples)]
        except ValueError:  # they are empty, or differ along another axis too
            return []

    @cached_property
    def _in_a_batch(self) -> _Probe | None:
        """Build the probe of a batch, for samples of mixed sizes that the holdout runs singly."""
        if not differ_in_size(self.samples):
            return None
        if depends_on_batch(self.reference, self.samples) is not False:
            return None
        cropped = cropped_alike(self.samples)

        def together(model: Runnable) -> Results:
            return list(infer(model, cropped, LARGE_BATCH))

        if not self._suits_float_model(together):
            return None
        return _Probe(f"in a batch of {len(cropped)}", together, [_one_by_one(cropped)])

    @cached_property
    def _carried(self) -> _Probe | None:
        """Build the probe that runs the samples as one stream, scored once errors have built up."""
        if (state := self.state) is None:
            return None

        def carried(model: Runnable) -> Results:
            results, carried_state = [], dict[str, Array]()
            for step, sample in enumerate(islice(cycle(self.samples), CARRIED_STEPS)):
                run = resumed(model) if step else model.run
                outputs = real_outputs(model, {**sample.inputs, **carried_state}, run)
                carried_state = {port: outputs[output] for port, output in state.items()}
                results.append((sample, outputs))
                del results[:-MOST_SAMPLES]
            return results

        if not self._suits_float_model(carried):
            return None
        ports = f" ({some(state)}, unless --state none says otherwise)" if state else ""
        use = f"with its state{ports} carried through {CARRIED_STEPS} steps"
        return _Probe(use, carried, [self._as_they_are])


def tolerance_of(gate: Gate, limits: Sequence[float]) -> float:
    """Return the output error that a check allows: the threshold on it, if there is one."""
    pairs = zip(gate.metrics, limits, strict=True)
    own = (limit / 100 for metric, limit in pairs if isinstance(metric, RelativeError))
    return min(own, default=USUAL_TOLERANCE)


def _one_by_one(samples: Sequence[Sample]) -> Trial:
    def run(model: Runnable) -> Results:
        if not samples:
            raise ValueError("there are no samples")
        return list(infer(model, samples))

    return run


def _rotations(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    return ([*samples[start:], *samples[:start]] for start in range(len(samples)))


def _joined_streams(samples: Sequence[Sample], length: int) -> Sample:
    """Return the first stream, followed by the steps of the others until it has this length."""
    first = samples[0]
    assert first.stream is not None
    later_steps = [step for sample in samples if sample.stream for step in sample.stream.steps]
    steps = tuple(islice(cycle(later_steps), length - 1))
    return Sample(first.name, first.inputs, stream=replace(first.stream, steps=steps))


def _joined(
    samples: Sequence[Sample], axes: Mapping[str, int], lengths: Mapping[str, int], in_halves: bool
) -> Sample:
    """Join samples, without their padding, to these lengths.

    With `in_halves` no sample fills more than half, so that even a short result is a mixture.
    """
    inputs = dict(samples[0].inputs)
    for name, axis in axes.items():
        length = lengths[name]
        most = max(length // 2, _SHORTEST_PIECE) if in_halves else length
        whole = np.concatenate(list(_pieces(samples, name, axis, length, most)), axis)
        inputs[name] = whole.take(range(length), axis)
        if "position" in name.lower() and whole.ndim == 2:
            inputs[name] = np.arange(length, dtype=whole.dtype)[None]
    return Sample(samples[0].name, inputs)


def _pieces(
    samples: Sequence[Sample], name: str, axis: int, length: int, most: int
) -> Iterator[Array]:
    """Yield one input of sample after sample, cropped to the first's other sizes, until enough."""
    shapes = np.array([sample.inputs[name].shape for sample in samples])
    crop = tuple(
        slice(most if position == axis else size)
        for position, size in enumerate(shapes.min(axis=0))
    )
    for sample in islice(cycle(samples), max(1, length)):
        value, mask = sample.inputs[name], token_mask(sample)
        if mask is not None and mask.shape == value.shape:
            value = value[:, mask[0] != 0]
        yield value[crop]
        if (length := length - value[crop].shape[axis]) <= 0:
            return
    raise ValueError("the samples are empty on this axis")
