"""Makes a text's embedding from its tokens' vectors, as sentence-transformers does."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy  # which loads `special` on first use

from narrowgauge.data.samples import Sample
from narrowgauge.errors import ModelError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import SECOND, Outputs
from narrowgauge.measure.outputs import first_text, token_mask

EMBEDDING = "embedding"

MODES: dict[str, Callable[[Array, Array], Array]] = {
    "cls": lambda tokens, kept: tokens[0],
    "max": lambda tokens, kept: tokens[kept].max(axis=0),
    "mean": lambda tokens, kept: tokens[kept].mean(axis=0),
    "mean_sqrt_len_tokens": lambda tokens, kept: tokens[kept].sum(axis=0) / np.sqrt(len(kept)),
    "weightedmean": lambda tokens, kept: np.average(tokens[kept], axis=0, weights=kept + 1),
    "lasttoken": lambda tokens, kept: tokens[kept[-1]],
}
"""Each takes the vectors of a text's real tokens, and the positions of those that are pooled."""
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
    "GELU": lambda values: values * scipy.special.ndtr(values),
    "Sigmoid": lambda values: scipy.special.expit(values),
}


@dataclass(frozen=True)
class Dense:
    """A linear layer with its activation, which follows the pooling."""

    weights: Array
    bias: Array
    activation: str


@dataclass(frozen=True)
class Pooling:
    """The modules that follow a sentence-transformers model's transformer."""

    modes: tuple[str, ...]
    steps: tuple[Dense | None, ...]
    """None stands for a Normalize module."""
    includes_prompt: bool

    def __call__(self, sample: Sample, outputs: Outputs) -> Outputs:
        """Replace the tokens' vectors with the embedding. A whole-text embedding stays too."""
        own = first_text(outputs)
        if (tokens := next((name for name in own if own[name].ndim == 3), None)) is None:
            return outputs
        embedded = {EMBEDDING: self._embedding(sample, outputs[tokens][0])}
        if sample.second and tokens + SECOND in outputs:
            embedded[EMBEDDING + SECOND] = self._embedding(
                sample.second, outputs[tokens + SECOND][0]
            )
        return embedded | {key: outputs[key] for key in outputs if key.startswith("sentence_emb")}

    def _embedding(self, sample: Sample, tokens: Array) -> Array:
        mask = token_mask(sample)
        if mask is not None and mask.shape[1] == len(tokens) and mask.any():
            tokens = tokens[mask[0] != 0]
        skipped = 0 if self.includes_prompt else sample.details.get("prompt_tokens", 0)
        kept = np.arange(min(skipped, len(tokens) - 1), len(tokens))
        vector = np.concatenate(
            [MODES[mode](tokens.astype(np.float32), kept) for mode in self.modes]
        )
        for step in self.steps:
            if step is None:
                vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
            elif step.weights.shape[-1] != len(vector):
                raise ModelError(
                    f"A Dense module takes {step.weights.shape[-1]} values, but gets "
                    f"{len(vector)}. Use the modules that were saved with this model."
                )
            else:
                vector = ACTIVATIONS[step.activation](step.weights @ vector + step.bias)
        return np.asarray(vector[None], np.float32)
