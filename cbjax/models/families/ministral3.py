"""Ministral 3: Mistral, whose queries grow with the logarithm of their position."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig
from cbjax.models.families import mistral
from cbjax.models.rotary import QueryGrowth

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    decoder = mistral.decoder_config(config)
    rope = config.rope_parameters
    growth = QueryGrowth(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    plain = decoder.layers[0].rotary
    assert plain is not None
    rotary = dataclasses.replace(plain, query_growth=growth)
    return decoder.with_layers(lambda _, layer: dataclasses.replace(layer, rotary=rotary))
