"""A view of stored tensors in which a quantized one and its scales are one `Packed` weight.

FP8 has `NAME_scale_inv` or `NAME_scale` beside `NAME`, with a factor for each block of it.
gpt-oss's MXFP4 has `NAME_blocks` and `NAME_scales` in place of `NAME`, and is transposed.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from cbjax.checkpoints.tensors import FLOATS, Header, Tensors, packed_header
from cbjax.parallel.meshes import replicated
from cbjax_kernels import Packed, Packing
from cbjax_kernels.fp8 import FP8
from cbjax_kernels.packed import MXFP4, expand

BLOCKS, SCALES = "_blocks", "_scales"
MXFP4_PART = re.compile(rf"(.*\.experts\.\w+_proj)({BLOCKS}|{SCALES})")
BLOCK_BYTES = 16
FP8_SCALES = "_scale_inv", "_scale"  # Both multiply.
# Activations are never quantized, so these are of no use. `kv_scales.py` reads those of K and V.
OTHER_SCALES = re.compile(r"[._](input|output|activation|prob|q|k|v|kv)_scale(_ub)?$")


class Stored(NamedTuple):
    """The tensors of a packed weight. For FP8, `block` has the rows and inputs of one scale."""

    values: str
    scales: str
    block: tuple[int, int] = (1, 1)


class PackedTensors(Tensors):
    """Tensors whose headers show packed weights as floats, and which yield them as `Packed`.

    `blocks` are the sizes of FP8's blocks that a config declares. They need not divide a weight.
    """

    def __init__(self, stored: Tensors, blocks: Collection[tuple[int, int]] = ()) -> None:
        self._stored, self._packed = stored, dict[str, Stored]()
        self.headers = {n: x for n, x in stored.headers.items() if not OTHER_SCALES.search(n)}
        for name in sorted(
            {match[1] for match in map(MXFP4_PART.fullmatch, self.headers) if match}
        ):
            self._add_mxfp4(name)
        for name in [name for name, header in self.headers.items() if header.dtype == FP8.name]:
            self._add_fp8(name, blocks)

    def read(self, names: Sequence[str]) -> Iterator[Any]:
        parts = (self._packed[x][:2] if x in self._packed else [x] for x in names)
        stream = self._stored.read([name for own in parts for name in own])
        for name in names:
            stored, values = self._packed.get(name), next(stream)
            if stored is None:
                yield values
            elif self.headers[name].packing == MXFP4:
                yield Packed(values.reshape(*values.shape[:2], -1), next(stream))
            else:
                yield Packed(values, _by_row(next(stream), self.headers[name], stored.block))

    def _add_mxfp4(self, name: str) -> None:
        blocks, scales = (self.headers.pop(name + x, None) for x in (BLOCKS, SCALES))
        if blocks is None or scales is None:
            raise ValueError(f"{name} is in MXFP4, but lacks {name}{SCALES if blocks else BLOCKS}")
        are_bytes = blocks.dtype == scales.dtype == "uint8"
        if not are_bytes or len(scales.shape) != 3 or blocks.shape != (*scales.shape, BLOCK_BYTES):
            raise ValueError(
                f"{name} is not in MXFP4: its blocks are {blocks.dtype} of shape {blocks.shape}, "
                f"and its scales {scales.dtype} of shape {scales.shape}"
            )
        experts, outputs, groups = scales.shape
        self.headers[name] = packed_header((experts, MXFP4.group * groups, outputs), MXFP4)
        self._packed[name] = Stored(name + BLOCKS, name + SCALES)

    def _add_fp8(self, name: str, blocks: Collection[tuple[int, int]]) -> None:
        own = next((name + x for x in FP8_SCALES if name + x in self.headers), None)
        if own is None:
            return  # It is refused where it is needed, for its dtype.
        shape, scales = self.headers[name].shape, self.headers.pop(own)
        block = _block(shape, _grid(scales.shape, shape), blocks) if len(shape) > 1 else None
        if block is None or scales.dtype not in FLOATS:
            raise ValueError(
                f"{own} must be a float for each block of {name}, whose shape is {shape}, "
                f"and is {scales.dtype} of shape {scales.shape}"
            )
        self.headers[name] = packed_header(shape, fp8_packing(block[1], shape[-1]))
        self._packed[name] = Stored(name, own, block)


def read_floats(tensors: Tensors, names: Sequence[str]) -> Iterator[Any]:
    """Reads tensors in FP8 as their expansion to float32."""
    for tensor in tensors.read(names):
        yield np.asarray(expand(tensor, np.float32)) if isinstance(tensor, Packed) else tensor


def is_scale(name: str) -> bool:
    """Whether a tensor has the scales of FP8 weights, activations or KV."""
    return bool(OTHER_SCALES.search(name) or re.search(r"(weight|_proj)_scale(_inv)?$", name))


def fp8_packing(block_inputs: int, inputs: int) -> Packing:
    """Groups are all of one size, so they are smaller than the blocks if the last is cut short."""
    return Packing("fp8", inputs if block_inputs >= inputs else math.gcd(block_inputs, inputs))


def _grid(scales: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
    """The scales' shape with the weight's rank. Those of a tensor or of rows may lack axes."""
    if len(weight) == 2 and len(scales) == 4 and scales[1::2] == (1, 1):  # ModelOpt's blocks.
        return scales[::2]
    return *scales, *[1] * (len(weight) - len(scales))


def _block(
    weight: tuple[int, ...], grid: tuple[int, ...], declared: Collection[tuple[int, int]]
) -> tuple[int, int] | None:
    if len(grid) != len(weight) or grid[:-2] != weight[:-2] or 0 in grid:
        return None
    axes = list(zip(weight[-2:], grid[-2:], strict=True))
    # The last block may be cut short, so an undeclared one is taken for a power of two.
    rows, inputs = (
        size if n == 1 else 1 << (math.ceil(size / n) - 1).bit_length() for size, n in axes
    )

    def fits(block: tuple[int, int]) -> bool:
        return all(math.ceil(size / own) == n for (size, n), own in zip(axes, block, strict=True))

    return next(filter(fits, [*declared, (rows, inputs)]), None)


def _by_row(scales: Any, weight: Header, block: tuple[int, int]) -> Any:
    """From a scale for each block to one for each group of each row."""
    assert weight.packing is not None
    if isinstance(scales, jax.Array):
        scales = jax.device_put(scales, replicated(scales.sharding))  # So that every host has it.
    grid = np.asarray(scales, np.float32).reshape(_grid(scales.shape, weight.shape))
    rows = np.arange(weight.shape[-2]) // block[0]
    groups = np.arange(0, weight.shape[-1], weight.packing.group) // block[1]
    return grid[..., groups][..., rows, :]
