"""Mistral, with a window in all layers or in none, and Ministral, which lists its layers."""

from typing import Any

from cbjax.models.config import FULL, SLIDING, DecoderConfig


def decoder_config(config: Any) -> DecoderConfig:
    uniform = [SLIDING if config.sliding_window else FULL] * config.num_hidden_layers
    return DecoderConfig.from_transformers(config, getattr(config, "layer_types", None) or uniform)
