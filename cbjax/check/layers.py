"""Cuts a model down to what a check needs of it."""

import dataclasses

from cbjax.models.config import DecoderConfig, LayerConfig


def one_of_each_kind(model: DecoderConfig) -> DecoderConfig:
    """The model with only the first of each kind of layer."""
    kept: list[LayerConfig] = []
    for layer in model.layers:
        if layer.kv_from is not None:
            layer = dataclasses.replace(layer, kv_from=kept.index(model.layers[layer.kv_from]))
        if layer not in kept:
            kept.append(layer)
    return dataclasses.replace(model, layers=tuple(kept))


def with_vocabulary(model: DecoderConfig, most: int) -> DecoderConfig:
    size, table = min(model.vocab_size, most), model.per_layer_table
    return dataclasses.replace(model, vocab_size=size, per_layer_table=table and (size, table[1]))
