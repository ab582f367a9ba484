"""One set of cases for every back end of the experts, each against all experts for all tokens."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cbjax_kernels import ExpertSpec, dense_experts, expert_backend, mix_experts
from cbjax_kernels.cards import ARCHITECTURES
from cbjax_kernels.experts.mosaic import MosaicExperts
from cbjax_kernels.experts.selfcheck import expert_cases
from cbjax_kernels.experts.sorting import sort_by_expert
from cbjax_kernels.experts.xla import XlaExperts
from tests.kernels import cases
from tests.kernels.cases import EXPERTS, LARGE_EXPERTS, check, in_float32

each_case = pytest.mark.parametrize("name", EXPERTS)


@each_case
def test_xla(name):
    check(in_float32(EXPERTS[name]), XlaExperts("cpu"))


@each_case
def test_xla_as_tiled_for_a_gpu(name):
    check(EXPERTS[name], XlaExperts("gpu"))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_xlas_gradient_is_the_references(platform):
    case = dataclasses.replace(EXPERTS["gpt-oss"], dtype="float32", held=3, tokens=300, skew=1)
    x, routes, weights = case.inputs()

    def gradients(mix):
        def loss(x, shares, weights):
            return jnp.sin(mix(case.spec, x, routes._replace(shares=shares), weights)).sum()

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1, 2)))(x, routes.shares, weights))

    ours = gradients(functools.partial(mix_experts, XlaExperts(platform)))
    for found, expected in zip(ours, gradients(dense_experts), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("skew", [0, 0.1, 9])
def test_the_tiles_hold_each_choice_once_and_no_idle_expert(skew):
    experts = (
        cases.experts(ExpertSpec(128, 2, 1), tokens=100, hidden=1, skew=skew).inputs()[1].experts
    )
    tokens, rows, tiles = jax.device_get(
        jax.jit(sort_by_expert, static_argnums=(1, 2))(experts, 128, 16)
    )
    pairs = [(tokens[first + n], expert) for expert, first, count in tiles for n in range(count)]
    assert sorted(pairs) == sorted((t, e) for t, own in enumerate(experts) for e in own)
    assert (tokens[rows] == np.arange(100)[:, None]).all()
    assert (tiles[:, 2] > 0).sum() == np.ceil(np.bincount(experts.ravel()) / 16).sum()


@pytest.mark.parametrize("card", ["sm_89", "sm_90", "sm_120"])
def test_the_self_check_reaches_each_size_of_tile(card):
    backend = MosaicExperts(ARCHITECTURES[card])
    batches = expert_cases(ExpertSpec(128, 8, 768), 2048, "bfloat16", False, backend.tile_sizes)
    assert tuple(backend.tile_size(x.spec, x.tokens) for x in batches) == backend.tile_sizes


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXPERTS | LARGE_EXPERTS)
@pytest.mark.parametrize("backend", ["mosaic", "xla"])
def test_on_the_card(backend, name):
    check((EXPERTS | LARGE_EXPERTS)[name], expert_backend(backend, jax.devices()[0]))
