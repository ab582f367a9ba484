"""Phi-3 and Phi-4: stacked projections, and rotary factors that depend on the length limit."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from cbjax.models.config import FULL, SLIDING, DecoderConfig, LongContext, Storage
from cbjax.models.rotary import Rotary

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

STORAGE = Storage(stacked_qkv=True, stacked_gate_up=True)


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    kind = SLIDING if config.sliding_window else FULL
    kinds = [kind] * config.num_hidden_layers
    decoder = DecoderConfig.from_transformers(config, kinds, partial_rotary=True, storage=STORAGE)
    rope = dict(config.rope_parameters)
    longest = config.max_position_embeddings
    has_long_context = rope["rope_type"] == "longrope" and decoder.max_positions != longest
    if not has_long_context:
        return decoder
    # `Rotary` reads the short factors, so the long ones go in their place.
    rope = rope | {"partial_rotary_factor": 1, "short_factor": rope["long_factor"]}
    rope["factor"] = rope.get("factor") or longest / decoder.max_positions
    rotary = Rotary.from_parameters(rope, 2 * len(rope["long_factor"]))
    return dataclasses.replace(decoder, long_context=LongContext(rotary, longest))
