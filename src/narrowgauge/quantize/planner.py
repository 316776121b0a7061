"""Turns a Config, which the search varies, into a Plan, which a writer applies."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeAlias

from narrowgauge.graph import Kind
from narrowgauge.platforms.table import Objective, Platform, Precision, Scheme
from narrowgauge.quantize.equalization import (
    Equalized,
    best_equalization,
    can_fold,
    can_multiply,
    can_round_by_channel,
    fitted_to,
    integer_readers,
    multiplies_for_free,
)
from narrowgauge.quantize.float16 import tensors_of
from narrowgauge.quantize.int16 import int16_scales, uint16_scales
from narrowgauge.quantize.network import Layer, Network, Role
from narrowgauge.quantize.noise import NoiseModel
from narrowgauge.quantize.placement import (
    Placement,
    feeders,
    place,
    unreached_layers,
    without_padding,
)
from narrowgauge.quantize.plan import Equalization, LayerPlan, Plan, PlanVersion, Scale, Structure
from narrowgauge.quantize.ranges import STEPS, Range, RangeMethod, range_of
from narrowgauge.quantize.saturation import layers_meeting_integer_kernels
from narrowgauge.quantize.scales import activation_scales
from narrowgauge.quantize.source import FOLD_QUANTIZED_WEIGHTS, Source
from narrowgauge.quantize.statistics import LARGEST, Channels, Observer, Statistics, describe
from narrowgauge.quantize.weights import WeightJob, plan_weights
from narrowgauge.quantize.work import work_shares

_RUINOUS = 0.1
"""No model survives this much modelled noise ÷ signal in one layer."""
_MATMUL_SHARE = 0.05
"""With less of the work in MatMuls, the schemes that differ only there are not tried."""


Outline: TypeAlias = tuple[tuple[str, tuple[tuple[str, Hashable], ...]], ...]
"""What a Structure is made from: each structural move's name, with its choices by site."""


@dataclass(frozen=True)
class Config:
    """What a Plan is made from."""

    scheme: Scheme
    ranges: RangeMethod = "least-error"
    correct_bias: bool = True
    equalize: bool = True
    compensate: bool = False
    fallbacks: Mapping[str, Precision] = field(default_factory=dict)
    """The rung of the scheme's ladder, for each layer that takes one."""
    kept: Mapping[str, str] = field(default_factory=dict)
    """Layers that stay in float, each with the reason."""
    outline: Outline = ()


def observers_for(
    network: Network, schemes: Iterable[Scheme], platform: Platform, covariance: bool
) -> dict[str, Observer]:
    """Return what to observe of each activation that a Plan from these schemes could need."""
    observers = dict.fromkeys(network.other_work.sized_by, Observer())
    if platform.integer_ports:
        observers |= dict.fromkeys((*network.inputs, *network.outputs), Observer())
    for scheme in schemes:
        placement = place(network, scheme, None, {}, everything=platform.integers_only)
        observers |= dict.fromkeys(placement.scaled_tensors(network), Observer())
        for name in placement.precisions if placement.in_float16 else ():
            observers |= dict.fromkeys(tensors_of(network.by_name[name]), Observer())
    for layer in network.layers:
        if layer.subgraph and layer.subgraph.witness:
            observers[layer.subgraph.witness] = Observer()
        if layer.role in (Role.EMBEDDING, Role.STORAGE):  # to see whether it gets any values
            observers |= dict.fromkeys(layer.outputs[:1], Observer())
        if layer.role is Role.ACTIVATION_MATMUL:
            observers |= dict.fromkeys(layer.inputs, Observer())
        elif layer.role is Role.STORAGE and Precision.DYNAMIC in layer.precisions:
            observers |= dict.fromkeys(layer.inputs[:1], Observer())
        elif layer.role is Role.WEIGHTED and layer.kind is not Kind.MATMUL:
            observers.setdefault(layer.outputs[0], Observer())
    for layer in network.layers:
        if layer.role is Role.WEIGHTED and layer.weights is not None:
            tensor = layer.inputs[0]
            wanted = covariance and layer.weights.groups == 1
            earlier = observers.get(tensor, Observer())
            observers[tensor] = Observer(layer.channel_axis, wanted or earlier.covariance)
    return {name: observer for name, observer in observers.items() if name not in network.constants}


