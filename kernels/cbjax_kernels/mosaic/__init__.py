"""What all the Mosaic GPU kernels share. They need jax 0.11.2 or later.

Cards differ only in `products` (wgmma or mma) and in `copies` (TMA or cp.async).
"""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels.cards import Card

REDUCTION_BYTES = 2048  # Of shared memory, for a kernel that reduces across warps.


def kernel(
    card: Card,
    body: Callable[..., None],
    *constants: Any,
    blocks: int,
    scratch: Any,
    out_type: Any = (),
    warpgroups: int = 1,
    reduction_bytes: int = 0,
) -> Callable[..., Any]:
    """A function that runs `body(*constants, *inputs, *outputs, scratch)` in each thread block."""
    threads: dict[str, Any] = {"num_threads": warpgroups, "thread_name": "warpgroup"}
    return plgpu.kernel(
        functools.update_wrapper(functools.partial(body, *constants), body, ["__name__"]),
        out_type=out_type,
        scratch_types=[scratch],
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=reduction_bytes,
            lowering_semantics=_semantics(card),
        ),
        **threads if warpgroups > 1 else {},
    )


def _semantics(card: Card) -> Any:
    """How Mosaic lays out shared memory: as it is declared (Lane), or as it infers (Warpgroup).

    It infers a swizzle for a plain buffer, and then loads from a slice as if the slice began at row
    0. That scrambles the rows which `copies.store` takes through registers. TMA swizzles by the
    address, and so copies any row right.
    """
    return plgpu.LoweringSemantics.Warpgroup if card.has_tma else plgpu.LoweringSemantics.Lane


def block_index() -> Array:
    return lax.axis_index("block")


def warpgroup_index() -> Array:
    return lax.axis_index("warpgroup")
