"""Phi-3 and Phi-4: stacked projections, and rotary factors that depend on the length limit."""

import dataclasses
from typing import Any

from cbjax.models.config import FULL, SLIDING, DecoderConfig, LongContext, Storage
from cbjax.models.rotary import Rotary

STORAGE = Storage(stacked_qkv=True, stacked_gate_up=True)


def decoder_config(config: Any) -> DecoderConfig:
    kinds = [SLIDING if config.sliding_window else FULL] * config.num_hidden_layers
    decoder = DecoderConfig.from_transformers(config, kinds, partial_rotary=True, storage=STORAGE)
    rope, longest = dict(config.rope_parameters), config.max_position_embeddings
    if rope["rope_type"] != "longrope" or decoder.max_positions == longest:
        return decoder
    rope = rope | {"partial_rotary_factor": 1, "short_factor": rope["long_factor"]}
    rope["factor"] = rope.get("factor") or longest / decoder.max_positions
    rotary = Rotary.from_parameters(rope, 2 * len(rope["long_factor"]))
    return dataclasses.replace(decoder, long_context=LongContext(rotary, longest))