class Planner:
    """Makes Plans for one model, remembering the parts that they share."""

    def __init__(
        self,
        source: Source,
        model_sha256: str,
        platform: Platform,
        statistics: Statistics,
        excluded: Mapping[str, str],
        structure: Structure | None = None,
        format_version: PlanVersion = 1,
        unedited: "Planner | None" = None,
    ) -> None:
        """With a `structure`, `source` is the model that it has been applied to.

        The weights that it left alone are then rounded as `unedited` rounds them, so that the
        stages of a cascade can share them.
        """
        self._unedited = unedited
        self.network = source.network
        self.platform = platform
        self.statistics = without_padding(self.network, statistics) | {
            name: describe(read()) for name, read in self.network.constants.items()
        }
        self._source = source
        self._model_sha256 = model_sha256
        self._excluded = excluded
        self._structure = structure
        self._format_version = format_version
        self._ranges: dict[tuple[str, RangeMethod], Range] = {}
        self._noises: dict[str, float] = {}
        self._equalizations: dict[tuple[object, ...], Equalized | None] = {}
        self._layers: dict[str, dict[tuple[object, ...], LayerPlan]] = {}

    def schemes(self, objective: Objective) -> list[Scheme]:
        """List the platform's schemes that suit this model, without those that come to the same."""
        shares = work_shares(self.network, self.statistics)
        in_matmuls = sum(
            shares[layer.name] for layer in self.network.layers if layer.kind is Kind.MATMUL
        )
        distinct: dict[object, Scheme] = {}
        for scheme in self.platform.schemes[objective]:
            if in_matmuls >= _MATMUL_SHARE or not scheme.needs_matmuls:
                placed = self.place(Config(scheme))
                if placed.precisions or FOLD_QUANTIZED_WEIGHTS in self._source.rewrites:
                    signed = scheme.signed and any(
                        precision.is_static for precision in placed.precisions.values()
                    )
                    key = (*placed.precisions.items(), placed.float_outputs, scheme.smooth, signed)
                    distinct.setdefault(key, scheme)
        return list(distinct.values())

    def place(self, config: Config) -> Placement:
        """Work out each layer's precision."""
        kept, everything = {**config.kept, **self._excluded}, self.platform.integers_only
        layers = self.network.by_name  # some may be pruned
        fallbacks = {name: rung for name, rung in config.fallbacks.items() if name in layers}
        scheme, listed = config.scheme, self.platform.schemes
        for_size = scheme in listed.get("size", ()) and scheme not in listed["latency"]
        return place(self.network, scheme, self.statistics, kept, fallbacks, everything, for_size)

    @cached_property
    def unreached(self) -> frozenset[str]:
        """Return the layers that no calibration sample checked, which nothing may change."""
        return frozenset(unreached_layers(self.network, self.statistics))

    def plan(self, config: Config) -> Plan:
        """Work out each layer's precision, scales, rounding and bias."""
        placement = self.place(config)
        equalized = self._choose_equalizations(placement, config)
        equalizations = {tensor: equalization for tensor, (equalization, _) in equalized.items()}

        def span(tensor: str) -> Range:
            return (
                equalized[tensor][1] if tensor in equalized else self._range(tensor, config.ranges)
            )

        platform = self.platform.for_scheme(config.scheme)
        scales = activation_scales(self.network, placement, platform, span)
        extremes = partial(self._range, method="min-max")
        if platform.activation_type == "uint8":
            in_int16 = uint16_scales(
                self.network,
                placement.precisions,
                lambda name: span(name) if name in equalized else extremes(name),
            )
        else:
            in_int16 = int16_scales(self.network, placement.precisions, scales, extremes)
        has_more = any(self.network.by_name[name].more_weights for name in placement.precisions)
        skips = {name: skip for name, skip in placement.skips.items() if skip not in equalizations}
        shared_with_kernels = layers_meeting_integer_kernels(
            self.network, placement.precisions, self.platform
        )
        least: PlanVersion = 2 if has_more or skips else 1
        if placement.in_float16 or platform.input_shapes is not None:
            least = 3
        return Plan(
            format_version=max(self._format_version, least),
            structure=self._structure,
            model_sha256=self._model_sha256,
            format=self._source.format,
            platform=self.platform.name,
            activation_type=platform.activation_type,
            rewrites=self._source.rewrites,
            layers={
                name: self._layer(
                    self.network.by_name[name],
                    placement,
                    config,
                    in_int16 if precision is Precision.INT16_ACTIVATIONS else scales,
                    equalizations,
                    shared_with_kernels,
                )
                for name, precision in placement.precisions.items()
            },
            scales=scales,
            int16_scales=in_int16,
            equalizations=equalizations,
            skips=skips,
            input_shapes=dict(platform.input_shapes or {}),
        )

    def _choose_equalizations(
        self, placement: Placement, config: Config
    ) -> dict[str, tuple[Equalization, Range]]:
        """Choose the activations to equalize, each with its factors and its new range."""
        chosen = {}
        for tensor in self.statistics:
            readers = integer_readers(tensor, self.network, placement)
            if not readers or not all(map(self._may_change, readers)):
                continue
            folded = config.equalize and can_fold(tensor, self.network, placement)
            folded = (
                folded and self.network.producers[tensor].name not in self.network.weight_sharers
            )
            free = config.equalize and multiplies_for_free(tensor, self.network, placement)
            multiplied = (config.scheme.smooth or free) and can_multiply(
                tensor, self.network, placement
            )
            rounded = config.equalize and can_round_by_channel(
                tensor, self.network, placement, self.platform
            )
            if folded or multiplied or rounded:
                static = all(map(placement.is_static, readers))
                if equalized := self._equalization(tensor, readers, static, folded):
                    chosen[tensor] = (
                        Equalization(factors=equalized.factors, folded=folded),
                        equalized.span,
                    )
        return chosen

    def _may_change(self, layer: Layer) -> bool:
        """Say whether its weights may be fitted to its input.

        Shared ones would then be stored twice.
        """
        return layer.name not in self.network.weight_sharers and self._channels(layer) is not None

    def fragile_layers(self, scheme: Scheme) -> frozenset[str]:
        """Find the layers whose input one scale all but wipes out, and those that round it."""
        placement, network = self.place(Config(scheme)), self.network
        helped = self._choose_equalizations(placement, Config(scheme))
        ruined: list[Layer] = []
        for layer in filter(placement.is_static, network.layers):
            if layer.role is not Role.WEIGHTED:
                continue
            # Past an activation function, equalizing recovers only part of so large a loss.
            equalization, _ = helped.get(layer.inputs[0], (None, None))
            saved = equalization is not None and (equalization.folded or layer.kind is Kind.MATMUL)
            if not saved and self._own_noise(layer) > _RUINOUS:
                ruined.append(layer)
        their_inputs = (tensor for layer in ruined for tensor in layer.inputs)
        fragile = {layer.name for layer in ruined} | feeders(their_inputs, network, placement)
        # Features in their own units can lie further apart than smoothing or dynamic scales reach.
        for tensor in network.inputs:
            for layer in integer_readers(tensor, network, placement):
                if self._noise_with(layer, helped.get(tensor)) > _RUINOUS:
                    fragile.add(layer.name)
        return frozenset(fragile)

    def _noise_with(self, layer: Layer, equalized: tuple[Equalization, Range] | None) -> float:
        if (
            equalized is None
            or layer.weights is None
            or (channels := self._channels(layer)) is None
        ):
            return self._own_noise(layer)
        equalization, (low, high) = equalized
        return NoiseModel.of(layer.weights, channels).noise(
            (high - low) / STEPS, equalization.factors
        )

    def local_noises(self, placement: Placement) -> dict[str, float]:
        """Model the noise that each layer's rounding adds, to its own output and its readers'."""
        heavy = [layer for layer in self.network.layers if layer.is_heavy]
        noises = {layer.name: self._own_noise(layer) for layer in heavy}
        for layer in heavy:
            before = feeders(layer.inputs, self.network, placement)
            for name in before:
                noises[name] += self._own_noise(layer) / len(before)
        return noises

    def _own_noise(self, layer: Layer) -> float:
        """Model the noise that the layer adds to its own output, relative to that output."""
        if layer.weights is None or (channels := self._channels(layer)) is None:
            return 1e-4  # about what 8 bits cost a well-behaved tensor
        if layer.name not in self._noises:
            low, high = self._range(layer.inputs[0], "least-error")
            model = NoiseModel.of(layer.weights, channels)
            self._noises[layer.name] = model.noise((high - low) / STEPS)
        return self._noises[layer.name]

    def _range(self, tensor: str, method: RangeMethod) -> Range:
        if tensor in self.network.rounded:  # rounding to the same steps again changes nothing
            return self.network.rounded[tensor]
        if (tensor, method) not in self._ranges:
            # A constant has no outliers, and an output's extremes are often its answer.
            exact = tensor in self.network.constants or tensor in self.network.outputs
            exact |= self.platform.integer_ports and tensor in self.network.inputs
            chosen = "min-max" if exact else method
            self._ranges[tensor, method] = range_of(self.statistics[tensor], chosen)
        return self._ranges[tensor, method]

    def _channels(self, layer: Layer) -> Channels | None:
        """Return the input's channel statistics, if they lie along the axis it reads."""
        if layer.role is not Role.WEIGHTED or layer.kind is Kind.TRANSPOSED_CONVOLUTION:
            return None
        if layer.name in self.unreached:
            return None
        seen = self.statistics[layer.inputs[0]]
        readers = self.network.consumers(layer.inputs[0])
        axes = {reader.channel_axis for reader in readers if reader.role is Role.WEIGHTED}
        is_sound = seen.is_moderate and layer.weights is not None and layer.weights.peak < LARGEST
        return seen.channels if is_sound and len(axes) == 1 else None

    def _twin_of(self, layer: Layer) -> Layer | None:
        """Return the unedited model's layer of this name, if it has the same weights."""
        twin = self._unedited.network.by_name.get(layer.name) if self._unedited else None
        if not (self._unedited and twin and twin.weights and layer.weights):
            return None
        own, other = ((w.inputs, w.outputs, w.peak) for w in (layer.weights, twin.weights))
        return twin if own == other and self._unedited._channels(twin) is not None else None

    def _equalization(
        self, tensor: str, readers: list[Layer], static: bool, folded: bool
    ) -> Equalized | None:
        key = (tensor, static, folded, *(reader.name for reader in readers))
        twins = [twin for reader in readers if (twin := self._twin_of(reader))]
        if self._unedited and len(twins) == len(readers) and key not in self._equalizations:
            shared = self._unedited._equalization(twins[0].inputs[0], twins, static, folded)
            self._equalizations[key] = shared and fitted_to(shared, self.statistics[tensor])
        if key not in self._equalizations:
            channels = self.statistics[tensor].channels
            assert channels is not None
            models = [
                NoiseModel.of(reader.weights, channels) for reader in readers if reader.weights
            ]
            self._equalizations[key] = best_equalization(
                self.statistics[tensor], models, static, folded
            )
        return self._equalizations[key]

    def _layer(
        self,
        layer: Layer,
        placement: Placement,
        config: Config,
        scales: Mapping[str, Scale],
        equalizations: dict[str, Equalization],
        shared_with_kernels: set[str],
    ) -> LayerPlan:
        """Plan one layer. `shared_with_kernels` names those whose weights a kernel reads."""
        precision, float_output = (
            placement.precisions[layer.name],
            layer.name in placement.float_outputs,
        )
        if layer.weights is None or precision is Precision.FLOAT16:
            return LayerPlan(precision=precision, float_output=float_output)
        static = precision.is_static and layer.role is Role.WEIGHTED
        job = WeightJob(
            precision,
            float_output,
            scales[layer.inputs[0]].scale if static else None,
            self.platform.saturates,
            config.correct_bias,
            config.compensate and layer.name not in self.network.weight_sharers,
            layer.name in shared_with_kernels,
            self.platform.one_matmul_scale,
            precision is Precision.INT16_ACTIVATIONS and self.platform.activation_type == "int8",
        )
        near = [equalizations.get(tensor) for tensor in (*layer.inputs, *layer.outputs)]
        key = (
            job,
            *(
                equalization and (id(equalization.factors), equalization.folded)
                for equalization in near
            ),
        )
        recent = self._layers.setdefault(layer.name, {})
        channels = self._channels(layer)
        if self._unedited and job.compensate and (twin := self._twin_of(layer)):
            channels = self._unedited._channels(twin)
        layer_plan = recent.pop(key, None) or plan_weights(layer, job, equalizations, channels)
        recent[key] = layer_plan
        if len(recent) > 2:  # rounding offsets are as large as the weights
            del recent[next(iter(recent))]
        return layer_plan
