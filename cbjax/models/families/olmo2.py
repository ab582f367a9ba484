"""OLMo 2 and 3: norms after attention and the MLP, and over all the heads of Q and of K."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    return DecoderConfig.from_transformers(
        config,
        getattr(config, "layer_types", None),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm="projection",
        norm_places="after",
    )
