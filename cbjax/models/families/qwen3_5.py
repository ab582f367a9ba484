"""Qwen3.5's text model, dense or with experts: recurrent layers, and gated attention in a few."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from cbjax.models.config import FULL, DecoderConfig
from cbjax.utils import checks
from cbjax_kernels import RecurrenceSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

RECURRENT = "linear_attention"


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    if FULL not in config.layer_types:
        raise ValueError(f"layer_types has no {FULL}, and a model needs at least one such layer")
    decoder = DecoderConfig.from_transformers(
        config,
        [FULL if kind == RECURRENT else kind for kind in config.layer_types],
        partial_rotary=True,
        qk_norm="head",
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        attention_gate=True,
        norm_offset=1,
    )
    recurrence = _recurrence(config, decoder.activation)
    recurrent = dataclasses.replace(decoder.layers[0], attention=recurrence, rotary=None)
    kinds = config.layer_types
    decoder = decoder.with_layers(lambda i, layer: recurrent if kinds[i] == RECURRENT else layer)
    if config.model_type != "qwen3_5_moe_text":
        return decoder
    return decoder.with_experts(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        mlp_size=config.shared_expert_intermediate_size,
    )


def _recurrence(config: PreTrainedConfig, activation: str) -> RecurrenceSpec:
    def size(name: str) -> int:
        return checks.integer(1)(f"linear_{name}", getattr(config, f"linear_{name}"))

    key_heads = size("num_key_heads")
    value_heads = size("num_value_heads")
    if value_heads % key_heads:
        raise ValueError(
            f"{value_heads} linear value heads cannot share {key_heads} key heads evenly"
        )
    key_dim = size("key_head_dim")
    value_dim = size("value_head_dim")
    taps = size("conv_kernel_dim")
    return RecurrenceSpec(key_heads, value_heads // key_heads, key_dim, value_dim, taps, activation)
