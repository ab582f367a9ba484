"""What all the Mosaic GPU kernels share. They need jax 0.11.2 or later.

Cards differ only in `products` (wgmma or mma) and in `copies` (TMA or cp.async).
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic.registers import div, rem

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

    def run(*refs: Any) -> None:
        if card.has_dependent_launch:
            # The launch may overlap the kernel before, and the next one's may overlap this.
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()
        body(*constants, *refs)

    threads: dict[str, Any] = {"num_threads": warpgroups, "thread_name": "warpgroup"}
    return plgpu.kernel(
        functools.update_wrapper(run, body, ["__name__"], []),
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


def for_each_item(count: Array, blocks: int, work: Callable[[Array], None]) -> None:
    """Deals `count` items of work out to a grid of so many thread blocks, in rounds.

    A grid's size is fixed when it compiles. With this loop it can be what the card holds at once,
    whatever the work. Items come largest first, so every other round runs backwards.
    """

    @pl.loop(0, div(count + blocks - 1, blocks))
    def _(turn: Array) -> None:
        place = jnp.where(rem(turn, 2) == 0, block_index(), blocks - 1 - block_index())
        item = turn * blocks + place
        pl.when(item < count)(lambda: work(item))


def block_index() -> Array:
    return lax.axis_index("block")


def warpgroup_index() -> Array:
    return lax.axis_index("warpgroup")
