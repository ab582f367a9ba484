"""The instructions that the simulator has, a file for each kind.

A decoder takes an instruction's operands, and the named groups of its pattern as keywords. It
returns an `Action`, which runs the instruction on a warpgroup's active threads. A pattern has to
match the whole opcode, so a modifier that nobody has thought about is refused too.
"""

import functools
from collections.abc import Callable

from tests.ptx import Unsupported
from tests.ptx.instructions import arithmetic, copies, loads, products, synchronization
from tests.ptx.instructions.operands import Action
from tests.ptx.parser import Instruction

KINDS = arithmetic, loads, copies, products, synchronization


def decode(instruction: Instruction) -> Action:
    return _decoder(instruction.opcode)(*instruction.operands)


@functools.cache
def _decoder(opcode: str) -> Callable[..., Action]:
    for kind in KINDS:
        for pattern, decoder in kind.instruction.decoders:
            if found := pattern.fullmatch(opcode):
                return functools.partial(decoder, **found.groupdict())
    raise Unsupported(f"the simulator lacks the instruction {opcode}")
