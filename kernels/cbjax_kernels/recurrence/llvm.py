"""The gated delta rule on a CPU, one token at a time, on each head's matrix in place.

The rows of a matrix do not interact. So a few of them stay in registers through all of a
sequence's new tokens, and each is read once and written once.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from cbjax_kernels.cpus import Cpu
from cbjax_kernels.llvm import vectors
from cbjax_kernels.llvm.launch import Kernel, Stage
from cbjax_kernels.llvm.tracing import Ref, Value, Variable, clip, fma, loop, when, where
from cbjax_kernels.recurrence.spec import Matrices, RecurrenceSpec, Signals, Values
from cbjax_kernels.rows import Load, Rows


@dataclasses.dataclass(frozen=True)
class LlvmRecurrence:
    """The `RecurrenceBackend` for a CPU."""

    cpu: Cpu

    def obstacle(self, spec: RecurrenceSpec) -> None:
        return None

    def workspace(self, spec: RecurrenceSpec, load: Load) -> int:
        """The convolution's result, and Q, K and V from it, in float32."""
        return 2 * 4 * load.tokens * spec.key_heads * spec.channels

    def decode(
        self, spec: RecurrenceSpec, rows: Rows, signals: Signals, matrices: Matrices, layer: Array
    ) -> tuple[Values, Matrices]:
        in_order = rows._replace(q_starts=jnp.arange(len(rows.slots)))
        return self.ragged(spec, in_order, signals, matrices, layer)

    def ragged(
        self, spec: RecurrenceSpec, rows: Rows, signals: Signals, matrices: Matrices, layer: Array
    ) -> tuple[Values, Matrices]:
        q, k, v = signals.split(spec)
        gates = jnp.stack([jnp.exp(signals.log_decay), signals.rate], axis=-1, dtype=jnp.float32)
        table = jnp.stack(rows, axis=1, dtype=jnp.int32)
        kernel = _kernel(self.cpu, spec.key_dim, spec.value_dim)
        # The results replace the values.
        inputs = v, matrices, table, layer.astype(jnp.int32), q, k, gates
        results, matrices = kernel(*inputs, results=[v, matrices], aliases={0: 0, 1: 1})
        return results.astype(signals.qkv.dtype), matrices


@functools.cache
def _kernel(cpu: Cpu, key_dim: int, value_dim: int) -> Kernel:
    def count(values: Ref, matrices: Ref, table: Ref, *others: Ref) -> Value:
        return table.shape(0) * values.shape(1) * values.shape(2)

    stage = Stage(functools.partial(_run_head, cpu, key_dim, value_dim), count)
    dtypes = ["float32"] * 2 + ["int32"] * 2 + ["float32"] * 5
    return Kernel(cpu, [stage], dtypes, inputs=7)


def _run_head(
    cpu: Cpu,
    key_dim: int,
    value_dim: int,
    item: Value,
    values: Ref,
    matrices: Ref,
    table: Ref,
    layer: Ref,
    queries: Ref,
    keys: Ref,
    gates: Ref,
    *same_as_inputs: Ref,
) -> None:
    """Runs one row of the batch through one value head. A bad row is cut to the arrays' bounds."""
    tokens, key_heads, group = (values.shape(axis) for axis in range(3))
    heads = key_heads * group
    row = table.at(4 * (item // heads))
    head = item % heads
    slot = clip(row[0], 0, matrices.shape(1) - 1)
    first = clip(row[1], 0, tokens)
    new = clip(row[2], 0, tokens - first)
    has_past = row[3] > new
    state = clip(layer[0], 0, matrices.shape(0) - 1) * matrices.shape(1) + slot
    matrix = matrices.at((state * heads + head) * (value_dim * key_dim))

    pieces = [(start, min(cpu.lanes, key_dim - start)) for start in range(0, key_dim, cpu.lanes)]
    # A row's steps depend on each other, so several rows run side by side if the registers allow.
    most_rows = max(cpu.registers * 3 // 4 // len(pieces), 1)
    together = next(n for n in range(min(most_rows, 4), 0, -1) if value_dim % n == 0)

    def load(ref: Ref) -> list[Value]:
        return [ref.load(start, cpu.lanes, count) for start, count in pieces]

    def dot(xs: list[Value], ys: list[Value]) -> Value:
        total = xs[0] * ys[0]
        for x, y in zip(xs[1:], ys[1:], strict=True):
            total = fma(x, y, total)
        return vectors.across(Value.__add__, total)

    with when(new > 0):
        for top in loop(0, value_dim, together):
            stored = [matrix.at((top + n) * key_dim) for n in range(together)]
            held = [[Variable(where(has_past, x, 0.0)) for x in load(ref)] for ref in stored]
            for token in loop(first, first + new):
                key_offset = (token * key_heads + head // group) * key_dim
                key = load(keys.at(key_offset))
                query = load(queries.at(key_offset))
                gate = gates.at(2 * (token * heads + head))
                own = values.at((token * heads + head) * value_dim + top)
                for n, parts in enumerate(held):
                    decayed = [part.value * gate[0] for part in parts]
                    change = (own[n] - dot(decayed, key)) * gate[1]
                    updated = [fma(change, k, x) for k, x in zip(key, decayed, strict=True)]
                    own[n] = dot(updated, query).lane(0)
                    for part, x in zip(parts, updated, strict=True):
                        part.value = x
            for ref, parts in zip(stored, held, strict=True):
                for (start, count), part in zip(pieces, parts, strict=True):
                    ref.store(start, part.value, count)
