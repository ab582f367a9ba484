"""Reads the text of a PTX module with one kernel. ISA: "Syntax"."""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from tests.ptx import Unsupported
from tests.ptx.shared_memory import DYNAMIC_START


class Register(NamedTuple):
    """A register, whose name is unique in its kernel. A predicate has one bit."""

    name: str
    bits: int


class Immediate(NamedTuple):
    """A constant, or a variable's address. A float is given by its bits."""

    value: int


class Vector(NamedTuple):
    """A list in braces."""

    items: tuple["Operand", ...]


class Address(NamedTuple):
    """An expression in brackets. Only that of a tensor has `coordinates`."""

    base: "Operand"
    offset: int
    coordinates: tuple["Operand", ...]


class Label(NamedTuple):
    name: str


Operand = Register | Immediate | Vector | Address | Label
SINK = Register("_", 0)  # A destination for a result that is not wanted.


class Guard(NamedTuple):
    """The predicate that decides which threads run an instruction. ISA: "Predicated Execution"."""

    predicate: Register
    is_negated: bool


class Instruction(NamedTuple):
    """`opcode` includes the modifiers, as in `ld.shared.v2.b32`."""

    guard: Guard | None
    opcode: str
    operands: tuple[Operand, ...]
    text: str


class Parameter(NamedTuple):
    """Where a kernel's parameter lies in the parameter space."""

    offset: int
    size: int


@dataclasses.dataclass
class Kernel:
    """A parsed kernel. `labels` has the index of the instruction that follows each label."""

    name: str
    parameters: list[Parameter] = dataclasses.field(default_factory=list)
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    labels: dict[Label, int] = dataclasses.field(default_factory=dict)


Scope = dict[str, Operand]

# ISA: "Special Registers". Grids and thread blocks have one axis here.
SPECIAL_REGISTERS = "%tid.x", "%ctaid.x"

IGNORED = re.compile(r"//.*|^\s*\.(?:loc|file|pragma)\s.*", re.MULTILINE)
ENTRY = re.compile(r"\.entry\s+(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)[^{]*")
POINTER = re.compile(r"\.param \.u64 (?:\.ptr )?(?:\.align \d+ )?(?P<name>\w+)")
BYTES = re.compile(r"\.param \.align (?P<align>\d+) \.b8 (?P<name>\w+)\[(?P<size>\d+)\]")
STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")
REGISTERS = re.compile(r"\.reg \.(?:pred|[busf](?P<bits>\d+)) (?P<name>%?\w+)(?:<(?P<count>\d+)>)?")
DYNAMIC_SHARED = re.compile(r"\.shared \.align \d+ \.b8 (?P<name>__dynamic_shmem__\d+)")
INSTRUCTION = re.compile(r"(?:@(?P<not>!?)(?P<guard>\S+) )?(?P<opcode>[\w.:]+) ?(?P<operands>.*)")
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^\s,|]+")
INTEGER = re.compile(r"(?P<digits>-?(?:0x[\da-fA-F]+|[1-9]\d*|0))U?")
FLOAT = re.compile(r"0[fF](?P<bits>[\da-fA-F]{8})")


def parse(ptx: str) -> Kernel:
    text = IGNORED.sub("", ptx)
    entry = ENTRY.search(text)
    if entry is None:
        raise Unsupported("the module has no kernel")
    kernel = Kernel(entry["name"])
    scope: Scope = {name: Register(name, 32) for name in SPECIAL_REGISTERS}
    scope["_"] = SINK
    for declaration in entry["parameters"].split(","):
        _declare_parameter(kernel, declaration.strip(), scope)

    statements = (" ".join(found[1].split()) for found in STATEMENT.finditer(text, entry.end()))
    next(statements)  # The body's opening brace.
    _parse_block(kernel, statements, scope)
    return kernel


def _declare_parameter(kernel: Kernel, declaration: str, scope: Scope) -> None:
    if found := POINTER.fullmatch(declaration):
        size = alignment = 8
    elif found := BYTES.fullmatch(declaration):
        size = int(found["size"])
        alignment = int(found["align"])
    else:
        raise Unsupported(f"the parameter `{declaration}`")
    used = sum(kernel.parameters[-1]) if kernel.parameters else 0
    offset = used + -used % alignment
    kernel.parameters.append(Parameter(offset, size))
    scope[found["name"]] = Immediate(offset)


def _parse_block(kernel: Kernel, statements: Iterator[str], outer: Scope) -> None:
    """Reads up to a closing brace. Inline assembly reuses its names, so each block has its own."""
    scope: Scope = {}
    suffix = f"@{len(kernel.instructions)}"
    for statement in statements:
        if statement == "}":
            return
        if statement == "{":
            _parse_block(kernel, statements, outer | scope)
        elif statement.endswith(":"):
            label = Label(statement[:-1] + suffix)
            kernel.labels[label] = len(kernel.instructions)
        elif statement.startswith("."):
            scope |= _declare(statement[:-1].strip(), suffix)
        else:
            names = _Names(scope, outer, suffix)
            kernel.instructions.append(_parse_instruction(statement[:-1].strip(), names))


def _declare(directive: str, suffix: str) -> Scope:
    if found := DYNAMIC_SHARED.fullmatch(directive):
        return {found["name"]: Immediate(DYNAMIC_START)}
    found = REGISTERS.fullmatch(directive)
    if found is None:
        raise Unsupported(f"the directive `{directive}`")
    names = [found["name"]]
    if found["count"]:  # ISA: "Parameterized Variable Names".
        names = [f"{found['name']}{number}" for number in range(int(found["count"]))]
    bits = int(found["bits"] or 1)
    return {name: Register(name + suffix, bits) for name in names}


class _Names(NamedTuple):
    """The names that a block sees."""

    inner: Scope
    outer: Scope
    suffix: str

    def look_up(self, name: str) -> Operand:
        if found := self.inner.get(name) or self.outer.get(name):
            return found
        if name.startswith("%"):
            raise Unsupported(f"the register {name}")
        return Label(name + self.suffix)  # A branch may come ahead of its label.


def _parse_instruction(text: str, names: _Names) -> Instruction:
    found = INSTRUCTION.fullmatch(text)
    if found is None:
        raise Unsupported(f"the statement `{text}`")
    guard = None
    if found["guard"]:
        predicate = names.look_up(found["guard"])
        assert isinstance(predicate, Register)
        guard = Guard(predicate, is_negated=bool(found["not"]))
    return Instruction(guard, found["opcode"], _parse_operands(found["operands"], names), text)


def _parse_operands(text: str, names: _Names) -> tuple[Operand, ...]:
    """Two destinations, as in `a|b`, are two operands."""
    return tuple(_parse_operand(operand, names) for operand in OPERAND.findall(text))


def _parse_operand(text: str, names: _Names) -> Operand:
    if text.startswith("{"):
        return Vector(_parse_operands(text[1:-1], names))
    if text.startswith("["):
        location, _, coordinates = text[1:-1].partition(",")
        base, _, offset = location.partition("+")
        return Address(
            _parse_operand(base.strip(), names),
            int(offset or 0),
            _parse_operands(coordinates.strip("{ }"), names),
        )
    if found := INTEGER.fullmatch(text):
        return Immediate(int(found["digits"], 0))
    if found := FLOAT.fullmatch(text):
        return Immediate(int(found["bits"], 16))
    return names.look_up(text)
