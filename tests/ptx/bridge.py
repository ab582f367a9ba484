"""Makes JAX programs on a CPU run their Mosaic GPU kernels in the simulator."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.mlir import ir
from jax.interpreters import mlir

from cbjax.check.targets import absent_cards
from tests.ptx.compiler import Compiled, compile_kernel
from tests.ptx.global_memory import GlobalMemory
from tests.ptx.host_code import HostCode
from tests.ptx.launch import Program
from tests.ptx.parser import parse
from tests.ptx.shared_memory import POISON

# A compiler prints nothing for a kernel that it has seen, so these last as long as it does.
_compiled: dict[tuple[str, bytes], Compiled] = {}


@dataclasses.dataclass
class Simulation:
    """The kernels that run for one architecture.

    Attributes:
        edit: Changes each kernel's PTX, to plant a fault.
        reverse: Whether thread blocks and warpgroups run from the last to the first.
        launches: The name of each kernel that has run.
        spills: The most bytes of registers that a kernel of each name spills.
        registers: The most registers that a thread of such a kernel has.
    """

    target: str
    edit: Callable[[str], str]
    reverse: bool
    launches: list[str] = dataclasses.field(default_factory=list)
    spills: dict[str, int] = dataclasses.field(default_factory=dict)
    registers: dict[str, int] = dataclasses.field(default_factory=dict)

    def lower(
        self, lower_for_gpu: Callable[..., Any], ctx: Any, *operands: Any, **kernel: Any
    ) -> Any:
        """Lowers a kernel as for a GPU, and then puts a callback in place of its custom call."""
        custom_call = lower_for_gpu(ctx, *operands, **kernel)[0].owner
        attributes = _attributes(custom_call)
        custom_call.erase()
        key = self.target, attributes["kernel_hash"]
        if key not in _compiled:
            _compiled[key] = compile_kernel(self.target, attributes)

        aliases = dict(kernel["input_output_aliases"])
        run = self._runner(_compiled[key], aliases)
        callback = buffer_callback(run, list(ctx.avals_out), input_output_aliases=aliases)
        return mlir.lower_fun(callback)(ctx, *operands)

    def _runner(self, compiled: Compiled, aliases: dict[int, int]) -> Callable[..., None]:
        """A function that runs the kernel in place, on XLA's own buffers."""
        program = Program(parse(self.edit(compiled.ptx)))
        host_code = HostCode(compiled.host_code, program.kernel.parameters, compiled.registers)
        ((name, spilled),) = compiled.spills.items()
        self.spills[name] = max(self.spills.get(name, 0), spilled)
        self.registers[name] = max(self.registers.get(name, 0), compiled.registers)

        def run(context: Any, output_buffers: Sequence[Any], *input_buffers: Any) -> None:
            inputs = [np.asarray(buffer) for buffer in input_buffers]
            outputs = [np.asarray(buffer) for buffer in output_buffers]
            for number, output in enumerate(outputs):
                if number not in aliases.values():
                    output.reshape(-1).view(np.uint8).fill(POISON)
            for operand, result in aliases.items():
                inputs[operand] = outputs[result]
            self.launches.append(name)
            program.run(host_code.launch(GlobalMemory(inputs + outputs)), self.reverse)

        return run


def _attributes(custom_call: Any) -> dict[str, Any]:
    def value(attribute: Any) -> Any:
        return attribute.value_bytes if isinstance(attribute, ir.StringAttr) else attribute.value

    return {x.name: value(x.attr) for x in custom_call.attributes["mhlo.backend_config"]}


@contextlib.contextmanager
def simulated(
    target: str, edit: Callable[[str], str] = str, reverse: bool = False
) -> Iterator[Simulation]:
    """Programs that are lowered in this block, on any thread, run their kernels as `target` would.

    JAX has no public way to lower one platform's kernels for another, so this patches it.
    """
    pallas = importlib.import_module("jax._src.pallas.mpmd")
    mosaic = importlib.import_module("jax.experimental.mosaic.gpu.core")
    simulation = Simulation(target, edit, reverse)
    lower = functools.partial(simulation.lower, mosaic._mosaic_gpu_lowering_rule)
    with (
        absent_cards(target),
        mock.patch.object(pallas, "_mpmd_map_fallback_lowering", pallas._mpmd_map_mgpu_lowering),
        mock.patch.object(mosaic, "_mosaic_gpu_lowering_rule", lower),
    ):
        jax.clear_caches()  # They hold kernels that were lowered for another target.
        try:
            yield simulation
        finally:
            jax.clear_caches()
