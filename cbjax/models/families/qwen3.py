"""Qwen3: each head of Q and K is normalized before it is rotated."""

from typing import Any

from cbjax.models.config import DecoderConfig


def decoder_config(config: Any) -> DecoderConfig:
    return DecoderConfig.from_transformers(
        config,
        config.layer_types,
        qk_norm="head",
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )
