"""Qwen3-VL's text model. For text, the three axes of its rotary embedding coincide."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    bias = config.attention_bias
    return DecoderConfig.from_transformers(config, qk_norm="head", qkv_bias=bias, output_bias=bias)
