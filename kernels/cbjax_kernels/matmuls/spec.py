"""What a back end has to know of a weight before it gets one."""

import math
from typing import NamedTuple, Self

from cbjax_kernels.packed import Packed, Packing


class FloatSpec(NamedTuple):
    """What a kernel for a weight of floats is compiled for."""

    inputs: int
    dtype: str


class MatmulSpec(NamedTuple):
    """The packed part of a weight, as a matrix."""

    outputs: int
    inputs: int
    packing: Packing

    @classmethod
    def of(cls, weight: Packed) -> Self:
        outputs = math.prod(weight.values.shape[:-1])
        return cls(outputs, weight.shape[-1], weight.packing._replace(tail=0))

    def __str__(self) -> str:
        return f"{self.packing.format.upper()} weights of {self.outputs} by {self.inputs}"
