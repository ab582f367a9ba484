"""DeepSeek-V2 and V3, Kimi-K2 and GLM-4.7-Flash: latent attention, and a shared expert."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Collection
from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig, GroupedRouting, LatentHeads, Storage
from cbjax.utils import checks
from cbjax_kernels import AttentionSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

SIZES = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "n_routed_experts"


def v2_config(config: PreTrainedConfig) -> DecoderConfig:
    if config.mlp_bias:
        raise ValueError("mlp_bias is not supported in deepseek_v2")
    if config.topk_method == "greedy":
        routing = GroupedRouting(1, 1, config.routed_scaling_factor, "softmax")
    elif config.topk_method == "group_limited_greedy":
        groups = config.n_group, config.topk_group
        routing = GroupedRouting(*groups, config.routed_scaling_factor, "softmax")
    else:
        raise ValueError(
            f"topk_method {config.topk_method!r} is not supported; "
            "use greedy or group_limited_greedy"
        )
    dense_layers = range(config.first_k_dense_replace)
    # As in transformers, `norm_topk_prob` has no effect.
    return _decoder(config, routing, dense_layers, normalized=False, interleaved=True)


def v3_config(config: PreTrainedConfig) -> DecoderConfig:
    return _with_v3_router(config, range(config.first_k_dense_replace))


def glm4_moe_lite_config(config: PreTrainedConfig) -> DecoderConfig:
    dense_layers = [i for i, kind in enumerate(config.mlp_layer_types) if kind != "sparse"]
    return _with_v3_router(config, dense_layers)


def _with_v3_router(config: PreTrainedConfig, dense_layers: Collection[int]) -> DecoderConfig:
    routing = GroupedRouting(config.n_group, config.topk_group, config.routed_scaling_factor)
    normalized = bool(config.norm_topk_prob)
    return _decoder(config, routing, dense_layers, normalized, bool(config.rope_interleave))


def _decoder(
    config: PreTrainedConfig,
    routing: GroupedRouting,
    dense_layers: Collection[int],
    normalized: bool,
    interleaved: bool,
) -> DecoderConfig:
    for name in SIZES:
        checks.integer(1)(name, getattr(config, name))
    # transformers ignores this field, but a checkpoint's own code does not.
    scoring = getattr(config, "scoring_func", routing.scoring)
    if scoring != routing.scoring:
        raise ValueError(f"scoring_func is {scoring!r}, where this model has {routing.scoring!r}")
    routing.check(config.n_routed_experts)

    # A layer for multi-token prediction is stored after the last.
    idle = rf"inv_freq|\.layers\.{config.num_hidden_layers}\."
    if not config.n_shared_experts:  # transformers stores empty tensors.
        idle += "|shared_experts"
    with_one_kv_head = copy.copy(config)
    with_one_kv_head.num_key_value_heads = 1
    heads = LatentHeads(config.q_lora_rank, config.qk_nope_head_dim, config.v_head_dim, interleaved)
    decoder = DecoderConfig.from_transformers(
        with_one_kv_head,
        latent_heads=heads,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        normalized_shares=normalized,
        grouped_routing=routing,
        storage=Storage(renames=(("shared_expert", "shared_experts"),), idle=idle),
    )
    spec = _attention(config)
    dense = decoder.with_layers(lambda _, layer: dataclasses.replace(layer, attention=spec))
    if len(dense_layers) >= config.num_hidden_layers:
        return dense
    inner = config.moe_intermediate_size
    sparse = dense.with_experts(
        config.n_routed_experts, config.num_experts_per_tok, inner, inner * config.n_shared_experts
    )
    return dense.with_layers(lambda i, layer: layer if i in dense_layers else sparse.layers[i])


def _attention(config: PreTrainedConfig) -> AttentionSpec:
    rotated = config.qk_rope_head_dim
    if config.head_dim != rotated:  # The rotary embedding takes its size from `head_dim`.
        raise ValueError(f"head_dim is {config.head_dim}, and must be qk_rope_head_dim, {rotated}")
    scale = (config.qk_nope_head_dim + rotated) ** -0.5
    rope = config.rope_parameters
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        # YaRN corrects the whole score, beside its correction of the cosines and sines.
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    latent = config.kv_lora_rank
    return AttentionSpec(1, config.num_attention_heads, latent + rotated, scale, latent=latent)
