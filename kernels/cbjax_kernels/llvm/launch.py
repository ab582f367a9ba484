"""Compiles a traced kernel, and calls it from JAX."""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm
from llvmlite import ir

from cbjax_kernels.cpus import Cpu
from cbjax_kernels.llvm import ffi
from cbjax_kernels.llvm.threads import new_function, share
from cbjax_kernels.llvm.tracing import POINTER, Index, Ref, Value, builder, function_body, index

_lock = threading.Lock()
_engines: dict[str, Any] = {}  # They own the machine code, which XLA may call at any time.


class Stage(NamedTuple):
    """Runs `body(item, *refs)` for each of `items(*refs)` items, on any threads and in any order.

    Items must not wait for one another, since one thread may run them all.
    """

    body: Callable[..., None]
    items: Callable[..., Index] = lambda *refs: 1


class Kernel:
    """Stages that run one after another, over arrays of these dtypes: `inputs`, and then results.

    Its name is a hash of its code and its CPU, so JAX's cache never mistakes another for it.
    """

    def __init__(
        self, cpu: Cpu, stages: Sequence[Stage], dtypes: Sequence[str], inputs: int
    ) -> None:
        self._cpu = cpu
        self._code = _trace(stages, dtypes, inputs)
        identity = [self._code, cpu.triple, cpu.name, *sorted(cpu.features)]
        self.name = "cbjax_" + hashlib.sha256("\n".join(identity).encode()).hexdigest()[:24]

    def __call__(
        self, *inputs: Any, results: Sequence[Any], aliases: Mapping[int, int] | None = None
    ) -> Sequence[jax.Array]:
        """`results` have the results' shapes and dtypes. `aliases` maps inputs to results."""
        self._register()
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
        return jax.ffi.ffi_call(self.name, types, input_output_aliases=dict(aliases or {}))(*inputs)

    def assembly(self) -> str:
        """Its machine code as text, to read. The CPU need not be this one."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        module, machine = self._optimized()
        return machine.emit_assembly(module)

    def _register(self) -> None:
        with _lock:
            if self.name in _engines:
                return
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            engine = llvm.create_mcjit_compiler(*self._optimized())
            engine.finalize_object()
            handler = ctypes.CFUNCTYPE(None)(engine.get_function_address("handler"))
            jax.ffi.register_ffi_target(self.name, jax.ffi.pycapsule(handler), platform="cpu")
            _engines[self.name] = engine

    def _optimized(self) -> tuple[Any, Any]:
        """A kernel is already in vectors and tiles, so it needs only a few quick passes."""
        cpu = self._cpu
        features = ",".join(f"+{feature}" for feature in sorted(cpu.features))
        target = llvm.Target.from_triple(cpu.triple)
        machine = target.create_target_machine(cpu.name, features, opt=2, jit=True)
        # Without this attribute, LLVM splits each vector of 512 bits on some CPUs.
        code = self._code.replace(" nounwind", ' nounwind "min-legal-vector-width"="512"')
        module = llvm.parse_assembly(code)
        module.triple = cpu.triple
        module.data_layout = str(machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        return module, machine


def _trace(stages: Sequence[Stage], dtypes: Sequence[str], inputs: int) -> str:
    """The text of an LLVM module, whose `handler` XLA calls."""

    def run_item(stage: Stage, item: Value, frame: Ref) -> None:
        stage.body(item, *ffi.buffers(frame, dtypes, inputs))

    module = ir.Module()
    handler = new_function(module, "handler", POINTER)
    with function_body(handler):
        frame = Ref(handler.args[0], "pointer")
        ffi.answer_for_metadata(frame)
        for stage in stages:
            count = index(stage.items(*ffi.buffers(frame, dtypes, inputs)))
            share(frame, count, functools.partial(run_item, stage))
        builder().ret(POINTER(None))
    return str(module)
