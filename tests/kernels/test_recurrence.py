"""One set of batches for every back end of the recurrent layers, against one token at a time."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from cbjax_kernels import RecurrenceSpec, dense_recurrence, recurrence_backend, stepwise_recurrence
from cbjax_kernels.comparison import TOLERANCE, worst_error
from cbjax_kernels.recurrence.selfcheck import RecurrenceCase, recurrence_cases
from cbjax_kernels.recurrence.xla import XlaRecurrence
from tests.kernels.cases import RECURRENCE, STEPS, check

SMALL = RecurrenceSpec(2, 3, 8, 12, taps=4)


@pytest.mark.parametrize(
    ("platform", "spec", "dtype"),
    [
        ("cpu", SMALL, "float32"),
        ("gpu", dataclasses.replace(SMALL, taps=1), "bfloat16"),
    ],
)
def test_xla(platform, spec, dtype):
    check(RecurrenceCase(spec, STEPS, dtype), XlaRecurrence.for_platform(platform))


def test_the_self_check_passes_a_right_kernel_on_small_heads_in_bfloat16():
    (case,) = recurrence_cases(RecurrenceSpec(2, 2, 16, 8, taps=3), "bfloat16")
    check(case, recurrence_backend("llvm", jax.devices("cpu")[0]))


def test_the_training_pass_and_its_gradient():
    sequences, filters = RecurrenceCase(SMALL, STEPS, "float32").inputs()

    def outcome(rule):
        def loss(signals, filters):
            results = rule(SMALL, signals, filters)
            return jnp.sin(9 * results).sum(), results

        with_gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
        return jax.tree.leaves(with_gradient(jax.tree.map(lambda x: x[0], sequences), filters))

    for found, expected in zip(
        outcome(dense_recurrence), outcome(stepwise_recurrence), strict=True
    ):
        assert worst_error(found.ravel(), expected.ravel()) < TOLERANCE["float32"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECURRENCE)
@pytest.mark.parametrize("backend", ["mosaic", "xla"])
def test_on_the_card(backend, name):
    check(RECURRENCE[name], recurrence_backend(backend, jax.devices()[0]))
