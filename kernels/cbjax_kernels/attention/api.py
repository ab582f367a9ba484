"""The back ends, and their attention API: plan a batch once, then call the plan in every layer."""

from typing import Any, Protocol

import jax.numpy as jnp
from jax.typing import DTypeLike

from cbjax_kernels.attention.pool import PagedKV
from cbjax_kernels.attention.spec import AttentionSpec, Heads, KeysOrValues, Rows, Sinks
from cbjax_kernels.experts.api import ExpertBackend
from cbjax_kernels.hopper import hopper_obstacle
from cbjax_kernels.indexing import put, take
from cbjax_kernels.recurrence.api import RecurrenceBackend
from cbjax_kernels.xla import XlaBackend


class FlatAttention(Protocol):
    def __call__(
        self, q: Heads, k: KeysOrValues, v: KeysOrValues, sinks: Sinks = None
    ) -> Heads: ...


class PagedAttention(Protocol):
    def __call__(self, q: Heads, kv: PagedKV, sinks: Sinks = None) -> Heads: ...


class Backend(ExpertBackend, RecurrenceBackend, Protocol):
    """Plans attention for a batch of `tokens` tokens, a multiple of 8.

    The pool must already hold the batch's own K and V. The result is undefined at tokens that
    belong to no row. No sequence's values, not even NaN, reach another's result.
    """

    def plan_prefill(self, spec: AttentionSpec, rows: Rows, tokens: int) -> FlatAttention:
        """For rows with no past: `kv_lens == q_lens`."""

    def plan_decode(self, spec: AttentionSpec, rows: Rows) -> PagedAttention:
        """For rows with at most one new token, that of row `i` being token `i`."""

    def plan_ragged(self, spec: AttentionSpec, rows: Rows, tokens: int) -> PagedAttention:
        """For any rows."""


def plan_mixed(backend: Backend, spec: AttentionSpec, rows: Rows, tokens: int) -> PagedAttention:
    """Sends rows with one new token to the decode kernel, and the others to the ragged one."""
    single = rows.q_lens == 1
    singles = rows._replace(q_starts=jnp.arange(len(single)), q_lens=single.astype(jnp.int32))
    decode = backend.plan_decode(spec, singles)
    chunks = rows._replace(q_lens=jnp.where(single, 0, rows.q_lens))
    ragged = backend.plan_ragged(spec, chunks, tokens)
    at = jnp.where(single, rows.q_starts, tokens)

    def attend(q: Heads, kv: PagedKV, sinks: Sinks = None) -> Heads:
        decoded = decode(take(q, at), kv, sinks)
        return put(ragged(q, kv, sinks), at, decoded)

    return attend


def select_backend(name: str, device: Any) -> Backend:
    """The back end called "xla" or "mosaic", tuned for a JAX device."""
    if name == "xla":
        return XlaBackend.for_platform(device.platform)
    if name == "mosaic":
        from cbjax_kernels.mosaic import MosaicBackend  # Needs a recent JAX.

        return MosaicBackend(multiprocessors=device.core_count)
    raise ValueError(f"the back ends are 'xla' and 'mosaic', not {name!r}")


def mosaic_obstacle(
    device: Any, dtype: DTypeLike, head_dim: int, page_size: int, lanes: int
) -> str | None:
    """Why the Mosaic GPU kernels cannot serve a layer, or None if they can."""
    if obstacle := hopper_obstacle(device, dtype):
        return obstacle
    if head_dim > 256 or lanes % 64:
        return f"they need heads of 64, 128, 192 or 256 in every layer, and here are {head_dim}"
    if page_size % 16:
        return f"they need pages in multiples of 16 tokens, and page_size is {page_size}"
    return None
