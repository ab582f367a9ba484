"""Arithmetic on bytes: how KV is laid out, and how much of it there is room for."""
