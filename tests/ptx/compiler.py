"""Compiles a Mosaic GPU kernel for an absent card, with the real Mosaic, LLVM and ptxas.

Mosaic fixes its target for the life of a process, so each architecture has a process of its own.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from cbjax.bench import processes
from cbjax.check.dumps import mosaic_dumps, spills_in
from cbjax.check.targets import absent_cards, shapes_like

PTX = re.compile(r"^\.version .*?^}$", re.MULTILINE | re.DOTALL)
HOST_CODE = re.compile(r"^; ModuleID.*^}$", re.MULTILINE | re.DOTALL)
REGISTERS = re.compile(r"Used (\d+) registers")

_open_processes = contextlib.ExitStack()


class Compiled(NamedTuple):
    """What the compilers made of a kernel.

    Attributes:
        registers: Those of each thread.
        spills: The bytes of registers that it stores to memory, under its name.
    """

    ptx: str
    host_code: str
    registers: int
    spills: dict[str, int]


def compile_kernel(target: str, attributes: Mapping[str, Any]) -> Compiled:
    """`attributes` are those of the kernel's custom call, which include its MLIR module."""
    return _process_for(target)(_compile_here, target, attributes)


@functools.cache
def _process_for(target: str) -> Callable[..., Any]:
    call = _open_processes.enter_context(processes.process(apart=True))
    call(_compile_as_users_do)
    return call


def _compile_as_users_do() -> None:
    os.environ.pop("XLA_FLAGS", None)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # A hit would leave no dump.


def _compile_here(target: str, attributes: Mapping[str, Any]) -> Compiled:
    # The module has the kernel's shapes, so those of the call do not matter.
    operand = np.zeros(1, np.int32)
    call = functools.partial(jax.ffi.ffi_call("mosaic_gpu_v2", operand), **attributes)
    with absent_cards(target) as mesh, mosaic_dumps("PTX", "PTXAS", "HOST_LLVM") as dumps:
        jax.jit(call).lower(shapes_like(operand, mesh)).compile({"xla_gpu_autotune_level": 0})
    text = dumps.getvalue()
    (ptx,) = PTX.findall(text)[:1]
    (host_code,) = HOST_CODE.findall(text)
    (registers,) = REGISTERS.findall(text)
    return Compiled(ptx, host_code, int(registers), spills_in(text))
