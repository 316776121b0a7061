"""Lists the image processors of transformers that we reproduce, and how they differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

_BICUBIC = 3


@dataclass(frozen=True)
class Processor:
    """How one image processor class reads its config."""

    square: bool = True
    """Whether a bare number for `size` means both sides, or else the shorter."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Its own keys, and those whose default is not the usual one."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Keys that are understood only at this value."""
    unused: tuple[str, ...] = ()
    """Keys that leave the pixels as they are. One that ends in `_` is a prefix."""


_NO_CROP = {"do_center_crop": False}
_PLAIN = Processor()
_CUBIC = Processor(defaults={"resample": _BICUBIC})
_CROPPED = {"resample": _BICUBIC, "do_center_crop": True}
_CLIP = Processor(False, _CROPPED, {"use_square_size": False})
_MOBILENET = Processor(False, {"do_center_crop": True})
_TILED = replace(
    _CUBIC,
    fixed={"crop_to_patches": False},
    unused=("min_patches", "max_patches", "use_covering_area_grid"),
)
# `do_pad` evens out a batch, and leaves one image as it is.
_DETR = Processor(False, {"max_size": 1333}, _NO_CROP, ("do_pad", "pad_and_return_pixel_mask"))
_MASKFORMER = replace(
    _DETR,
    defaults={"max_size": None, "size_divisor": 32},
    fixed=_NO_CROP | {"size_divisibility": 32},
)
_DPT = Processor(
    defaults={"resample": _BICUBIC, "keep_aspect_ratio": False, "ensure_multiple_of": 1},
    fixed=_NO_CROP,
    unused=("size_divisor", "prompt_scale_to_meter"),
)

PROCESSORS = {
    "Beit": _CUBIC,
    "Bit": _CLIP,
    "Blip": _CUBIC,
    "Chameleon": Processor(False, _CROPPED | {"resample": 1, "rescale_factor": 0.0078}),
    "ChineseCLIP": _CLIP,
    "CLIP": _CLIP,
    "ConditionalDetr": _DETR,
    "ConvNext": Processor(False, {"resample": _BICUBIC, "crop_pct": 0.875}, _NO_CROP),
    "DeformableDetr": _DETR,
    "DeiT": Processor(defaults=_CROPPED),
    "Detr": _DETR,
    "DINOv3ViT": _PLAIN,
    "DPT": _DPT,
    "EfficientNet": Processor(
        defaults={"resample": _BICUBIC, "rescale_offset": False, "include_top": True}
    ),
    "Eomt": Processor(False, fixed=_NO_CROP | {"do_split_image": False}),
    "Flava": Processor(
        defaults=_CROPPED,
        unused=("codebook_", "mask_group_", "return_", "input_size_patches", "total_mask_patches"),
    ),
    "Gemma3": Processor(
        fixed=_NO_CROP | {"do_pan_and_scan": False}, unused=("image_seq_length", "pan_and_scan_")
    ),
    "GotOcr2": _TILED,
    "GroundingDino": _DETR,
    "Levit": Processor(False, _CROPPED),
    "Llava": _CLIP,
    "Mask2Former": _MASKFORMER,
    "MaskFormer": _MASKFORMER,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": Processor(
        False,
        _CROPPED | {"do_normalize": False, "do_flip_channel_order": True},
        {"do_normalize": False, "do_flip_channels": True},
    ),
    "OneFormer": replace(
        _DETR, unused=("class_info_file", "metadata", "num_text", "repo_path", "class_names")
    ),
    "Ovis2": _TILED,
    "OwlViT": _CUBIC,
    "PoolFormer": Processor(False, _CROPPED | {"crop_pct": 0.9}),
    "PPChart2Table": _CUBIC,
    "PromptDepthAnything": _DPT,
    "Pvt": _CUBIC,
    "RTDetr": replace(_DETR, defaults={"do_normalize": False}),
    "Sam2": Processor(unused=("mask_size", "mask_pad_size")),
    "Segformer": Processor(fixed=_NO_CROP),
    "SegGpt": replace(_CUBIC, fixed=_NO_CROP),
    "Siglip": replace(_CUBIC, square=False),
    "SuperPoint": Processor(
        False, {"do_normalize": False}, _NO_CROP | {"do_normalize": False, "do_grayscale": False}
    ),
    "ViT": _PLAIN,
    "ViTHybrid": _CLIP,
    "Yolos": _DETR,
}
