"""Qwen2 and Qwen2.5: biases on Q, K and V, and optional sliding windows."""

from typing import Any

from cbjax.models.config import DecoderConfig


def decoder_config(config: Any) -> DecoderConfig:
    return DecoderConfig.from_transformers(config, config.layer_types, qkv_bias=True)
