"""Prompts in, incremental text out."""
