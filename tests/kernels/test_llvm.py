"""The CPU's kernels: every op's cases at each width of vector, and what only they promise."""

import ctypes
import dataclasses
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cbjax_kernels import (
    AttentionSpec,
    FloatSpec,
    LowRankSpec,
    MatmulSpec,
    Packed,
    Packing,
    PagedKV,
    Rows,
    Span,
)
from cbjax_kernels.attention.llvm import LlvmAttention, work
from cbjax_kernels.attention.llvm.blocks import Blocks
from cbjax_kernels.attention.selfcheck import AttentionCase
from cbjax_kernels.cpus import Cpu
from cbjax_kernels.experts.llvm import LlvmExperts
from cbjax_kernels.experts.selfcheck import ExpertCase
from cbjax_kernels.fp8 import FP8
from cbjax_kernels.llvm import vectors, weights
from cbjax_kernels.llvm.launch import Kernel, Stage
from cbjax_kernels.llvm.tracing import loop
from cbjax_kernels.matmuls.llvm import LlvmMatmul
from cbjax_kernels.matmuls.selfcheck import LowRankCase, MatmulCase
from cbjax_kernels.recurrence.llvm import LlvmRecurrence
from cbjax_kernels.recurrence.selfcheck import RecurrenceCase
from cbjax_kernels.recurrence.spec import RecurrenceSpec
from cbjax_kernels.reductions.llvm import LlvmRowwise
from cbjax_kernels.reductions.selfcheck import RowwiseCase
from tests.kernels.cases import ATTENTION, EXPERTS, MATMULS, STEPS, attention, check, in_float32

HOST = Cpu.host()
# Without AVX2, x86 has vectors of four lanes, and so runs what NEON would.
CPUS = {"host": HOST, "8-lanes": HOST.without("avx512"), "4-lanes": HOST.without("avx512", "avx2")}
BACKENDS = {
    AttentionCase: LlvmAttention,
    ExpertCase: LlvmExperts,
    LowRankCase: LlvmMatmul,
    MatmulCase: LlvmMatmul,
    RecurrenceCase: LlvmRecurrence,
    RowwiseCase: LlvmRowwise,
}
FUSED = (Span(0, 70, 2, 90),), (Span(70, 3, 2, 90), Span(73, 17, 2, 90))
# Sizes that fill no vector, tile or chunk.
ODD = {
    "odd-heads": attention("mixed", ((1, 1300), (70, 99)), 2, 5, 21, lanes=7, tiles=4, page_size=3),
    "drafts-in-splits": attention("decode", ((3, 2500), (2, 9)), width=3, window=1500, sinks=True),
    "floats": MatmulCase(FloatSpec(77, "float32"), 65, "float32"),
    "floats-in-chunks": MatmulCase(FloatSpec(3101, "float16"), 71, "float32"),
    "bfloat16-in-chunks": MatmulCase(FloatSpec(3110, "bfloat16"), 65, "bfloat16"),
    "few-outputs": MatmulCase(MatmulSpec(3, 45, Packing("fp8", 45)), 65, "float32"),
    "recurrence": RecurrenceCase(RecurrenceSpec(2, 3, 21, 10, taps=4), STEPS, "float32"),
    "adapters": LowRankCase(LowRankSpec(3, 7, FUSED), 77, 180, "float32"),
    "sums": RowwiseCase(37, 262_147),
}
CASES = {
    **ODD,
    **{name: in_float32(case) for name, case in ATTENTION.items()},
    **{f"experts-{name}": in_float32(case) for name, case in EXPERTS.items()},
    **{f"matmul-{name}": in_float32(case) for name, case in MATMULS.items()},
    "float16-pool": ATTENTION["decode-split-head"],
    "bfloat16-adapters": LowRankCase(LowRankSpec(2, 1, FUSED), 77, 180, "bfloat16"),
    "bfloat16-experts": EXPERTS["gpt-oss"],
}
EVERYDAY = *ODD, "mixed-fp8", "ragged-dim-256-cap", "experts-mxfp4", "experts-fp8"


