"""SmolLM3: Llama, of whose layers some have no rotary embedding."""

import dataclasses
from typing import Any

from cbjax.models.config import DecoderConfig


def decoder_config(config: Any) -> DecoderConfig:
    decoder = DecoderConfig.from_transformers(
        config,
        config.layer_types,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
    rotates = config.no_rope_layers  # Despite the name, a 1 stands for a layer that has one.
    return decoder.with_layers(
        lambda i, x: x if rotates[i] else dataclasses.replace(x, rotary=None)
    )
