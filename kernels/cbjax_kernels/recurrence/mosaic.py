"""The gated delta rule for one new token per sequence, in place.

The rows of a head's matrix do not interact. So one warpgroup takes 64 of them, and each is read
once and written once.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cbjax_kernels.attention.spec import Rows
from cbjax_kernels.mosaic import compute
from cbjax_kernels.mosaic.compute import WGMMA, WGMMA_ROWS, Ref, div, rem
from cbjax_kernels.recurrence.spec import Matrices, RecurrenceSpec, Signals, Values


def decode(
    spec: RecurrenceSpec, rows: Rows, signals: Signals, matrices: Matrices, layer: Array
) -> tuple[Values, Matrices]:
    q, k, v = signals.split(spec)
    matrices_ref = jax.new_ref(matrices)
    results = plgpu.kernel(
        functools.partial(_recurrence_kernel, matrices_ref),
        out_type=jax.ShapeDtypeStruct(v.shape, jnp.float32),
        scratch_types={
            "matrix_smem": compute.operand(jnp.float32, WGMMA_ROWS, spec.key_dim),
            "result_smem": plgpu.SMEM((WGMMA_ROWS,), jnp.float32),
            "filled": plgpu.Barrier(),
        },
        grid=(v.size // WGMMA_ROWS,),
        grid_names=("i",),
        compiler_params=compute.COMPILER_PARAMS,
    )(
        jnp.stack([rows.slots, rows.q_lens * rows.kv_lens], axis=1, dtype=jnp.int32),
        layer[None],
        q,
        k,
        v,
        jnp.stack([jnp.exp(signals.log_decay), signals.rate], axis=-1),
    )
    return results.astype(signals.qkv.dtype), jax.freeze(matrices_ref)


def _recurrence_kernel(
    matrices: Ref,
    rows: Ref,
    layer: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    gates: Ref,
    out: Ref,
    *,
    matrix_smem: Ref,
    result_smem: Ref,
    filled: Ref,
) -> None:
    (key_heads, group, value_dim), i = v.shape[1:], lax.axis_index("i")
    i, block = div(i, value_dim // WGMMA_ROWS), rem(i, value_dim // WGMMA_ROWS)
    i, member = div(i, group), rem(i, group)
    row, head = div(i, key_heads), rem(i, key_heads)
    slot, length, part = rows[row, 0], rows[row, 1], pl.ds(block * WGMMA_ROWS, WGMMA_ROWS)

    def spread(vector: Array, axis: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, matrix_smem.shape, [axis]), WGMMA)

    @pl.when(length > 0)
    def _() -> None:
        stored = matrices.at[layer[0], slot, head, member, part]
        plgpu.copy_gmem_to_smem(stored, matrix_smem, filled)
        query, key = (spread(compute.load_vector(x.at[row, head], axis=1), 1) for x in (q, k))
        value = compute.load_vector(v.at[row, head, member, part], axis=0)
        decay, rate = (gates[row, head, member, field] for field in range(2))

        plgpu.barrier_wait(filled)
        matrix = compute.select(length > 1, plgpu.load(matrix_smem, layout=WGMMA), 0.0) * decay
        matrix += spread(rate * (value - (matrix * key).sum(axis=1)), 0) * key
        matrix_smem[...] = matrix
        compute.store_unswizzled(result_smem, (matrix * query).sum(axis=1))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(matrix_smem, stored)
        plgpu.copy_smem_to_gmem(result_smem, out.at[row, head, member, part])
        plgpu.wait_smem_to_gmem(0)
