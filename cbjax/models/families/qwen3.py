"""Qwen3: each head of Q and K is normalized before it is rotated."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    return DecoderConfig.from_transformers(
        config,
        config.layer_types,
        qk_norm="head",
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )
