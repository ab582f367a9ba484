"""What all the Mosaic GPU kernels share. They need jax 0.11.2 or later.

Cards differ only in `products` (wgmma or mma) and in `copies` (TMA or cp.async).
"""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

REDUCTION_BYTES = 2048  # Of shared memory, for a kernel that reduces across warps.


def kernel(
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
            approx_math=True, reduction_scratch_bytes=reduction_bytes
        ),
        **threads if warpgroups > 1 else {},
    )


def block_index() -> Array:
    return lax.axis_index("block")


def warpgroup_index() -> Array:
    return lax.axis_index("warpgroup")
