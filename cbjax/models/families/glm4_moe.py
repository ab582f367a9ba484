"""GLM-4.5 and its successors: experts chosen by biased sigmoids, beside a shared one."""

from typing import Any

from cbjax.models.config import DecoderConfig, GroupedRouting, Storage


def decoder_config(config: Any) -> DecoderConfig:
    count, groups, chosen_groups = config.n_routed_experts, config.n_group, config.topk_group
    if not 0 < chosen_groups <= groups or count % groups or count // groups < 2:
        raise ValueError(f"{count} experts cannot form {groups} groups, to choose {chosen_groups}")
    # A layer for multi-token prediction is stored after the last.
    idle = rf"inv_freq|\.layers\.{config.num_hidden_layers}\."
    decoder = DecoderConfig.from_transformers(
        config,
        partial_rotary=True,
        qkv_bias=config.attention_bias,
        qk_norm="head" if config.use_qk_norm else None,
        normalized_shares=config.norm_topk_prob,
        grouped_routing=GroupedRouting(groups, chosen_groups, config.routed_scaling_factor),
        storage=Storage(renames=(("shared_expert", "shared_experts"),), idle=idle),
    )
    inner = config.moe_intermediate_size
    sparse = decoder.with_experts(
        count, config.num_experts_per_tok, inner, inner * config.n_shared_experts
    )
    dense = config.first_k_dense_replace
    return decoder.with_layers(lambda i, layer: layer if i < dense else sparse.layers[i])
