"""One set of cases for every back end of the experts, each against all experts for all tokens."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cbjax_kernels import (
    ExpertSpec,
    ExpertWeights,
    Routes,
    dense_experts,
    mix_experts,
    select_backend,
)
from cbjax_kernels.experts.sorting import sort_by_expert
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


@dataclasses.dataclass(frozen=True)
class Case:
    """Under a `skew`, all tokens favour the last experts. Only `held` have weights here."""

    name: str
    spec: ExpertSpec
    tokens: int
    hidden: int = 128
    skew: float = 0
    held: int | None = None
    bias: bool = False
    dtype: str = "bfloat16"

    def __str__(self):
        return self.name

    def draw(self):
        rng, (count, chosen, inner, *_) = np.random.default_rng(0), dataclasses.astuple(self.spec)

        def normal(*shape, scale=1.0):
            return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(self.dtype))

        held = self.held or count
        scores = rng.standard_normal((self.tokens, count)) + self.skew * np.arange(count)
        experts = np.int32(np.argsort(-scores)[:, :chosen] - (count - held) // 2)
        weights = ExpertWeights(
            normal(held, 2, inner, self.hidden, scale=2 * self.hidden**-0.5),
            normal(held, self.hidden, inner, scale=inner**-0.5),
            normal(held, 2, inner) if self.bias else None,
        )
        routes = Routes(experts, rng.uniform(0.2, 1, experts.shape).astype(np.float32))
        return normal(self.tokens, self.hidden), routes, weights

    def check(self, backend):
        """The first token is NaN, and so are the experts that nobody chose."""
        x, routes, weights = self.draw()
        expected = np.asarray(reference(self.spec, np.float32(x), routes, weights))[1:]
        x[0] = np.nan
        weights.down[np.setdiff1d(np.arange(len(weights.down)), routes.experts)] = np.nan
        found = np.asarray(mix_experts(backend, self.spec, x, routes, weights), np.float32)[1:]
        error, size = (np.linalg.norm(y, axis=1) for y in (found - expected, expected))
        assert (error <= TOLERANCE[self.dtype] * size).all()


reference = jax.jit(dense_experts, static_argnums=0)

CASES = [
    Case("decode", ExpertSpec(12, 2, 64), tokens=8, hidden=384),
    Case("all-to-the-same", ExpertSpec(8, 2, 64, "relu"), tokens=56, skew=9, dtype="float16"),
    Case("prompts", ExpertSpec(3, 2, 128, "gelu"), tokens=200, hidden=256, skew=1),
    Case("gpt-oss", ExpertSpec(4, 3, 64, "silu", 1.702, 2.0, 1), 24, hidden=192, bias=True),
    Case("some-held-elsewhere", ExpertSpec(6, 2, 64), tokens=40, held=2),
]
# Too large to interpret.
LARGE_CASES = [
    Case("qwen3-decode", ExpertSpec(128, 8, 768), tokens=64, hidden=2048),
    Case("qwen3-prompts", ExpertSpec(32, 8, 768), tokens=1024, hidden=2048, skew=0.05),
    Case("gpt-oss-20b", ExpertSpec(8, 4, 2880, "silu", 1.702, 7.0, 1), 256, 2880, bias=True),
]
each_case = pytest.mark.parametrize("case", CASES, ids=str)


@each_case
def test_xla(case):
    dataclasses.replace(case, dtype="float32").check(XlaBackend.for_platform("cpu"))


@each_case
def test_xla_as_tiled_for_a_gpu(case):
    case.check(XlaBackend.for_platform("gpu"))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_xlas_gradient_is_the_references(platform):
    case = dataclasses.replace(CASES[3], dtype="float32", held=3, tokens=300, skew=1)
    x, routes, weights = case.draw()

    def gradients(mix):
        def loss(x, shares, weights):
            return jnp.sin(mix(case.spec, x, routes._replace(shares=shares), weights)).sum()

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1, 2)))(x, routes.shares, weights))

    ours = gradients(functools.partial(mix_experts, XlaBackend.for_platform(platform)))
    for found, expected in zip(ours, gradients(dense_experts), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("skew", [0, 0.1, 9])
def test_the_tiles_hold_each_choice_once_and_no_idle_expert(skew):
    experts = Case("", ExpertSpec(128, 2, 1), tokens=100, hidden=1, skew=skew).draw()[1].experts
    tokens, rows, tiles = jax.device_get(
        jax.jit(sort_by_expert, static_argnums=(1, 2))(experts, 128, 16)
    )
    pairs = [(tokens[first + n], expert) for expert, first, count in tiles for n in range(count)]
    assert sorted(pairs) == sorted((t, e) for t, own in enumerate(experts) for e in own)
    assert (tokens[rows] == np.arange(100)[:, None]).all()
    assert (tiles[:, 2] > 0).sum() == np.ceil(np.bincount(experts.ravel()) / 16).sum()


@pytest.mark.slow
@needs_mosaic
@each_case
def test_mosaic_interpreted_without_races(case):
    with interpreted():
        case.check(small_card())


@pytest.mark.slow
@needs_mosaic
def test_mosaic_interpreted_with_its_own_products():
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter has no products into given sums before jax 0.12")
    with interpreted(visible_products=False):
        CASES[3].check(small_card())


@pytest.mark.slow
@needs_mosaic
@needs_cuda_compiler
@each_case
def test_mosaic_compiles_for_sm_90(case):
    device = described_h100()
    arguments = select_backend("mosaic", device), case.spec, *on_device(case.draw(), device)
    text = mix_experts.lower(*arguments).compile().as_text()
    assert text.count('custom_call_target="mosaic_gpu') == 2


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES + LARGE_CASES, ids=str)
@pytest.mark.parametrize("backend", ["mosaic", "xla"])
def test_on_the_card(backend, case):
    case.check(select_backend(backend, jax.devices()[0]))
