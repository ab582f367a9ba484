"""Reads and converts checkpoints: Hugging Face's, and Orbax folders."""
