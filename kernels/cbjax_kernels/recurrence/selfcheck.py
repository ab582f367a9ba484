"""Compares a back end of the recurrent layers with the reference, from states that are all NaN."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbjax_kernels.comparison import Case, worst_error
from cbjax_kernels.recurrence.api import RecurrenceBackend, recur
from cbjax_kernels.recurrence.reference import stepwise_recurrence
from cbjax_kernels.recurrence.spec import RecurrenceSpec, Signals, States
from cbjax_kernels.rows import Rows

# A kind of step, and its rows as (sequence, new tokens).
Step = tuple[Literal["prefill", "decode", "mixed"], tuple[tuple[int, int], ...]]

SLOTS = 2, 0, 3, 0  # Of the four sequences. The last takes over the slot of the poisoned one.
POISONED, IDLE_SLOT, ROWS = 1, 1, 8


@dataclasses.dataclass(frozen=True)
class RecurrenceCase(Case):
    """Steps of four sequences through the second of two layers. One sequence is all NaN."""

    spec: RecurrenceSpec
    steps: tuple[Step, ...]
    dtype: str

    def inputs(self) -> tuple[Any, ...]:
        """Some heads forget at once and some hardly at all, and neighbouring keys are alike."""
        random, spec = np.random.default_rng(0), self.spec
        length = max(
            sum(new for _, rows in self.steps for sequence, new in rows if sequence == own)
            for own in range(len(SLOTS))
        )
        heads = len(SLOTS), length, spec.key_heads, spec.group
        qkv = random.standard_normal((*heads[:-1], spec.channels)) + 1
        qkv[POISONED] = np.nan
        speeds = np.geomspace(1e-3, 30, spec.key_heads * spec.group).reshape(heads[2:])
        gates = -speeds * random.uniform(size=heads), random.uniform(size=heads)
        filters = random.uniform(-0.5, 1, (spec.key_heads, spec.channels, spec.taps))
        signals = [qkv.astype(jnp.dtype(self.dtype)), *(x.astype(np.float32) for x in gates)]
        return Signals._make(signals), filters.astype(np.float32)

    def compare(self, backend: RecurrenceBackend, /, *inputs: Any) -> Array:
        """A write to another layer or to an idle slot counts as an infinite error."""
        sequences, filters = inputs
        expected = jax.vmap(lambda x: stepwise_recurrence(self.spec, x, filters))(sequences)
        expected = expected.astype(jnp.float32)
        states = jax.tree.map(lambda x: x + jnp.nan, States.zeros(self.spec, 2, len(SLOTS)))
        errors, done = [], [0] * len(SLOTS)
        for kind, parts in self.steps:
            rows = np.zeros((ROWS, 4), np.int32)
            tokens: list[tuple[int, int]] = []  # (sequence, position)
            for row, (sequence, new) in enumerate(parts):
                rows[row] = SLOTS[sequence], len(tokens), new, done[sequence] + new
                tokens += [(sequence, done[sequence] + nth) for nth in range(new)]
                done[sequence] += new
            padded = tuple(np.transpose(tokens + [(POISONED, 0)] * (-len(tokens) % ROWS)))
            batch = Rows._make(rows.T), Signals._make(x[padded] for x in sequences)
            found, states = recur(backend, self.spec, kind, *batch, filters, states, jnp.int32(1))
            for (sequence, new), (_, start, _, end) in zip(parts, rows, strict=False):
                if sequence != POISONED:
                    own = found[start : start + new], expected[sequence, end - new : end]
                    errors.append(worst_error(*(x.ravel() for x in own)))
        untouched = [jnp.isnan(x[0]).all() & jnp.isnan(x[1, IDLE_SLOT]).all() for x in states]
        return jnp.where(jnp.array(untouched).all(), jnp.array(errors).max(), jnp.inf)


def recurrence_cases(spec: RecurrenceSpec, dtype: str) -> list[RecurrenceCase]:
    """Decodes, which are all that has a Mosaic GPU kernel. Only the number of heads shrinks."""
    first, later = ((0, 1), (1, 1), (2, 1)), ((2, 1), (3, 1), (0, 1))
    spec = dataclasses.replace(spec, key_heads=min(spec.key_heads, 2))
    return [RecurrenceCase(spec, (("decode", first), ("decode", later), ("decode", later)), dtype)]
