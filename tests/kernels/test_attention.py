"""One set of cases for every back end of attention, each against dense attention."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cbjax_kernels import (
    AttentionSpec,
    PagedKV,
    Rows,
    as_stored,
    attention_backend,
    dense_attention,
    mosaic,
    plan_mixed,
    write_kv,
)
from cbjax_kernels.attention.mosaic import MosaicAttention, ragged, splits
from cbjax_kernels.attention.xla import XlaAttention
from cbjax_kernels.cards import ARCHITECTURES
from tests.kernels.cases import ATTENTION, LARGE_ATTENTION, check, in_float32

each_case = pytest.mark.parametrize("name", ATTENTION)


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
def test_xla(name):
    check(in_float32(ATTENTION[name]), XlaAttention.for_platform("cpu"))


@pytest.mark.slow
@each_case
def test_xla_as_tiled_for_a_gpu(name):
    check(ATTENTION[name], XlaAttention.for_platform("gpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ATTENTION | LARGE_ATTENTION)
def test_mosaic_on_the_card(name):
    case = (ATTENTION | LARGE_ATTENTION)[name]
    check(case, attention_backend("mosaic", jax.devices()[0], case.fp8))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["decode-skewed", "mixed-nan-neighbour", "prefill-unaligned"])
def test_xla_on_the_card(name):
    check(ATTENTION[name], attention_backend("xla", jax.devices()[0]))


@pytest.mark.parametrize(
    "lengths", [[32768] + [512] * 63, [32768] + [0] * 7, [384] * 512, [8192] * 32, [0] * 8]
)
def test_decode_work_is_shared_by_real_lengths(lengths):
    lengths = np.int32(lengths)
    numbers = np.arange(len(lengths), dtype=np.int32)
    rows = Rows(numbers, numbers, np.minimum(lengths, 1), lengths)
    tiling = splits.DecodeTiling(ARCHITECTURES["sm_90"], AttentionSpec(8, 4, 128, 1.0), 1, 2)
    work = jax.device_get(splits.plan(tiling, rows))
    planned = splits.Split(*work.splits[: work.count[0]].T)
    sizes = planned.hi - planned.lo
    blocks = lengths // splits.BLOCK
    np.testing.assert_array_equal(np.bincount(planned.token, sizes, len(lengths)), blocks)
    fair_share = blocks.sum() / (132 * 3 // 8)
    assert sizes.max(initial=0) <= max(2 * fair_share, 2 * splits.MIN_SPLIT)
    np.testing.assert_array_equal(planned.siblings, np.bincount(planned.token)[planned.token])
    partials = planned.partial[planned.siblings > 1].tolist()
    assert partials == list(range(len(partials)))
    assert len(partials) <= tiling.shares


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("decodes", [1, 16, 256])
def test_a_mixed_step_launches_only_the_thread_blocks_that_the_card_holds(decodes):
    """For Llama-3.1-8B's heads, and 1,024 tokens."""
    q_lens = np.int32([*[1] * decodes, 1024 - decodes, *[0] * (511 - decodes)])
    rows = Rows(np.arange(512), np.cumsum(q_lens) - q_lens, q_lens, np.maximum(q_lens, 2048))
    q = jnp.zeros((1024, 8, 4, 128), "bfloat16")
    kv = PagedKV(
        jnp.zeros((2, 16, 64, 128), "bfloat16"), jnp.zeros((512, 32, 1), int), jnp.int32(0)
    )
    backend = MosaicAttention(ARCHITECTURES["sm_90"])
    spec = AttentionSpec(8, 4, 128, 1.0)
    jax.clear_caches()
    with mock.patch.object(mosaic, "kernel", wraps=mosaic.kernel) as kernel:
        jax.eval_shape(lambda q, kv: plan_mixed(backend, spec, rows, 1024)(q, kv), q, kv)
    grids = [call.kwargs["blocks"] for call in kernel.call_args_list]

    chunk = rows._replace(q_lens=np.where(q_lens > 1, q_lens, 0))
    tiles = ragged.plan(backend._schedule(spec, False), chunk, 1024, paged=True).count[0]
    singles = rows._replace(q_lens=np.int32(q_lens == 1))
    items = 8 * tiles, 8 * splits.plan(backend._decode_tiling(spec, 1), singles).count[0]
    working = sum(min(grid, int(count)) for grid, count in zip(grids, items, strict=True))
    print(f"{sum(grids)} thread blocks are launched, and {working} work")
    assert grids == [132, 3 * 132]
    assert working == {1: 260, 16: 516, 256: 528}[decodes]


def test_what_does_not_fit_a_cards_shared_memory_is_refused():
    ada, hopper = (MosaicAttention(ARCHITECTURES[name]) for name in ("sm_89", "sm_90"))
    spec = AttentionSpec(1, 64, 512, 1.0)
    assert "shared memory" in ada.obstacle(spec, 64, 512)
    assert hopper.obstacle(spec, 64, 512) is None
    with pytest.raises(ValueError, match="width of 2 does not fit"):
        hopper.plan_decode(spec, Rows(*np.ones((4, 8), np.int32)), width=2)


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_pool_in_fp8_saturates_and_keeps_nan(dtype):
    kv = PagedKV(jnp.zeros((1, 2, 1, 8), jnp.uint8), np.zeros((1, 1, 1), np.int32), jnp.int32(0))
    k = jnp.array([[[0.3, 2**-9, 448, 470, -6e4, np.inf, -np.inf, np.nan]]], dtype)
    expected = np.float32([0.3125, 2**-9, 448, 448, -448, 448, -448, np.nan])
    pool = np.asarray(write_kv(kv, k, -k, *np.zeros((2, 1), np.int32)).pool)
    stored = pool.view(jnp.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(stored[0, :, 0], [expected, -expected])
    np.testing.assert_array_equal(np.float32(jax.jit(as_stored)(kv, k))[0, 0], expected)
