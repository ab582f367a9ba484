"""Mixtral: Mistral with experts, whose published checkpoints have names of their own."""

import dataclasses
from typing import Any

from cbjax.models.config import DecoderConfig, Storage
from cbjax.models.families import mistral

STORAGE = Storage(
    older_names=(
        ("mlp", "block_sparse_moe"),
        ("gate_proj", "w1"),
        ("down_proj", "w2"),
        ("up_proj", "w3"),
    )
)


def decoder_config(config: Any) -> DecoderConfig:
    decoder = dataclasses.replace(mistral.decoder_config(config), storage=STORAGE)
    return decoder.with_experts(
        config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    )
