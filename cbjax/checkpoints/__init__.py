"""Reads Hugging Face checkpoints, from the Hub or a folder."""
