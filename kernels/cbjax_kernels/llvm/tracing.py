"""Traces Python to LLVM's instructions.

An operation on a `Value` emits an instruction. A Python loop or `if` runs while tracing, and so
unrolls; `loop` and `when` run in the kernel. No float operation is ever reordered or fused, so a
result depends on nothing but the order in which a kernel is written.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

_builder: contextvars.ContextVar[ir.IRBuilder] = contextvars.ContextVar("builder")

POINTER = ir.PointerType()
INDEX = ir.IntType(64)
# How each dtype lies in memory. Narrow floats are integers, until `vectors.py` widens them.
TYPES = {
    "float32": ir.FloatType(),
    "int64": INDEX,
    "int32": ir.IntType(32),
    "int16": ir.IntType(16),
    "int8": ir.IntType(8),
    "pointer": POINTER,
    **dict.fromkeys(["bfloat16", "float16", "uint16"], ir.IntType(16)),
    **dict.fromkeys(["float8_e4m3fn", "uint8"], ir.IntType(8)),
}

Operand: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"


def builder() -> ir.IRBuilder:
    return _builder.get()


@contextlib.contextmanager
def function_body(function: ir.Function) -> Iterator[None]:
    """Traces into this function. Its first block is kept for the stack's allocations."""
    allocations = ir.IRBuilder(function.append_basic_block())
    body = function.append_basic_block()
    allocations.branch(body)
    token = _builder.set(ir.IRBuilder(body))
    try:
        yield
    finally:
        _builder.reset(token)


