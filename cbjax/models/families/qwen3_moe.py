"""Qwen3 with experts, in all layers or in some."""

from typing import Any

from cbjax.models.config import FULL, SLIDING, DecoderConfig
from cbjax.utils import checks


def decoder_config(config: Any) -> DecoderConfig:
    depth = config.num_hidden_layers
    step = checks.integer(1)("decoder_sparse_step", config.decoder_sparse_step)
    decoder = DecoderConfig.from_transformers(
        config,
        [SLIDING if config.sliding_window else FULL] * depth,
        qk_norm=True,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        normalized_shares=config.norm_topk_prob,
    )
    if not config.num_experts:
        return decoder
    sparse = decoder.with_experts(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    )
    dense = {i for i in range(depth) if (i + 1) % step or i in config.mlp_only_layers}
    return decoder.with_layers(lambda i, layer: layer if i in dense else sparse.layers[i])
