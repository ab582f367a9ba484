"""Qwen1.5 and Qwen2 with experts, beside a shared one that has a gate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig
from cbjax.models.families.qwen3_moe import with_sparse_layers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    decoder = DecoderConfig.from_transformers(config, config.layer_types, qkv_bias=config.qkv_bias)
    return with_sparse_layers(decoder, config, config.shared_expert_intermediate_size)
