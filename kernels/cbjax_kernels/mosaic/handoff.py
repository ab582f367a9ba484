"""Orders a kernel's own stores to global memory before their readers, which Pallas cannot say."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, memref

from cbjax_kernels.cards import Card
from cbjax_kernels.mosaic.registers import Ref

TICKET = plgpu.SMEM((1,), jnp.int32)  # The scratch type that `arrive` takes.


def arrive(counter: Ref, ticket: Ref) -> Array:
    """Adds 1 to a counter of shape [1] in global memory, and returns its earlier value.

    A thread block that arrives can read whatever the earlier ones stored before they arrived.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def add_one(context: Any, counter: ir.Value, ticket: ir.Value) -> None:
        mgpu.warpgroup_barrier()  # The one thread's release then covers all the threads' stores.
        with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
            earlier = llvm.inline_asm(
                ir.IntegerType.get_signless(32),
                [mgpu.utils.memref_ptr(counter)],
                "atom.acq_rel.gpu.global.add.u32 $0, [$1], 1;",
                "=r,l,~{memory}",
                has_side_effects=True,
            )
            memref.store(earlier, ticket, [mgpu.c(0, ir.IndexType.get())])
        mgpu.warpgroup_barrier()

    add_one(counter, ticket)
    return ticket[0]


def before_copies(card: Card) -> None:
    """Lets this warpgroup's later copies into shared memory see what it has stored."""

    @plgpu.inline_mgpu()
    def fence(context: Any) -> None:
        void = ir.Type.parse("!llvm.void")
        # Copies read from the L2 cache, and TMA's do so through a proxy of their own.
        instructions = ["fence.acq_rel.gpu;"]
        if card.has_tma:
            instructions.append("fence.proxy.async.global;")
        for instruction in instructions:
            llvm.inline_asm(void, [], instruction, "~{memory}", has_side_effects=True)
        mgpu.warpgroup_barrier()

    fence()
