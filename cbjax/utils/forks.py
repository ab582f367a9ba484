"""Refuses work in a forked child, which has JAX's state but not its threads, and so would hang."""

import os

from jax._src.xla_bridge import backends_are_initialized  # No public call asks without starting.

_is_running = _was_forked_while_running = False


def check_not_forked() -> None:
    if _was_forked_while_running:
        raise RuntimeError(
            "this process was forked after JAX had started, and cannot use it; start processes "
            'with multiprocessing.get_context("spawn"), and build an engine in each'
        )


def _before_fork() -> None:
    global _is_running
    _is_running = backends_are_initialized()


def _in_child() -> None:
    global _was_forked_while_running
    _was_forked_while_running = _is_running


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
