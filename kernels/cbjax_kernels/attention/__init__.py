"""Causal attention over a paged KV pool."""
