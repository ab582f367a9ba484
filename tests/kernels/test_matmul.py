"""Packed weights against NumPy's own 8-bit and 4-bit floats, and every back end's products."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from cbjax_kernels import Packed, Packing, matmul, matmul_backend
from cbjax_kernels.cards import ARCHITECTURES
from cbjax_kernels.comparison import on_few_multiprocessors
from cbjax_kernels.fp8 import FP8
from cbjax_kernels.matmuls.mosaic import MosaicMatmul
from cbjax_kernels.matmuls.selfcheck import matmul_cases
from cbjax_kernels.matmuls.xla import XlaMatmul
from cbjax_kernels.mosaic.weights import tile_sizes
from cbjax_kernels.packed import expand, quantize
from tests.kernels.cases import LARGE_MATMULS, MATMULS, check, in_float32

BYTES = np.arange(256, dtype=np.uint8).reshape(4, 64)
expanded = jax.jit(expand, static_argnums=1)


def test_every_fp8_value_expands_exactly():
    scales = np.float32([[1, 2], [0.5, 3], [8, 1], [1, 7]])
    expected = BYTES.view(FP8).astype(np.float32) * scales.repeat(32, axis=1)
    np.testing.assert_array_equal(expanded(Packed(BYTES.view(FP8), scales), "float32"), expected)


def test_every_pair_of_mxfp4_values_expands_exactly():
    scales = np.arange(8, 248, 15, dtype=np.uint8).reshape(4, 4)
    halves = np.stack([BYTES & 15, BYTES >> 4], axis=2).view(ml_dtypes.float4_e2m1fn)
    factors = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).repeat(32, axis=1)
    expected = halves.astype(np.float32).reshape(4, 128) * factors
    np.testing.assert_array_equal(expanded(Packed(BYTES, scales), "float32"), expected)


def test_quantizing_keeps_four_bits_of_rows_of_any_size_and_all_of_the_tail():
    random = np.random.default_rng(0)
    signs = random.choice([-1, 1], (2, 5, 32))
    sizes = np.array([0, 1e-12, 1, 1e12, 1])[:, None]
    weight = np.float32(signs * random.uniform(1e-3, 1, signs.shape) * sizes)
    packed = quantize(weight, Packing("fp8", 16, tail=1), "float32")
    assert (packed.shape, packed.packing) == (weight.shape, Packing("fp8", 16, tail=1))
    found = expanded(packed, "float32")
    np.testing.assert_allclose(found, weight, rtol=2**-4)
    np.testing.assert_array_equal(found[:, -1], weight[:, -1])
    x = random.standard_normal((3, 32), np.float32)
    expected = np.einsum("ti,abi->tab", x, found)
    np.testing.assert_allclose(matmul(x, packed, jnp.float32), expected, rtol=1e-4)


@pytest.mark.parametrize("name", MATMULS)
def test_xla(name):
    check(in_float32(MATMULS[name]), XlaMatmul())


@pytest.mark.parametrize("card", ["sm_89", "sm_90"])
def test_the_self_check_reaches_each_size_of_tile_with_and_without_splits(card):
    backend = on_few_multiprocessors(MosaicMatmul(ARCHITECTURES[card]))
    cases = matmul_cases(LARGE_MATMULS["llama-down"].spec, "bfloat16")
    streams, _, splits = zip(*(backend.tiling(x.spec, x.tokens) for x in cases), strict=True)
    assert {stream.size for stream in streams} == set(tile_sizes(backend.card))
    assert min(splits[:-1]) > splits[-1] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", MATMULS | LARGE_MATMULS)
@pytest.mark.parametrize("backend", ["mosaic", "xla"])
def test_on_the_card(backend, name):
    check((MATMULS | LARGE_MATMULS)[name], matmul_backend(backend, jax.devices()[0]))
