"""The ways in which each runtime can hold and multiply the weights of a generative model."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Encoding:
    """One way to store and multiply a weight matrix, such as INT4 with a group size of 32."""

    name: str
    bits: int
    blocks: tuple[int, ...] = ()
    """The group sizes, best first: how many weights share a scale. With none, a whole row does."""
    activations: Literal["tensor", "token"] | None = None
    """What shares a scale where the model quantizes its input dynamically."""
    is_fitted: bool = True
    """Whether AWQ, clipping and GPTQ are worth their time, and their room in a Plan."""

    def block_for(self, inputs: int) -> int | None:
        """Return the group size for rows of this length, or None where none divides it."""
        return next((size for size in self.blocks or (inputs,) if inputs % size == 0), None)


FLOAT = Encoding("float", 32)
INT4_BLOCKS = Encoding("int4-blocks", 4, (32, 16))
INT8_BLOCKS = Encoding("int8-blocks", 8, (32, 16), is_fitted=False)
INT8_PER_TOKEN = Encoding("int8-per-token", 8, activations="token")
INT8_DYNAMIC = Encoding("int8-dynamic", 8, activations="tensor")
INT8_CHANNELS = Encoding("int8-channels", 8)
INT4_TIED = Encoding("int4-tied", 4, INT4_BLOCKS.blocks)
"""An embedding that reads the 4-bit blocks of the output layer, to which it is tied."""

_FOR_MATMULS = {
    "onnxruntime": (INT8_PER_TOKEN, INT8_DYNAMIC, INT8_BLOCKS, INT4_BLOCKS),
    "openvino": (INT8_CHANNELS, INT4_BLOCKS),
}
BY_NAME = {
    encoding.name: encoding for group in (*_FOR_MATMULS.values(), [INT4_TIED]) for encoding in group
}


def for_matmuls(
    runtime: str, standard_operators: bool, batches: bool, for_transformers_js: bool = False
) -> tuple[Encoding, ...]:
    """List a runtime's encodings, the usual one first. In a batch, no scale may span samples."""
    encodings = _FOR_MATMULS[runtime]
    if for_transformers_js:  # its ONNX Runtime 1.21 has groups only for 4 bits
        encodings = tuple(encoding for encoding in encodings if encoding != INT8_BLOCKS)
    if standard_operators and runtime == "onnxruntime":
        encodings = tuple(encoding for encoding in encodings if not encoding.blocks)
    return tuple(
        encoding for encoding in encodings if not (batches and encoding.activations == "tensor")
    )
