"""One set of batches for every back end of the recurrent layers, against one token at a time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cbjax_kernels import (
    RecurrenceSpec,
    Rows,
    Signals,
    States,
    dense_recurrence,
    recur,
    select_backend,
    stepwise_recurrence,
)
from cbjax_kernels.xla import XlaBackend
from tests.kernels.cases import TOLERANCE
from tests.kernels.hopper import (
    described_h100,
    interpreted,
    needs_cuda_compiler,
    needs_mosaic,
    on_device,
    small_card,
)

SMALL, WIDE = RecurrenceSpec(2, 3, 8, 12, taps=4), RecurrenceSpec(2, 2, 128, 128, taps=4)
NARROW = RecurrenceSpec(1, 1, 64, 64, taps=2)
# Each step's kind, and its rows as (sequence, new tokens). Sequence 1 is all NaN, and sequence 3
# takes over its slot.
STEPS = [
    ("prefill", [(0, 70), (1, 9), (2, 1)]),
    ("mixed", [(1, 1), (2, 2), (0, 67)]),
    ("decode", [(2, 1), (3, 1), (0, 1)]),
    ("mixed", [(0, 1), (2, 1), (3, 40)]),
    ("decode", [(3, 1)]),
]
SLOTS, LENGTH, ROWS = [2, 0, 3, 0], 140, 8

reference = jax.jit(stepwise_recurrence, static_argnums=0)


def draw(spec, dtype, seed):
    """Some heads forget at once and some hardly at all, and neighbouring keys are alike."""
    rng, heads = np.random.default_rng(seed), (LENGTH, spec.key_heads, spec.group)
    qkv = rng.standard_normal((LENGTH, spec.key_heads, spec.channels)) + 1
    speeds = np.geomspace(1e-3, 30, spec.key_heads * spec.group).reshape(heads[1:])
    gates = -speeds * rng.uniform(size=heads), rng.uniform(size=heads)
    return Signals(qkv.astype(jnp.dtype(dtype)), *map(np.float32, gates))


def filters_for(spec):
    shape = spec.key_heads, spec.channels, spec.taps
    return np.float32(np.random.default_rng(9).uniform(-0.5, 1, shape))


def batches(spec, dtype):
    """Yields (kind, rows, signals), and for each row what the reference makes of its tokens."""
    sequences, done = [draw(spec, dtype, seed) for seed in range(4)], [0] * 4
    exact = [jax.tree.map(np.float32, x) for x in sequences]
    expected = [np.asarray(reference(spec, x, filters_for(spec))) for x in exact]
    sequences[1].qkv[:] = np.nan
    for kind, parts in STEPS:
        tokens = ROWS if kind == "decode" else 88
        flat = Signals(*(np.full((tokens, *x.shape[1:]), np.nan, x.dtype) for x in sequences[0]))
        rows, answers, at = np.zeros((ROWS, 4), np.int32), [], 0
        for row, (i, new) in enumerate(parts):
            own, done[i] = slice(done[i], done[i] + new), done[i] + new
            for target, source in zip(flat, sequences[i], strict=True):
                target[at : at + new] = source[own]
            rows[row] = SLOTS[i], at, new, done[i]
            answers += [(slice(at, at + new), expected[i][own])] * (i != 1)
            at += new
        yield (kind, Rows(*rows.T), flat), answers


def spoiled_states(spec):
    return jax.tree.map(lambda x: x + np.nan, States.zeros(spec, layers=2, slots=4))


def check_close(found, expected, dtype):
    error = np.linalg.norm(np.float32(found) - expected) / np.linalg.norm(expected)
    assert error < TOLERANCE[dtype]


def check(backend, spec, dtype):
    states = spoiled_states(spec)
    for batch, answers in batches(spec, dtype):
        results, states = recur(backend, spec, *batch, filters_for(spec), states, np.int32(1))
        for tokens, expected in answers:
            check_close(np.asarray(results)[tokens], expected, dtype)
    for array in jax.device_get(states):
        assert np.isnan(array[0]).all(), "it wrote to another layer"
        assert np.isnan(array[1, 1]).all(), "it wrote to an idle slot"


@pytest.mark.parametrize(
    ("platform", "spec", "dtype"),
    [
        ("cpu", SMALL, "float32"),
        ("gpu", dataclasses.replace(SMALL, taps=1), "bfloat16"),
    ],
)
def test_xla(platform, spec, dtype):
    check(XlaBackend.for_platform(platform), spec, dtype)


def test_the_training_pass_and_its_gradient():
    def outcome(rule):
        def loss(signals, filters):
            results = rule(SMALL, signals, filters)
            return jnp.sin(9 * results).sum(), results

        with_gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
        return jax.tree.leaves(with_gradient(draw(SMALL, "float32", 0), filters_for(SMALL)))

    for pair in zip(outcome(dense_recurrence), outcome(stepwise_recurrence), strict=True):
        check_close(*pair, "float32")


@pytest.mark.slow
@needs_mosaic
def test_mosaic_interpreted_without_races():
    with interpreted():
        check(small_card(), dataclasses.replace(WIDE, key_dim=64), "bfloat16")


@pytest.mark.slow
@needs_mosaic
@needs_cuda_compiler
@pytest.mark.parametrize("spec", [WIDE, NARROW], ids=["wide", "narrow"])
def test_mosaic_compiles_for_sm_90(spec):
    device = described_h100()
    *_, ((kind, *batch), _) = batches(spec, "bfloat16")
    arrays = on_device((*batch, filters_for(spec), spoiled_states(spec), np.int32(1)), device)
    program = recur.lower(select_backend("mosaic", device), spec, kind, *arrays).compile()
    assert "mosaic_gpu" in program.as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [WIDE, NARROW], ids=["wide", "narrow"])
@pytest.mark.parametrize("backend", ["mosaic", "xla"])
def test_on_the_card(backend, spec):
    check(select_backend(backend, jax.devices()[0]), spec, "bfloat16")
