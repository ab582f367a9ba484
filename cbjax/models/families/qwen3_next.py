"""Qwen3-Next: the layers of Qwen3.5, with their projections stored by key head."""

import dataclasses
from typing import Any

from cbjax.models.config import DecoderConfig, Storage
from cbjax.models.families import qwen3_5
from cbjax.models.families.qwen3_moe import with_sparse_layers


def decoder_config(config: Any) -> DecoderConfig:
    decoder = dataclasses.replace(
        qwen3_5.decoder_config(config), storage=Storage(in_proj_by_head=True)
    )
    return with_sparse_layers(decoder, config, config.shared_expert_intermediate_size)
