"""Tensor parallelism: the devices of an engine, and what each of them holds."""
