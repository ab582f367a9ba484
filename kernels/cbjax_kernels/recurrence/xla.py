"""The gated delta rule in plain XLA: loops over the rows or chunks in use, a few of them a pass."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbjax_kernels.indexing import as_bits, put, take
from cbjax_kernels.recurrence.chunks import Chunk
from cbjax_kernels.recurrence.spec import Matrices, RecurrenceSpec, Signals, Values
from cbjax_kernels.rows import Load, Rows, spread_counts


@dataclasses.dataclass(frozen=True)
class XlaRecurrence:
    """The `RecurrenceBackend` in XLA. A pass takes `rows` decodes, or `chunks` chunks of prompts.

    Attributes:
        input_copies: How many arrays as large as its input the convolution keeps.
    """

    rows: int
    chunks: int
    chunk_size: int
    input_copies: int

    @classmethod
    def for_platform(cls, platform: str) -> Self:
        # A CPU pays for padding and fuses less, and an accelerator pays for each pass of a loop.
        return cls(2, 1, 32, 4) if platform == "cpu" else cls(32, 8, 64, 2)

    def obstacle(self, spec: RecurrenceSpec) -> None:
        return None

    def workspace(self, spec: RecurrenceSpec, load: Load) -> int:
        inputs = spec.key_heads * spec.channels
        copied = self.input_copies * load.itemsize * load.tokens
        convolution = inputs * (copied + 4 * spec.taps * load.rows)
        scores = spec.key_heads * spec.group * self.chunk_size
        chunks = 4 * self.chunks * self.chunk_size * (2 * inputs + 6 * scores)
        decodes = 2 * min(self.rows, load.rows) * spec.state_bytes
        return convolution + max(chunks + 3 * spec.state_bytes, decodes)

    def decode(self, spec: RecurrenceSpec, *batch: Any) -> tuple[Values, Matrices]:
        return _decode(spec, self.rows, *batch)

    def ragged(self, spec: RecurrenceSpec, *batch: Any) -> tuple[Values, Matrices]:
        return _ragged(spec, self.chunks, self.chunk_size, *batch)


def _decode(
    spec: RecurrenceSpec,
    together: int,
    rows: Rows,
    signals: Signals,
    matrices: Matrices,
    layer: Array,
) -> tuple[Values, Matrices]:
    count, slots = len(rows.slots), matrices.shape[1]
    together, (q, k, v) = min(together, count), signals.split(spec)

    # Results replace their values. XLA would allocate every layer's array of zeros up front.
    def run_pass(i: Array, carry: tuple[Values, Matrices]) -> tuple[Values, Matrices]:
        values, matrices = carry
        row = i * together + jnp.arange(together)
        slot, _, q_len, kv_len = (take(x, row) for x in rows)
        query, key, value, log_decay, rate = (take(x, row) for x in (q, k, values, *signals[1:]))
        has_past, decay = (kv_len > 1).reshape(-1, 1, 1, 1, 1), jnp.exp(log_decay)[..., None, None]
        # Without this, XLA copies all the old matrices, to read them beside writing the new.
        matrix = lax.optimization_barrier(take(matrices, (layer, slot)))
        both = jnp.einsum(
            "rhgvd,rhdn->rhgvn", matrix, jnp.stack([key, query], -1), precision="highest"
        )
        recalled, read = jnp.unstack(jnp.where(has_past, decay * both, 0), axis=-1)
        update = rate[..., None] * (value - recalled)
        result = read + update * (query * key).sum(axis=-1)[..., None, None]
        matrix = jnp.where(has_past, decay * matrix, 0) + update[..., None] * key[:, :, None, None]
        slot = jnp.where((q_len > 0) & (row < count), slot, slots)
        return put(values, row, result), put(matrices, (layer, slot), matrix)

    end = jnp.where(rows.q_lens > 0, jnp.arange(count) + 1, 0).max()
    results, matrices = lax.fori_loop(0, -(-end // together), run_pass, (v, matrices))
    return results.astype(signals.qkv.dtype), matrices


def _ragged(
    spec: RecurrenceSpec,
    together: int,
    size: int,
    rows: Rows,
    signals: Signals,
    matrices: Matrices,
    layer: Array,
) -> tuple[Values, Matrices]:
    """A pass prepares `together` chunks of `size` tokens at once, and applies them in order."""
    tokens, dtype = len(signals.qkv), signals.qkv.dtype
    size = min(size, tokens)
    counts = -(-rows.q_lens // size)
    capacity = (tokens + len(counts) * (size - 1)) // size
    owner, nth, used = spread_counts(counts, capacity + -capacity % together)
    own = Rows(*(x[owner] for x in rows))
    table = jnp.stack(
        [
            jnp.where(used, own.slots, matrices.shape[1]),
            own.q_starts + nth * size,
            jnp.where(used, own.q_lens - nth * size, 0),
            own.kv_lens - own.q_lens + nth * size,
        ]
    )

    def apply(matrices: Matrices, work: tuple[Chunk, Array, Array]) -> tuple[Matrices, Values]:
        chunk, slot, past = work
        matrix = lax.optimization_barrier(jnp.where(past > 0, take(matrices, (layer, slot)), 0))
        matrix, results = chunk.apply(matrix, dtype)
        return put(matrices, (layer, slot), matrix), results

    def run_pass(i: Array, carry: tuple[Array, Matrices]) -> tuple[Array, Matrices]:
        bits, matrices = carry
        slot, first, left, past = lax.dynamic_slice_in_dim(table, i * together, together, 1)
        is_own = jnp.arange(size) < left[:, None]
        token = jnp.where(is_own, first[:, None] + jnp.arange(size), tokens)
        inputs = Signals(*(jnp.take(x, token, axis=0, fill_value=0) for x in signals))
        chunks = jax.vmap(lambda chunk: Chunk.of(spec, chunk))(inputs)
        matrices, results = lax.scan(apply, matrices, (chunks, slot, past))
        return put(bits, token, as_bits(results)), matrices

    values = signals.qkv[..., 2 * spec.key_dim :].reshape(tokens, *spec.matrix_shape[:-1])
    passes = -(-counts.sum() // together)
    bits, matrices = lax.fori_loop(0, passes, run_pass, (as_bits(values), matrices))
    return bits.view(dtype), matrices
