"""Attention on a CPU: one kernel for prompts, decodes and drafts, which reads pages in place."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from cbjax_kernels.attention.llvm import work
from cbjax_kernels.attention.llvm.blocks import Blocks
from cbjax_kernels.attention.pool import PagedKV
from cbjax_kernels.attention.spec import AttentionSpec, Heads, KeysOrValues, Sinks
from cbjax_kernels.cpus import Cpu
from cbjax_kernels.fp8 import FP8
from cbjax_kernels.rows import Load, Rows


@dataclasses.dataclass(frozen=True)
class LlvmAttention:
    """The `AttentionBackend` for a CPU. It computes in float32, whatever the dtype."""

    cpu: Cpu
    has_one_kernel = True

    def obstacle(self, spec: AttentionSpec, page_size: int, lanes: int, width: int = 1) -> None:
        return None

    def workspace(self, spec: AttentionSpec, page_size: int, load: Load) -> int:
        blocks = Blocks(self.cpu, spec.group, spec.head_dim)
        partials = work.room_for_partials(load.tokens, load.longest)
        return 4 * partials * spec.kv_heads * spec.group * blocks.state_size

    def plan_prefill(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        def attend(q: Heads, k: KeysOrValues, v: KeysOrValues, sinks: Sinks = None) -> Heads:
            # The step's own K and V are a pool with pages of one token.
            pool = jnp.stack([k, v][: spec.sides], axis=2).reshape(tokens, -1, 1, spec.head_dim)
            table = rows.token_indices(tokens, padding=0)[:, :, None]
            numbered = rows._replace(slots=jnp.arange(len(rows.slots)))
            return self._attend(spec, numbered, q, PagedKV(pool, table, jnp.int32(0)), sinks)

        return attend

    def plan_decode(self, spec: AttentionSpec, rows: Rows, width: int = 1) -> Callable[..., Heads]:
        spaced = rows._replace(q_starts=jnp.arange(len(rows.slots)) * width)
        return functools.partial(self._attend, spec, spaced)

    def plan_ragged(self, spec: AttentionSpec, rows: Rows, tokens: int) -> Callable[..., Heads]:
        return functools.partial(self._attend, spec, rows)

    def _attend(
        self, spec: AttentionSpec, rows: Rows, q: Heads, kv: PagedKV, sinks: Sinks = None
    ) -> Heads:
        _, _, page_size, lanes = kv.pool.shape
        blocks = Blocks(self.cpu, spec.group, spec.head_dim, spec.soft_cap is not None)
        # A pool of integers holds the bits of floats.
        pool_dtype = {"uint8": FP8.name, "uint16": q.dtype.name}.get(kv.pool.dtype.name)
        kernel = work.kernel(blocks, pool_dtype or kv.pool.dtype.name, page_size, lanes, spec.sides)

        wide = q.astype(jnp.float32)
        no_sinks = jnp.full(q.shape[1:3], -jnp.inf)
        inputs: list[Array] = [
            wide,
            jnp.stack(rows, axis=1, dtype=jnp.int32),
            kv.pool,
            kv.table.astype(jnp.int32),
            kv.first_tile.astype(jnp.int32),
            jnp.int32(spec.window or 2**31 - 1),
            jnp.array([spec.scale, spec.soft_cap or 0], jnp.float32),
            (no_sinks if sinks is None else sinks).astype(jnp.float32),
        ]
        scratch = work.scratch_shapes(blocks, len(q), len(rows.slots), spec.kv_heads, kv)
        out, *_ = kernel(*inputs, results=[wide, *scratch], aliases={0: 0})
        return out.astype(q.dtype)
