"""GLM-4.5 and its successors: experts chosen by biased sigmoids, beside a shared one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig, GroupedRouting, Storage

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    count = config.n_routed_experts
    routing = GroupedRouting(config.n_group, config.topk_group, config.routed_scaling_factor)
    routing.check(count)
    # A layer for multi-token prediction is stored after the last.
    idle = rf"inv_freq|\.layers\.{config.num_hidden_layers}\."
    decoder = DecoderConfig.from_transformers(
        config,
        partial_rotary=True,
        qkv_bias=config.attention_bias,
        qk_norm="head" if config.use_qk_norm else None,
        normalized_shares=config.norm_topk_prob,
        grouped_routing=routing,
        storage=Storage(renames=(("shared_expert", "shared_experts"),), idle=idle),
    )
    inner = config.moe_intermediate_size
    sparse = decoder.with_experts(
        count, config.num_experts_per_tok, inner, inner * config.n_shared_experts
    )
    num_dense = config.first_k_dense_replace
    return decoder.with_layers(lambda i, layer: layer if i < num_dense else sparse.layers[i])