class Value:
    """A number or a vector in a kernel. Beside a vector, a number stands for every lane.

    Integers are signed, and `//` and `%` round toward zero.
    """

    def __init__(self, value: ir.Value) -> None:
        self.ir = value

    @property
    def lanes(self) -> int:
        """It is 0 for a number."""
        return getattr(self.ir.type, "count", 0)

    @property
    def is_float(self) -> bool:
        return isinstance(_element(self.ir.type), ir.FloatType)

    def _arithmetic(self, on_integers: str, on_floats: str, other: Operand) -> "Value":
        left, right = _alike(self, other)
        return Value(getattr(builder(), on_floats if self.is_float else on_integers)(left, right))

    def _compare(self, relation: str, other: Operand) -> "Value":
        emit = builder().fcmp_ordered if self.is_float else builder().icmp_signed
        return Value(emit(relation, *_alike(self, other)))

    def __add__(self, other: Operand) -> "Value":
        return self._arithmetic("add", "fadd", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._arithmetic("sub", "fsub", other)

    def __rsub__(self, other: Operand) -> "Value":
        return Value(_alike(self, other)[1]) - self

    def __mul__(self, other: Operand) -> "Value":
        return self._arithmetic("mul", "fmul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> "Value":
        return Value(builder().fdiv(*_alike(self, other)))

    def __floordiv__(self, other: Index) -> "Value":
        return Value(builder().sdiv(*_alike(self, other)))

    def __mod__(self, other: Index) -> "Value":
        return Value(builder().srem(*_alike(self, other)))

    def __lshift__(self, other: Index) -> "Value":
        return Value(builder().shl(*_alike(self, other)))

    def __rshift__(self, other: Index) -> "Value":
        return Value(builder().ashr(*_alike(self, other)))

    def __and__(self, other: Index) -> "Value":
        return Value(builder().and_(*_alike(self, other)))

    def __or__(self, other: Index) -> "Value":
        return Value(builder().or_(*_alike(self, other)))

    def __invert__(self) -> "Value":
        return Value(builder().not_(self.ir))

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("<", other)

    def __le__(self, other: Operand) -> "Value":
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._compare(">=", other)

    def equals(self, other: Operand) -> "Value":
        return self._compare("==", other)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is unknown while tracing; use `when` or `where`")

    def astype(self, dtype: str) -> "Value":
        """Converts to an integer: a float is truncated, and an integer keeps its sign."""
        target = _shaped(TYPES[dtype], self.lanes)
        if self.is_float:
            return Value(builder().fptosi(self.ir, target))
        is_narrowed = TYPES[dtype].width < _element(self.ir.type).width
        return Value((builder().trunc if is_narrowed else builder().sext)(self.ir, target))

    def view(self, dtype: str) -> "Value":
        """The same bits, as another dtype of the same size."""
        return Value(builder().bitcast(self.ir, _shaped(TYPES[dtype], self.lanes)))

    def lane(self, number: int) -> "Value":
        return Value(builder().extract_element(self.ir, INDEX(number)))


def _element(type: ir.Type) -> ir.Type:
    return type.element if isinstance(type, ir.VectorType) else type


def _shaped(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes) if lanes else element


def _alike(*operands: Operand) -> list[ir.Value]:
    """The operands with one type: that of the `Value`s among them, or else an index's."""
    values = [x for x in operands if isinstance(x, Value)]
    element = _element(values[0].ir.type) if values else INDEX
    lanes = max((value.lanes for value in values), default=0)

    def convert(x: Operand) -> ir.Value:
        if not isinstance(x, Value):
            return ir.Constant(_shaped(element, lanes), [x] * lanes if lanes else x)
        return x.ir if x.lanes == lanes else splat(x, lanes).ir

    return [convert(x) for x in operands]


def index(x: Index) -> Value:
    return Value(*_alike(x))


def vector(numbers: Sequence[float], dtype: str = "float32") -> Value:
    return Value(ir.Constant(ir.VectorType(TYPES[dtype], len(numbers)), list(numbers)))


def splat(x: Value, lanes: int) -> Value:
    """A vector with this number in every lane."""
    single = builder().insert_element(ir.VectorType(x.ir.type, 1)(None), x.ir, INDEX(0))
    return shuffle(Value(single), Value(single), [0] * lanes)


def shuffle(first: Value, second: Value, picks: Sequence[int]) -> Value:
    """A vector of these lanes, which are numbered through `first` and on through `second`."""
    return Value(builder().shuffle_vector(first.ir, second.ir, vector(picks, "int32").ir))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return Value(builder().select(condition.ir, *_alike(if_true, if_false)))


def maximum(x: Operand, y: Operand) -> Value:
    """With NaN, it gives `y`."""
    left, right = map(Value, _alike(x, y))
    return where(left > right, left, right)


def minimum(x: Operand, y: Operand) -> Value:
    """With NaN, it gives `y`."""
    left, right = map(Value, _alike(x, y))
    return where(left < right, left, right)


def clip(x: Operand, lowest: Operand, highest: Operand) -> Value:
    return minimum(highest, maximum(lowest, x))


def call(name: str, result: ir.Type, *arguments: ir.Value) -> Value:
    """Calls one of LLVM's intrinsics, or a function of the C library."""
    module = builder().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(builder().call(function, arguments))


def fma(x: Operand, y: Operand, addend: Operand) -> Value:
    """`x * y + addend`, rounded once. One of them has to be a vector."""
    operands = _alike(x, y, addend)
    type = operands[0].type
    return call(f"llvm.fma.v{type.count}f32", type, *operands)


def sqrt(x: Value) -> Value:
    return call(f"llvm.sqrt.v{x.lanes}f32", x.ir.type, x.ir)


def from_float16(bits: Value) -> Value:
    halves = builder().bitcast(bits.ir, ir.VectorType(ir.HalfType(), bits.lanes))
    return Value(builder().fpext(halves, ir.VectorType(TYPES["float32"], bits.lanes)))


class _BFloat16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


BFLOAT16 = _BFloat16()  # llvmlite has no such type.


def dot_bfloat16(x: Value, y: Value, addend: Value) -> Value:
    """Adds two products to each lane, whose 32 bits in `x` and in `y` are a pair of bfloat16."""
    pairs = ir.VectorType(BFLOAT16, 2 * x.lanes)
    name = {16: "llvm.x86.avx512bf16.dpbf16ps.512", 4: "llvm.aarch64.neon.bfdot.v4f32.v8bf16"}
    factors = (builder().bitcast(factor.ir, pairs) for factor in (x, y))
    return call(name[x.lanes], addend.ir.type, addend.ir, *factors)


def loop(start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
    """As `range` in a `for` statement, whose body is traced once. `Variable`s carry state."""
    counter = Variable(index(start))
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    current = counter.value
    builder().cbranch((current < stop).ir, body, after)
    builder().position_at_end(body)
    yield current
    counter.value = current + step
    builder().branch(test)
    builder().position_at_end(after)


def when(condition: Value) -> contextlib.AbstractContextManager[Any]:
    return builder().if_then(condition.ir)


def _on_stack(type: ir.Type) -> ir.Value:
    with builder().goto_entry_block():
        space = builder().alloca(type)
    space.align = 64
    space.type = POINTER
    return space


class Variable:
    """A value that changes inside a `loop` or a `when`. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.ir.type
        self._space = _on_stack(self._type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder().load(self._space, typ=self._type))

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.ir, self._space)


class Ref:
    """A flat array, from some element on. Nothing checks its bounds.

    Indexing it reads or writes a number, and integers are then 64 bits wide.
    """

    def __init__(self, pointer: ir.Value, dtype: str, dimensions: "Ref | None" = None) -> None:
        self.pointer = pointer
        self.dtype = dtype
        self._dimensions = dimensions

    @classmethod
    def scratch(cls, size: int, dtype: str = "float32") -> "Ref":
        """An array on the thread's stack."""
        return cls(_on_stack(ir.ArrayType(TYPES[dtype], size)), dtype)

    def shape(self, axis: int) -> Value:
        """The size of an axis of a kernel's argument."""
        assert self._dimensions is not None
        return self._dimensions[axis]

    def at(self, offset: Index) -> "Ref":
        pointer = builder().gep(self.pointer, [index(offset).ir], source_etype=TYPES[self.dtype])
        return Ref(pointer, self.dtype)

    def view(self, dtype: str) -> "Ref":
        return Ref(self.pointer, dtype)

    def __getitem__(self, offset: Index) -> Value:
        value = Value(builder().load(self.at(offset).pointer, typ=TYPES[self.dtype]))
        return value.astype("int64") if isinstance(value.ir.type, ir.IntType) else value

    def __setitem__(self, offset: Index, number: Operand) -> None:
        value = number if isinstance(number, Value) else Value(TYPES[self.dtype](number))
        if isinstance(value.ir.type, ir.IntType):
            value = value.astype(self.dtype)
        builder().store(value.ir, self.at(offset).pointer)

    def load(self, offset: Index, lanes: int, count: int | None = None) -> Value:
        """A vector of elements. With a `count`, only so many are read, and zeros follow."""
        count = count or lanes
        type = ir.VectorType(TYPES[self.dtype], count)
        loaded = Value(builder().load(self.at(offset).pointer, typ=type, align=1))
        if count == lanes:
            return loaded
        return shuffle(loaded, Value(type(None)), [min(lane, count) for lane in range(lanes)])

    def store(self, offset: Index, values: Value, count: int | None = None) -> None:
        """Writes a vector, or its first `count` lanes."""
        if count is not None and count != values.lanes:
            values = shuffle(values, values, range(count))
        builder().store(values.ir, self.at(offset).pointer, align=1)

    def prefetch(self, offset: Index) -> None:
        """Asks for a cache line ahead of its use. Any address is harmless."""
        is_write, into_second_level, is_data = (TYPES["int32"](x) for x in (0, 2, 1))
        pointer = self.at(offset).pointer
        call("llvm.prefetch.p0", ir.VoidType(), pointer, is_write, into_second_level, is_data)
