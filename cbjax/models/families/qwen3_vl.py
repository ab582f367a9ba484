"""Qwen3-VL's text model. For text, the three axes of its rotary embedding coincide."""

from typing import Any

from cbjax.models.config import DecoderConfig


def decoder_config(config: Any) -> DecoderConfig:
    bias = config.attention_bias
    return DecoderConfig.from_transformers(config, qk_norm="head", qkv_bias=bias, output_bias=bias)
