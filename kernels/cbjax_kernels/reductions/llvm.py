"""Reductions along the last axis on a CPU. A row's result has the same bits in any array."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from cbjax_kernels.cpus import Cpu
from cbjax_kernels.llvm import vectors
from cbjax_kernels.llvm.launch import Kernel, Stage
from cbjax_kernels.llvm.tracing import (
    Index,
    Ref,
    Value,
    Variable,
    fma,
    loop,
    maximum,
    minimum,
    sqrt,
    vector,
    where,
)
from cbjax_kernels.reductions.xla import XlaRowwise

ITEM = 2**15  # The numbers of an item of work. Fewer are not worth waking a thread for.
STRETCH = 1024


@dataclasses.dataclass(frozen=True)
class LlvmRowwise(XlaRowwise):
    """The kernels for a CPU. They have no gradients."""

    cpu: Cpu

    def normalize(self, x: Array, eps: float, gain: Array | None = None) -> Array:
        gain = jnp.ones(x.shape[-1], jnp.float32) if gain is None else gain
        return self._run(Row.normalize, [x, jnp.float32(eps), gain], [x])[0]

    def total(self, x: Array) -> Array:
        return self._run(Row.total, [x], [_reduced(x, "float32")])[0]

    def total_exp(self, x: Array, top: Array) -> Array:
        return self._run(Row.total_exp, [x, top], [_reduced(x, "float32")])[0]

    def top(self, x: Array) -> tuple[Array, Array]:
        top, place = self._run(Row.top, [x], [_reduced(x, "float32"), _reduced(x, "int32")])
        return top, place

    def softmax(self, x: Array) -> Array:
        weights = jnp.exp(x - x.max(axis=-1, keepdims=True))
        return weights / self.total(weights)

    def logsumexp(self, x: Array) -> Array:
        top = x.max(axis=-1, keepdims=True)
        return top + jnp.log(self.total_exp(x, top))

    def rounded(self, product: Array) -> Array:
        # This changes no number, and hides the multiplication from the addition.
        return jnp.where(jnp.isnan(product), jnp.nan, product)

    def _run(
        self, body: Callable[..., None], inputs: list[Array], results: list
    ) -> Sequence[Array]:
        width = inputs[0].shape[-1]
        dtypes = ("float32",) * len(inputs) + tuple(x.dtype.name for x in results)
        kernel = _kernel(self.cpu, body, width, dtypes, len(inputs))
        x, *others = (x.astype(jnp.float32) for x in inputs)
        return kernel(x.reshape(-1, width), *others, results=results)


def _reduced(x: Array, dtype: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*x.shape[:-1], 1), dtype)


@functools.cache
def _kernel(
    cpu: Cpu, body: Callable[..., None], width: int, dtypes: tuple[str, ...], inputs: int
) -> Kernel:
    rows = max(ITEM // width, 1)

    def run(item: Value, x: Ref, *others: Ref) -> None:
        for number in loop(item * rows, minimum((item + 1) * rows, x.shape(0))):
            body(Row(cpu.lanes, width, number, x.at(number * width)), *others)

    stage = Stage(run, lambda x, *others: (x.shape(0) + rows - 1) // rows)
    return Kernel(cpu, [stage], dtypes, inputs)


@dataclasses.dataclass(frozen=True)
class Row:
    """One row of the input, with a method for each kernel. Their arguments are whole arrays."""

    lanes: int
    width: int
    number: Value
    x: Ref

    def normalize(self, eps: Ref, gain: Ref, out: Ref) -> None:
        squares = self._sum(lambda x, total: fma(x, x, total), padding=0)
        factor = (vectors.full(1, self.lanes) / sqrt(squares / self.width + eps[0])).lane(0)
        for start, count in vectors.pieces(self.width, self.lanes):
            scaled = self.x.load(start, self.lanes, count) * factor
            result = scaled * gain.load(start, self.lanes, count)
            out.store(self.number * self.width + start, result, count)

    def total(self, out: Ref) -> None:
        out[self.number] = self._sum(Value.__add__, padding=0).lane(0)

    def total_exp(self, tops: Ref, out: Ref) -> None:
        top = tops[self.number]
        total = self._sum(lambda x, total: total + vectors.exp(x - top), padding=float("-inf"))
        out[self.number] = total.lane(0)

    def top(self, tops: Ref, places: Ref) -> None:
        """Each lane keeps its own maximum, and the first place that has it."""
        best = Variable(vectors.full(float("-inf"), self.lanes))
        nans = Variable(vectors.full(0, self.lanes))
        starts = Variable(vector([0] * self.lanes, "int32"))
        for start, count in vectors.pieces(self.width, self.lanes):
            x = self._load(start, count, padding=float("-inf"))
            starts.value = where(x > best.value, _as_int32(start), starts.value)
            best.value = maximum(x, best.value)
            nans.value = where(x.equals(x), nans.value, x)
        top = vectors.across(maximum, best.value)
        own_places = starts.value + vector(range(self.lanes), "int32")
        candidates = where(best.value.equals(top), own_places, self.width - 1)
        places[self.number] = vectors.across(minimum, candidates).lane(0)
        tops[self.number] = (top + vectors.across(Value.__add__, nans.value)).lane(0)

    def _sum(self, add: Callable[[Value, Value], Value], padding: float) -> Value:
        """Stretches are summed apart, since one long sum would lose its smallest terms."""

        def sum_stretch(first: Index, length: int) -> Value:
            part = Variable(vectors.full(0, self.lanes))
            for start, count in vectors.pieces(length, self.lanes):
                part.value = add(self._load(first + start, count, padding), part.value)
            return part.value

        whole = self.width - self.width % STRETCH
        total = Variable(sum_stretch(whole, self.width - whole))
        for first in loop(0, whole, STRETCH):
            total.value = sum_stretch(first, STRETCH) + total.value
        return vectors.across(Value.__add__, total.value)

    def _load(self, start: Index, count: int, padding: float) -> Value:
        x = self.x.load(start, self.lanes, count)
        if count == self.lanes:
            return x
        return where(vector(range(self.lanes), "int32") < count, x, padding)


def _as_int32(number: Index) -> Index:
    return number.astype("int32") if isinstance(number, Value) else number
