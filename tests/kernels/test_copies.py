"""The pipeline's waits for cp.async, which the interpreter lacks, against a model of cp.async."""

import itertools
from collections import deque
from unittest import mock

import jax
import numpy as np
import pytest

from cbjax_kernels.cards import ARCHITECTURES
from cbjax_kernels.mosaic import copies


@pytest.mark.parametrize(("depth", "parts"), [(2, 1), (4, 1), (2, 2), (3, 4), (4, 2), (4, 12)])
def test_a_part_has_landed_when_it_is_taken_and_the_ring_stays_full(depth, parts):
    """In the model a copy lands as late as it may, and spoils its target when it starts."""
    flying, memory = deque(), {}

    def start(source, target, oob_mode):
        flying.append((source, target))
        memory[target] = None

    def wait(leaving):
        while len(flying) > leaving:
            source, target = flying.popleft()
            memory[target] = source

    def strips_of(index, part, slot):
        return [((int(index), part, n), (int(slot), n)) for n in range(strips)]

    cp_async = mock.Mock(copy_gmem_to_smem=start, wait_gmem_to_smem=wait)
    for strips, passes in itertools.product((1, 3), (1, 2, 5)):
        lo, hi = np.int32(7), np.int32(7 + passes)
        ring = copies.Pipeline(ARCHITECTURES["sm_80"], depth, parts, lo, hi, strips_of, None)
        with mock.patch.object(copies, "plgpu", cp_async), jax.disable_jit():
            ring.fill([("queries", "q")])
            for taken, (index, part) in enumerate(itertools.product(range(lo, hi), range(parts))):
                with ring.take(np.int32(index), part) as slot:
                    assert memory["q"] == "queries"
                    for source, target in strips_of(index, part, slot):
                        assert memory[target] == source
                    if taken + depth <= passes * parts:
                        assert len(flying) == (depth - 1) * strips
        assert not flying, "a copy outlasts the loop, whose memory the result reuses"
