"""Expands MXFP4 to bfloat16 two numbers at a time, which Pallas's own arithmetic does not.

A 4-bit float is a sign, two bits of exponent and one of mantissa. With those three bits at the
bottom of a bfloat16's exponent and the top of its mantissa, the bfloat16 is the same number times
2^-126, even for the subnormal 0.5. So integer work and two exact multiplications expand it.
"""

from typing import Any

import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

IN_BOTH_HALVES = 0x0001_0001  # Of a register that holds two bfloat16.
SIGN_AND_FIELDS = 0x81C0
TWO_TO_THE_126 = 0x7E80
# For the low and the high half of a byte: its bits, and a factor that copies them to bits 6 and 12.
NIBBLES = (0x0F, 2**6 + 2**12), (0xF0, 2**2 + 2**8)


def expand(pairs: Array, scales: Array, layout: Any) -> list[Array]:
    """Returns the numbers in the low and in the high halves of bytes, times bfloat16 `scales`."""
    result = plgpu.ShapeDtypeStruct(pairs.shape, scales.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout, layout), return_type=[result, result])
    def expand_registers(
        context: Any, pairs: mgpu.FragmentedArray, scales: mgpu.FragmentedArray
    ) -> list[mgpu.FragmentedArray]:
        halves = []
        for nibble in NIBBLES:
            registers = np.empty_like(scales.registers)
            for index, two_bytes in np.ndenumerate(pairs.registers):
                registers[index] = _expand_two(two_bytes, scales.registers[index], *nibble)
            halves.append(
                mgpu.FragmentedArray(_registers=registers, _layout=scales.layout, _is_signed=None)
            )
        return halves

    return expand_registers(pairs, scales)


def _expand_two(two_bytes: ir.Value, scales: ir.Value, mask: int, copies: int) -> ir.Value:
    word_type = ir.IntegerType.get_signless(32)

    def constant(value: int) -> ir.Value:
        return mgpu.c(int(np.uint32(value).view(np.int32)), word_type)

    word = arith.extui(word_type, mgpu.utils.bitcast(two_bytes, ir.IntegerType.get_signless(16)))
    apart = arith.ori(word, arith.shli(word, constant(8)))  # A byte in each half.
    nibbles = arith.andi(apart, constant(mask * IN_BOTH_HALVES))
    copied = arith.muli(nibbles, constant(copies))
    bits = arith.andi(copied, constant(SIGN_AND_FIELDS * IN_BOTH_HALVES))
    # A scale times 2^126 could overflow, so these are two multiplications.
    bias = mgpu.utils.bitcast(constant(TWO_TO_THE_126 * IN_BOTH_HALVES), scales.type)
    return arith.mulf(arith.mulf(mgpu.utils.bitcast(bits, scales.type), bias), scales)
