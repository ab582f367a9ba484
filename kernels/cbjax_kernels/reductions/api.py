"""The API of reductions along the last axis, for a model and a sampler.

XLA sums in an order that depends on the array's shape, so a row's result depends on its batch. An
engine on a CPU therefore traces its programs under `using(LlvmRowwise(...))`. Anywhere else these
are XLA's own ops, and have gradients.
"""

from typing import Any

import jax

from cbjax_kernels.cpus import Cpu
from cbjax_kernels.reductions.xla import XlaRowwise

# It is thread-local, and JAX's caches of traced functions are keyed by it.
using = jax.make_user_context(XlaRowwise())


def rowwise() -> XlaRowwise:
    """The back end that is in use."""
    return using.value


def rowwise_backend(name: str, device: Any) -> XlaRowwise:
    """The back end called "xla" or "llvm"."""
    if name == "xla":
        return XlaRowwise()
    from cbjax_kernels.reductions.llvm import LlvmRowwise  # An engine on a GPU needs no llvmlite.

    return LlvmRowwise(Cpu.host())
