"""Defines what a reader of one library's layout gives. The user's own options override it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from narrowgauge.data.geometry import Size
from narrowgauge.data.tokenizing import Encoder, TextRules
from narrowgauge.graph.tensor import Port
from narrowgauge.measure.pooling import Pooling
from narrowgauge.measure.roles import OutputRole
from narrowgauge.measure.yolo_heads import YoloHead


@dataclass(frozen=True)
class Conventions:
    """How a model's own library feeds it, and what it makes of its outputs."""

    preprocess: str | None = None
    """The steps for images, as `--preprocess` spells them."""
    image_size: Size | None = None
    """The size that the model was exported for, even if its input is open."""
    class_names: tuple[str, ...] = ()
    text_rules: TextRules = field(default_factory=TextRules)
    pairs: str | None = None
    """Whether a pair of texts runs `joined` or `separate`."""
    sorted_batch: int | None = None
    """How many texts the library runs at once, after sorting them by length."""
    text_encoder: Callable[[Sequence[Port]], Encoder] | None = None
    """Builds what turns a text into the inputs, for a model that has no tokenizer."""
    head: YoloHead | None = None
    pooling: Pooling | None = None
    first_role: OutputRole | None = None
    """What the first output is for."""
    files: Sequence[Path] = ()
    """The files that all this was read from."""
    sidecars: Mapping[str, Path] = field(default_factory=dict)
    """The files that must lie beside the model, by what follows its name in theirs."""
    beside_ir: Mapping[str, str] = field(default_factory=dict)
    """The text of each file that must lie beside an IR, which has no room for metadata."""
