"""One set of cases for every back end, each against dense attention."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cbjax_kernels import AttentionSpec, PagedKV, Rows, dense_attention, select_backend, write_kv
from cbjax_kernels.xla import XlaBackend
from tests.kernels.cases import CASES, LARGE_CASES, Case, Problem
from tests.kernels.hopper import (
    described_h100,
    interpreted,
    needs_cuda_compiler,
    needs_mosaic,
    on_device,
    small_card,
)

each_case = pytest.mark.parametrize("case", CASES, ids=str)


def run(case, backend):
    problem = Problem(case)
    problem.check(case.attention(backend)(*problem.arguments))


def test_the_reference_is_jax_attention():
    q, k, v = np.random.default_rng(0).standard_normal((3, 20, 2, 3, 16), np.float32)
    k, v = k[:, :, 0], v[:, :, 0]
    expected = jax.nn.dot_product_attention(
        q.reshape(20, 6, 16), k, v, scale=0.4, is_causal=True, local_window_size=(6, 0)
    )
    found = dense_attention(AttentionSpec(2, 3, 16, scale=0.4, window=7), q[-9:], k, v)
    np.testing.assert_allclose(found.reshape(9, 6, 16), expected[-9:], atol=1e-5)


def test_the_reference_caps_scaled_scores():
    spec = AttentionSpec(1, 1, 1, scale=2.0, soft_cap=3.0)
    found = dense_attention(spec, jnp.ones((1, 1, 1, 1)), *np.float32([[[[0]], [[1]]]] * 2))
    assert found.item() == pytest.approx(1 / (1 + np.exp(-3 * np.tanh(2 / 3))))


def test_the_references_sink_takes_weight_and_gives_nothing():
    ones = jnp.ones((1, 1, 1))
    found = dense_attention(AttentionSpec(1, 1, 1, 2.0), ones[None], ones, ones, 3 * ones[0])
    assert found.item() == pytest.approx(np.exp(2) / (np.exp(2) + np.exp(3)))


@each_case
def test_xla(case):
    run(dataclasses.replace(case, dtype="float32"), XlaBackend.for_platform("cpu"))


@pytest.mark.slow
@each_case
def test_xla_as_tiled_for_a_gpu(case):
    run(case, XlaBackend.for_platform("gpu"))


@pytest.mark.slow
@needs_mosaic
@each_case
def test_mosaic_interpreted_without_races(case):
    with interpreted():
        run(case, small_card())


@pytest.mark.slow
@needs_mosaic
def test_a_planted_race_is_caught(monkeypatch):
    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.commit_smem", lambda: None)
    with pytest.raises(Exception, match=r"(?i)\brace\b"), interpreted():
        run(Case("short", "decode", ((1, 9),)), small_card())
    jax._src.dispatch.runtime_tokens.clear()  # Or later callbacks would inherit the error.


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize("case", [case for case in CASES if case.head_dim == 256], ids=str)
def test_mosaic_interpreted_with_its_own_products(case):
    if case.kind != "decode" and jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter has no products from registers before jax 0.12")
    with interpreted(visible_products=False):
        run(case, small_card())


@pytest.mark.slow
@needs_mosaic
@needs_cuda_compiler
@each_case
def test_mosaic_compiles_for_sm_90(case):
    device = described_h100()
    arguments = on_device(Problem(case).arguments, device)
    program = case.attention(select_backend("mosaic", device)).lower(*arguments).compile()
    assert "mosaic_gpu" in program.as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES + LARGE_CASES, ids=str)
def test_mosaic_on_the_card(case):
    run(case, select_backend("mosaic", jax.devices()[0]))


@needs_mosaic
@pytest.mark.parametrize(
    "lengths", [[32768] + [512] * 63, [32768] + [0] * 7, [384] * 512, [8192] * 32, [0] * 8]
)
def test_decode_work_is_shared_by_real_lengths(lengths):
    from cbjax_kernels.attention.mosaic import decode

    lengths = np.int32(lengths)
    numbers = np.arange(len(lengths), dtype=np.int32)
    rows = Rows(numbers, numbers, np.minimum(lengths, 1), lengths)
    work = jax.device_get(decode.plan(AttentionSpec(8, 4, 128, 1.0), 132, rows))
    row, sizes = work.splits[:, 0], work.splits[:, 5] - work.splits[:, 4]
    blocks = lengths // decode.BLOCK
    np.testing.assert_array_equal(np.bincount(row, sizes, len(lengths)), blocks)
    fair_share = blocks.sum() / (132 * 3 // 8)
    assert sizes.max() <= max(2 * fair_share, 2 * decode.MIN_SPLIT)
    split_rows = np.flatnonzero(np.bincount(row[sizes > 0], minlength=1) > 1)
    assert sorted(work.merges[work.merges[:, 2] > 0, 0]) == split_rows.tolist()


def test_write_kv_follows_the_documented_layout_and_skips_padding():
    table = np.int32([[[0, 0, 0], [0, 0, 0]], [[5, 1, 3], [2, 6, 4]]])
    kv = PagedKV(jnp.zeros((7, 4, 4, 2)), table, jnp.int32(4))
    k, v = np.arange(1, 49, dtype=np.float32).reshape(2, 3, 2, 4)
    pool = np.asarray(write_kv(kv, k, v, np.int32([1, 1, 0]), np.int32([3, 12, -1])).pool)

    expected = np.zeros_like(pool)
    for token, (page, offset) in enumerate([(0, 3), (3 % 2, 0)]):
        for head, side, part in np.ndindex(2, 2, 2):
            tile = 4 + (head * 2 + side) * 2 + part
            values = (k, v)[side][token, head, part * 2 : part * 2 + 2]
            expected[table[1, page, tile // 4], tile % 4, offset] = values
    np.testing.assert_array_equal(pool, expected)
