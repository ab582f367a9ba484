"""Ministral 3: Mistral, whose queries grow with the logarithm of their position."""

import dataclasses
from typing import Any

from cbjax.models.config import DecoderConfig
from cbjax.models.families import mistral
from cbjax.models.rotary import QueryGrowth


def decoder_config(config: Any) -> DecoderConfig:
    decoder, rope = mistral.decoder_config(config), config.rope_parameters
    growth = QueryGrowth(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    plain: Any = decoder.layers[0].rotary
    rotary = dataclasses.replace(plain, query_growth=growth)
    return decoder.with_layers(lambda _, layer: dataclasses.replace(layer, rotary=rotary))
