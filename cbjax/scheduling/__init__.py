"""Decides what each step runs, and who holds which pages. Host only: never imports jax."""