@pytest.mark.parametrize(
    ("cpu", "name"),
    [
        pytest.param(
            cpu, name, marks=[] if cpu == "host" and name in EVERYDAY else pytest.mark.slow
        )
        for cpu in CPUS
        for name in (CASES if cpu == "host" else EVERYDAY)
    ],
)
def test_cases(cpu, name):
    case = CASES[name]
    check(case, BACKENDS[type(case)](CPUS[cpu]))


@pytest.mark.skipif(HOST.lanes < 16, reason="needs AVX-512, to mask it")
def test_masking_features_narrows_the_code():
    def registers_in(cpu):
        assembly = weights._kernel(
            weights.Product.of(cpu, 64, "bfloat16", None, False, 8)
        ).assembly()
        return [name for name in ("zmm", "ymm") if f"%{name}" in assembly][:1]

    assert [registers_in(cpu) for cpu in list(CPUS.values())[:2]] == [["zmm"], ["ymm"]]


def test_the_kernels_compile_for_arm_with_its_bfloat16_instruction():
    arm = Cpu("aarch64-unknown-linux-gnu", "generic", frozenset({"neon", "bf16"}))
    product = weights._kernel(weights.Product.of(arm, 64, "bfloat16", None, True, 8))
    assert "bfdot" in product.assembly()
    assert "fmla" in work.kernel(Blocks(arm, 4, 64, True), FP8.name, 16, 64).assembly()


def elementwise(function, x, dtype="float32"):
    """Runs a kernel like that in the docstring of `cbjax_kernels.llvm`."""

    def body(row, source, out):
        width = source.shape(1)
        for column in loop(0, width, HOST.lanes):
            loaded = vectors.load_floats(source, row * width + column, HOST.lanes)
            out.store(row * width + column, function(loaded))

    kernel = Kernel(HOST, [Stage(body, lambda x, out: x.shape(0))], [dtype, "float32"], 1)
    rows = x.reshape(-1, 16)
    (result,) = kernel(rows, results=[jax.ShapeDtypeStruct(rows.shape, jnp.float32)])
    return np.ravel(result), kernel.name


def test_exp_and_tanh_are_within_a_few_units_in_the_last_place():
    x = np.float32([*-np.geomspace(1e-6, 86, 4091), 0, -0.25, -88, -np.inf, np.nan])
    exact = np.where(x < -87, 0, np.exp(np.float64(x)))
    np.testing.assert_allclose(elementwise(vectors.exp, x)[0], exact, rtol=2**-22)
    both = np.concatenate([x, -x])
    found, _ = elementwise(vectors.tanh, both)
    np.testing.assert_allclose(found, np.tanh(np.float64(both)), rtol=2**-20)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float16"])
def test_every_narrow_float_widens_exactly(dtype):
    size = jnp.dtype(dtype).itemsize
    numbers = np.arange(256**size, dtype=f"u{size}").view(jnp.dtype(dtype))
    found, _ = elementwise(lambda x: x, numbers, dtype)
    np.testing.assert_array_equal(found, numbers.astype(np.float32))


def test_a_kernels_name_follows_its_code():
    x = np.ones(16, np.float32)
    (_, first), (_, again), (tripled, other) = (
        elementwise(lambda x, factor=factor: factor * x, x) for factor in (2, 2, 3)
    )
    assert first == again != other
    assert tripled[0] == 3


def test_the_top_is_the_first_maximum_and_keeps_nan():
    rows = np.zeros((4, 50), np.float32)
    rows[0, [33, 18, 49]] = 7
    rows[1] = -np.inf
    rows[2, 49] = np.inf
    rows[3, 20] = np.nan
    tops, places = LlvmRowwise(HOST).top(rows)
    np.testing.assert_array_equal(tops[:, 0], [7, -np.inf, np.inf, np.nan])
    assert places[:3, 0].tolist() == [18, 0, 49]


def test_a_product_has_the_same_bits_in_any_batch_and_from_16_bits():
    random = np.random.default_rng(0)
    x = random.standard_normal((136, 1700), np.float32)
    narrow = random.standard_normal((101, 1700)).astype(jnp.bfloat16)
    backend = LlvmMatmul(HOST)
    whole = backend.run_floats(x, narrow.astype(np.float32), jnp.float32)
    for rows in 1, 3, 65:
        found = backend.run_floats(x[-rows:], narrow, jnp.float32)
        np.testing.assert_array_equal(found, whole[-rows:])


