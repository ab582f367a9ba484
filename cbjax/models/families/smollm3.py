"""SmolLM3: Llama, with no rotary embedding in some layers."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    decoder = DecoderConfig.from_transformers(
        config,
        config.layer_types,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
    rotates = config.no_rope_layers  # Despite the name, a 1 marks a layer with RoPE.
    return decoder.with_layers(
        lambda i, layer: layer if rotates[i] else dataclasses.replace(layer, rotary=None)
    )
