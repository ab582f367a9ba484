"""Qwen3 with experts, in all layers or in some."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from cbjax.models.config import FULL, SLIDING, DecoderConfig, LayerConfig
from cbjax.utils import checks

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    kind = SLIDING if config.sliding_window else FULL
    decoder = DecoderConfig.from_transformers(
        config,
        [kind] * config.num_hidden_layers,
        qk_norm="head",
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )
    return with_sparse_layers(decoder, config, shared_size=0)


def with_sparse_layers(
    decoder: DecoderConfig, config: PreTrainedConfig, shared_size: int
) -> DecoderConfig:
    """Gives experts to the layers that a Qwen's config chooses."""
    step = checks.integer(1)("decoder_sparse_step", config.decoder_sparse_step)
    decoder = dataclasses.replace(decoder, normalized_shares=config.norm_topk_prob)
    if not config.num_experts:
        return decoder
    sparse = decoder.with_experts(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        mlp_size=shared_size,
    )

    def choose(index: int, dense: LayerConfig) -> LayerConfig:
        is_sparse = (index + 1) % step == 0 and index not in config.mlp_only_layers
        return sparse.layers[index] if is_sparse else dense

    return decoder.with_layers(choose)
