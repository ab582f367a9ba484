"""The self-check's case for loops inside CUDA graphs, which XLA leaves off by default.

Top-p sampling, recurrent layers' prompts and every XLA back end have such loops.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbjax_kernels.comparison import Case, worst_error

WIDTH = 64


@dataclasses.dataclass(frozen=True)
class LoopCase(Case):
    """Nested loops whose lengths only the device knows, around a branch and a matmul."""

    dtype: str = "float32"
    runs = 3

    def inputs(self) -> tuple[np.ndarray, ...]:
        """Returns rows, a matrix that rotates a row, each row's passes, and the right result."""
        rows = np.random.default_rng(0).standard_normal((8, WIDTH), np.float32)
        rotation = np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=1)
        passes = np.array([3, 0, 1, 8, 2, 0, 5, 4], np.int32)
        # Even passes add 1, and odd passes add 2.
        expected = [np.roll(row, n) + n + n // 2 for row, n in zip(rows, passes, strict=True)]
        return rows, rotation, passes, np.array(expected, np.float32)

    def compare(self, backend: None, /, *inputs: Array) -> Array:
        rows, rotation, passes, expected = inputs

        def rotate(x: Array) -> Array:
            return jnp.matmul(x, rotation, precision="highest")

        def run_pass(nth: Array, x: Array) -> Array:
            # With cheaper branches, XLA would compute both and select one.
            return lax.cond(nth % 2 == 0, lambda: rotate(x) + 1, lambda: rotate(x + 2))

        def run_row(row: Array, rows: Array) -> Array:
            after_passes = lax.fori_loop(0, passes[row], run_pass, rows)
            return rows.at[row].set(after_passes[row])

        return worst_error(lax.fori_loop(0, len(rows), run_row, rows), expected)
