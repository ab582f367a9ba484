"""Runs a kernel's host code, which Mosaic gives as LLVM IR, with stand-ins for its CUDA calls.

That code builds the tensor maps and the parameters, and then launches the kernel or, from jax
0.12 on, describes its launch. `jaxlib/mosaic/gpu/runtime.cc` has the calls' signatures.
"""

import ctypes
import dataclasses
from collections.abc import Sequence

import llvmlite.binding as llvm
import numpy as np

from tests.ptx import Unsupported
from tests.ptx.global_memory import GlobalMemory
from tests.ptx.machine import THREADS, Launch
from tests.ptx.parser import Parameter
from tests.ptx.tensor_maps import MOST_AXES, SIGNATURE, TensorMap

# The bytes of an element, by Mosaic's number for its type.
ITEMSIZES = {1: 1, 2: 2, 3: 4, 4: 8, 5: 2, 6: 4, 7: 2, 9: 4, 10: 8}

Int64s = ctypes.POINTER(ctypes.c_int64)
Pointers = ctypes.POINTER(ctypes.c_void_p)


@dataclasses.dataclass
class _Request:
    """What the host code asks to be launched. `dimensions` are its call's eleven integers."""

    layout: Sequence[Parameter]
    parameters: bytearray
    dimensions: Sequence[int] = ()


@ctypes.CFUNCTYPE(
    None,
    ctypes.POINTER(TensorMap),
    *[ctypes.c_int64] * 3,
    *[Int64s] * 2,
    ctypes.c_int64,
    Int64s,
)
def _init_tensor_map(
    target: "ctypes._Pointer[TensorMap]",
    base: int,
    element_type: int,
    rank: int,
    shape: Sequence[int],
    strides: Sequence[int],
    swizzle: int,
    box: Sequence[int],
) -> None:
    if rank <= MOST_AXES and element_type in ITEMSIZES:  # Else it lacks its signature.
        axes = (tuple(values[:rank]) for values in (shape, strides, box))
        target[0] = TensorMap(base, *axes, rank, ITEMSIZES[element_type], swizzle, SIGNATURE)


@ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.py_object, *[ctypes.c_int32] * 11, ctypes.c_void_p, Pointers
)
def _record_launch(request: _Request, *arguments: "int | ctypes._Pointer[ctypes.c_void_p]") -> int:
    *dimensions, _, addresses = arguments
    request.dimensions = dimensions  # type: ignore[assignment]
    for number, (offset, size) in enumerate(request.layout):
        value = ctypes.string_at(addresses[number], size)  # type: ignore[index]
        request.parameters[offset : offset + size] = value
    return 0


STAND_INS = {
    "mosaic_gpu_init_tma_desc": _init_tensor_map,
    "mosaic_gpu_launch_kernel": _record_launch,
    "mosaic_gpu_build_kernel_spec": _record_launch,
}


class HostCode:
    """A kernel's host code, compiled for this CPU."""

    def __init__(self, llvm_ir: str, layout: Sequence[Parameter], registers: int) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        for name, stand_in in STAND_INS.items():
            llvm.add_symbol(name, ctypes.cast(stand_in, ctypes.c_void_p).value)
        module = llvm.parse_assembly(llvm_ir)
        for function in module.functions:
            is_called = f"@{function.name}(" in llvm_ir.partition("\ndefine ")[2]
            if function.is_declaration and is_called and function.name not in STAND_INS:
                raise Unsupported(f"the host code's call of {function.name}")
        entry = next(x for x in module.functions if x.name.startswith("_mlir_ciface"))

        machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._address = self._engine.get_function_address(entry.name)
        self._takes_stream = len(list(entry.arguments)) == 3
        self._layout = layout
        self._registers = registers

    def launch(self, memory: GlobalMemory) -> Launch:
        """The launch that the host code makes for these buffers."""
        request = _Request(self._layout, bytearray(sum(self._layout[-1])))
        buffers = (ctypes.c_void_p * len(memory.addresses))(*memory.addresses)
        stream = [ctypes.c_void_p()] if self._takes_stream else []
        # The first argument is opaque to the host code, which hands it on to `_record_launch`.
        ctypes.CFUNCTYPE(None)(self._address)(ctypes.py_object(request), *stream, buffers)

        grid, cluster, block = np.reshape(request.dimensions[:9], (3, 3)).tolist()
        shared_bytes, is_dependent_launch = request.dimensions[9:]
        is_flat = grid[1:] == block[1:] == [1, 1]
        if not is_flat or any(cluster) or block[0] % len(THREADS):
            raise Unsupported(f"a launch of {request.dimensions}")
        parameters = np.frombuffer(request.parameters, np.uint8)
        return Launch(
            grid[0],
            block[0],
            shared_bytes,
            self._registers,
            parameters,
            memory,
            bool(is_dependent_launch),
        )