def test_a_query_has_the_same_bits_in_any_tile_whether_or_not_it_is_split():
    case = attention("ragged", ((200, 3000),), 2, 3, 40, "float32", window=2000, sinks=True)
    _, sinks, rows, q, kv = case.inputs()

    def last(new):
        own = rows._replace(q_lens=np.int32([new]))
        attend = LlvmAttention(HOST).plan_ragged(case.spec, own, 200)
        return attend(np.roll(q, new - 200, axis=0), kv, sinks)[:new]

    whole = last(200)
    for new in 1, 5, 41:
        np.testing.assert_array_equal(last(new), whole[-new:])


def between_guard_pages(array):
    """A copy that JAX uses in place, and beside which any access ends the process."""
    page = mmap.PAGESIZE
    assert array.nbytes % page == 0
    memory = np.frombuffer(mmap.mmap(-1, array.nbytes + 2 * page), np.uint8)
    inner = memory[page:-page].view(array.dtype).reshape(array.shape)
    inner[...] = array
    for guard in memory[:page], memory[-page:]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), page, 0) == 0
    on_device = jax.device_put(inner, may_alias=True)
    assert on_device.unsafe_buffer_pointer() == inner.ctypes.data
    return on_device


def test_attention_stays_inside_its_buffers_whatever_the_rows_and_the_table_hold():
    random = np.random.default_rng(0)
    page = mmap.PAGESIZE // 4
    pool = between_guard_pages(random.standard_normal((page // 64, 4, 8, 16), np.float32))
    spec, backend = AttentionSpec(2, 2, 16, 0.25), LlvmAttention(HOST)

    @jax.jit
    def attend(q, rows, table, first_tile):
        return backend.plan_ragged(spec, rows, len(q))(q, PagedKV(pool, table, first_tile))

    q = random.standard_normal((16, 2, 2, 16), np.float32)
    wild = [-(2**31), -1, 0, 1, 7, 15, 16, 17, 3000]
    for _ in range(200):
        table = between_guard_pages(np.int32(random.choice([*wild, 2**31 - 1], (4, page // 4, 1))))
        rows = Rows(*np.int32(random.choice(wild, (4, 8))))
        assert np.isfinite(attend(q, rows, table, np.int32(random.choice(wild)))).all()


def test_a_product_stays_inside_its_buffers_whatever_the_tiles_hold():
    random = np.random.default_rng(0)
    page = mmap.PAGESIZE
    x = between_guard_pages(np.ones((page // 4, 19), np.float32))
    values = between_guard_pages(np.ones((page, 7, 19), FP8))
    scales = between_guard_pages(np.ones((page, 7, 1), np.float32))
    product = jax.jit(lambda tiles, x, weight: weights.tiled_matmul(HOST, tiles, x, weight))
    wild = [-(2**31), -1, 0, 1, 63, 65, len(x) - 1, len(x), page - 1, page, 2**31 - 1]
    for _ in range(200):
        tiles = np.int32([(page - 1, len(x) - 2, 2), *random.choice(wild, (5, 3))])
        np.testing.assert_array_equal(product(tiles, x, Packed(values, scales))[-2:], 19)


def test_recurrence_writes_only_its_own_layer_whatever_the_rows_hold():
    case = dataclasses.replace(ODD["recurrence"], steps=STEPS[:1])
    sequences, _ = case.inputs()
    signals = jax.tree.map(lambda x: x[0, :16], sequences)
    matrices = np.ones((3, 2, *case.spec.matrix_shape), np.float32)
    run = jax.jit(LlvmRecurrence(HOST).ragged, static_argnums=0)
    random = np.random.default_rng(0)
    for _ in range(100):
        rows = Rows(*np.int32(random.choice([-(2**31), -1, 0, 1, 2, 16, 2**31 - 1], (4, 8))))
        _, after = run(case.spec, rows, signals, matrices, np.int32(1))
        np.testing.assert_array_equal(after[::2], 1)
