"""Qwen2 and Qwen2.5: biases on Q, K and V, and optional sliding windows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    return DecoderConfig.from_transformers(config, config.layer_types, qkv_bias=True)
