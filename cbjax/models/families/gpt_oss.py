"""gpt-oss: attention sinks, biases throughout, and experts whose gate is clamped."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig, Storage

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    decoder = DecoderConfig.from_transformers(
        config,
        config.layer_types,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=True,
        sinks=True,
        storage=Storage(renames=(("gate", "router"),), interleaved_experts=True),
    )
    return decoder.with_experts(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        activation="silu",  # Whatever `hidden_act` says, as in transformers.
        # Older releases of transformers have no such fields, and always use these values.
        sharpness=getattr(config, "swiglu_alpha", 1.702),
        limit=getattr(config, "swiglu_limit", 7.0),
        offset=1,
    )
