"""Attention in Mosaic GPU kernels."""
