"""Gemma 4: full layers have heads of another shape, and the last layers may reuse KV."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from cbjax.models.config import FULL, DecoderConfig, LayerConfig
from cbjax.models.families.gemma2 import gemma

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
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
        decoder = decoder.with_experts(
            config.num_experts, config.top_k_experts, config.moe_intermediate_size, mlp_size=None
        )
    layers_with_kv = config.num_hidden_layers - config.num_kv_shared_layers
    last_with_kv = {kind: index for index, kind in enumerate(config.layer_types[:layers_with_kv])}

    def with_kv_source(index: int, layer: LayerConfig) -> LayerConfig:
        kind = config.layer_types[index]
        if index < layers_with_kv:
            k_projects_v = config.attention_k_eq_v and kind == FULL
            return dataclasses.replace(layer, k_projects_v=k_projects_v)
        if kind not in last_with_kv:
            raise ValueError(f"num_kv_shared_layers leaves no {kind} layer with KV of its own")
        mlp_size = 2 * layer.mlp_size if config.use_double_wide_mlp else layer.mlp_size
        return dataclasses.replace(layer, kv_from=last_with_kv[kind], mlp_size=mlp_size)

    return decoder.with_layers(with_kv_source)


def _per_layer_table(config: PreTrainedConfig) -> tuple[int, int] | None:
    if not getattr(config, "hidden_size_per_layer_input", 0):
        return None
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise ValueError("vocab_size_per_layer_input is below vocab_size, so some tokens lack one")
    return config.vocab_size_per_layer_input, config.hidden_size_per_layer_input
