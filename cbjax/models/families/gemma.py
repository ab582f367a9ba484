"""The first Gemma: Llama with a scaled embedding, and norms whose gain is 1 plus their weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig
from cbjax.models.families.gemma2 import check_is_causal

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    check_is_causal(config)
    return DecoderConfig.from_transformers(
        config,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        embedding_scale=config.hidden_size**0.5,
        norm_offset=1,
    )
