"""Reads a vision tower's config from config.json and from the image processor's files."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cbjax.models.config import activation_named
from cbjax.models.vision_config import Preprocessing, VisionConfig
from cbjax.utils import checks

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# The types that take images, each with transformers' default for its `mrope_section`.
ROTARY_SECTIONS = {
    "qwen3_5": (11, 11, 10),
    "qwen3_5_moe": (11, 11, 10),
    "qwen3_vl": (24, 20, 20),
    "qwen3_vl_moe": (24, 20, 20),
}
# What these families are published with, for a checkpoint that has no image processor.
PUBLISHED = {
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
    "image_mean": 0.5,
    "image_std": 0.5,
}
# transformers' defaults, for the fields that an image processor's file leaves out.
DEFAULTS: dict[str, Any] = {
    "size": {"shortest_edge": 56**2, "longest_edge": 1280 * 28**2},
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "rescale_factor": 1 / 255,
    "resample": 3,
    "do_rescale": True,
    "do_normalize": True,
    "do_resize": True,
}


def takes_images(settings: PreTrainedConfig | None) -> bool:
    return settings is not None and settings.model_type in ROTARY_SECTIONS


def read_vision_config(settings: PreTrainedConfig, files: Mapping[str, bytes]) -> VisionConfig:
    """Returns the tower of a model that `takes_images`. `files` are the checkpoint's, by name."""
    tower: Any = settings.vision_config
    text = settings.get_text_config()
    if tower.out_hidden_size != text.hidden_size:
        raise ValueError(
            f"the tower's out_hidden_size is {tower.out_hidden_size}, "
            f"and the text model's hidden_size is {text.hidden_size}"
        )
    processor = _processor_fields(files)
    sizes = {
        "patch_size": tower.patch_size,
        "merge_size": tower.spatial_merge_size,
        "temporal_patch_size": tower.temporal_patch_size,
    }
    for name, size in sizes.items():
        if processor.get(name, size) != size:
            raise ValueError(
                f"the image processor's {name} is {processor[name]}, and the tower's is {size}"
            )
    text_rope: Any = text.rope_parameters
    tower_rope = getattr(tower, "rope_parameters", None) or {}
    return VisionConfig(
        depth=tower.depth,
        hidden_size=tower.hidden_size,
        mlp_size=tower.intermediate_size,
        heads=tower.num_heads,
        activation=activation_named(tower.hidden_act),
        patch_size=tower.patch_size,
        merge_size=tower.spatial_merge_size,
        frames=tower.temporal_patch_size,
        table_side=math.isqrt(tower.num_position_embeddings),
        rope_theta=tower_rope.get("rope_theta", 10_000.0),
        output_size=tower.out_hidden_size,
        # Qwen3.5's configs may have this field, but its model does not read it.
        deepstack=tuple(tower.deepstack_visual_indexes) if "_vl" in settings.model_type else (),
        image_token_id=settings.image_token_id,
        rotary_sections=tuple(text_rope.get("mrope_section", ROTARY_SECTIONS[settings.model_type])),
        preprocessing=_preprocessing(DEFAULTS | processor),
    )


def _processor_fields(files: Mapping[str, bytes]) -> dict[str, Any]:
    """As in transformers, the whole processor's file comes first."""
    fields = json.loads(files.get("processor_config.json", "{}")).get("image_processor")
    fields = fields or json.loads(files.get("preprocessor_config.json", "{}")) or PUBLISHED
    return {name: value for name, value in fields.items() if value is not None}


def _preprocessing(fields: Mapping[str, Any]) -> Preprocessing:
    if not fields["do_resize"]:
        raise ValueError("the image processor's do_resize is false, which is not supported")
    normalizes = fields["do_normalize"]
    mean = np.broadcast_to(fields["image_mean"] if normalizes else 0, 3)
    deviation = np.broadcast_to(fields["image_std"] if normalizes else 1, 3)
    factor = fields["rescale_factor"] if fields["do_rescale"] else 1

    def area(name: str, edge: str) -> int:
        return checks.integer(1)(name, fields.get(name, fields["size"].get(edge)))

    return Preprocessing(
        min_pixels=area("min_pixels", "shortest_edge"),
        max_pixels=area("max_pixels", "longest_edge"),
        resample=checks.integer(0, 5)("resample", fields["resample"]),
        scale=tuple((factor / deviation).tolist()),
        offset=tuple((-mean / deviation).tolist()),
    )
