"""gpt-oss's packed experts, read as if they were stored in bfloat16, which holds them exactly.

A matrix `[experts, inputs, outputs]` is stored transposed as `NAME_blocks`, two 4-bit floats to a
byte, and `NAME_scales`, a power of two for each 32 inputs.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from cbjax.checkpoints.tensors import Header, Tensors

BLOCKS, SCALES = "_blocks", "_scales"
PACKED = re.compile(rf"(.*\.experts\.\w+_proj)({BLOCKS}|{SCALES})")
BLOCK_BYTES = 16


class Expanded(Tensors):
    """Tensors in which gpt-oss's packed experts appear expanded. Others pass through."""

    def __init__(self, stored: Tensors) -> None:
        self._stored, self.headers = stored, dict(stored.headers)
        self._packed = {match[1] for match in map(PACKED.fullmatch, self.headers) if match}
        for name in sorted(self._packed):
            self.headers[name] = _header(
                name, *(self.headers.pop(name + x, None) for x in (BLOCKS, SCALES))
            )

    def read(self, names: Sequence[str]) -> Iterator[Any]:
        parts = ([x + BLOCKS, x + SCALES] if x in self._packed else [x] for x in names)
        stream = self._stored.read([name for own in parts for name in own])
        for name in names:
            yield _expand(next(stream), next(stream)) if name in self._packed else next(stream)


def _header(name: str, blocks: Header | None, scales: Header | None) -> Header:
    if blocks is None or scales is None:
        raise ValueError(f"{name} is in MXFP4, but lacks {name}{SCALES if blocks else BLOCKS}")
    are_bytes = {blocks.dtype, scales.dtype} <= {"U8", "uint8"}
    if not are_bytes or len(scales.shape) != 3 or blocks.shape != (*scales.shape, BLOCK_BYTES):
        raise ValueError(
            f"{name} is not in MXFP4: its blocks are {blocks.dtype} of shape {blocks.shape}, "
            f"and its scales {scales.dtype} of shape {scales.shape}"
        )
    experts, outputs, groups = scales.shape
    return Header((experts, 2 * BLOCK_BYTES * groups, outputs), "bfloat16", 4 * blocks.nbytes)


def _expand(blocks: Any, scales: Any) -> np.ndarray:
    blocks, scales = np.asarray(blocks), np.asarray(scales)
    pairs = np.empty(blocks.shape, np.uint32)
    for result, codes, scale in zip(pairs, blocks, scales, strict=True):  # Indices are large.
        result[...] = _pairs().take(scale[..., None].astype(np.uint16) << 8 | codes)
    return pairs.view(ml_dtypes.bfloat16).reshape(*blocks.shape[:2], -1).swapaxes(1, 2)


@functools.cache
def _pairs() -> np.ndarray:
    """For each scale and byte, the bits of its two numbers. The low half of the byte is first."""
    byte = np.arange(256, dtype=np.uint8)
    halves = np.stack([byte & 15, byte >> 4], axis=1).view(ml_dtypes.float4_e2m1fn)
    with np.errstate(over="ignore"):
        numbers = halves.astype(np.float64) * 2.0 ** (np.arange(256) - 127)[:, None, None]
        return numbers.astype(ml_dtypes.bfloat16).view(np.uint32).ravel()
