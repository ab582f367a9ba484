"""Qwen3 with experts, in all layers or in some."""

import dataclasses
from typing import Any

from cbjax.models.config import FULL, SLIDING, DecoderConfig
from cbjax.utils import checks


def decoder_config(config: Any) -> DecoderConfig:
    decoder = DecoderConfig.from_transformers(
        config,
        [SLIDING if config.sliding_window else FULL] * config.num_hidden_layers,
        qk_norm="head",
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )
    return with_sparse_layers(decoder, config, shared_size=0)


def with_sparse_layers(decoder: DecoderConfig, config: Any, shared_size: int) -> DecoderConfig:
    """Gives experts to the layers that a Qwen's config chooses."""
    step = checks.integer(1)("decoder_sparse_step", config.decoder_sparse_step)
    decoder = dataclasses.replace(decoder, normalized_shares=config.norm_topk_prob)
    if not config.num_experts:
        return decoder
    experts = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    sparse = decoder.with_experts(*experts, mlp_size=shared_size)
    dense = {i for i in range(len(decoder.layers)) if (i + 1) % step or i in config.mlp_only_layers}
    return decoder.with_layers(lambda i, layer: layer if i in dense else sparse.layers[i])
