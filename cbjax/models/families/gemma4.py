"""Gemma 4: full layers have heads of their own shape, and the last layers may reuse KV."""

import dataclasses
from typing import Any

from cbjax.models.config import FULL, DecoderConfig, LayerConfig
from cbjax.models.families.gemma2 import gemma


def decoder_config(config: Any) -> DecoderConfig:
    decoder = gemma(
        config,
        scale=1.0,
        qk_norm="head",
        v_norm=True,
        layer_scalar=True,
        parallel_experts=True,
        per_layer_table=_per_layer_table(config),
    )
    if getattr(config, "enable_moe_block", False):
        experts = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        decoder = decoder.with_experts(*experts, mlp_size=None)
    owners = config.num_hidden_layers - config.num_kv_shared_layers
    last_owner = {kind: index for index, kind in enumerate(config.layer_types[:owners])}

    def share(index: int, layer: LayerConfig) -> LayerConfig:
        kind = config.layer_types[index]
        if index < owners:
            return dataclasses.replace(layer, k_projects_v=config.attention_k_eq_v and kind == FULL)
        if kind not in last_owner:
            raise ValueError(f"num_kv_shared_layers leaves no {kind} layer with KV of its own")
        mlp_size = layer.mlp_size * (2 if config.use_double_wide_mlp else 1)
        return dataclasses.replace(layer, kv_from=last_owner[kind], mlp_size=mlp_size)

    return decoder.with_layers(share)


def _per_layer_table(config: Any) -> tuple[int, int] | None:
    if not getattr(config, "hidden_size_per_layer_input", 0):
        return None
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise ValueError("vocab_size_per_layer_input is below vocab_size, so some tokens lack one")
    return config.vocab_size_per_layer_input, config.hidden_size_per_layer_input
