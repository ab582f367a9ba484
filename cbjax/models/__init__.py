"""Flax NNX models: one decoder, the families that configure it, and its training pass."""
