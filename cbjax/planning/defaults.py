"""The defaults that planning starts from on each kind of device.

The GPU figures and XLA settings here are from prototypes on an H200, except where noted.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from cbjax.planning import buckets
from cbjax.planning.plan import Drafting
from cbjax.utils.units import GIB

COMMAND_BUFFERS = "xla_gpu_enable_command_buffer"  # XLA's name for CUDA graphs.
STRAIGHT_COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION"
if jax.__version_info__ >= (0, 12, 1):
    STRAIGHT_COMMANDS += ",COLLECTIVES_KERNEL"
# CUDA graphs take XLA's default commands, plus loops, which would else sync on every iteration.
GRAPH_COMMANDS = f"{STRAIGHT_COMMANDS},CONDITIONAL,WHILE"
DISABLED_PASSES = (
    "rematerialization",  # Miscounts the pool, takes the card for full, and repeats work.
    "dynamic-slice-annotator",  # Turns slices into calls that a CUDA graph cannot take.
    "cublas-pad-for-gemms",  # On every step, copies a weight whose size is no multiple of 8.
)
AUTOTUNE_LEVEL = "xla_gpu_autotune_level"
# Untuned, cuBLAS picks a poor kernel for steps of these sizes. For other sizes it does as well or
# better without tuning, and compiles sooner.
AUTOTUNED_TOKENS = range(97, 257)


@dataclasses.dataclass(frozen=True)
class Defaults:
    """The defaults on one kind of device. Most are those of `EngineConfig`'s fields.

    Attributes:
        decode_only_buckets: Those of `token_buckets` that steps with prompts do without.
        pays_for_each_row: Whether even a few rows of padding slow a step down.
        modest_pool: The pool's bytes for an unknown workload. None takes all there is room for.
        flops_per_copied_byte: The device's matmul rate over that of its link to host memory.
    """

    name: str
    page_size: int
    max_batch_tokens: int
    max_batch_requests: int
    token_buckets: tuple[int, ...]
    decode_only_buckets: frozenset[int]
    compiler_options: Mapping[str, Any]
    async_batching: bool
    pays_for_each_row: bool
    drafting: Drafting
    modest_pool: int | None
    flops_per_copied_byte: int


# A CPU's memory is shared with everything else, and its programs are slow to compile.
CPU = Defaults(
    name="a CPU",
    page_size=16,
    max_batch_tokens=512,
    max_batch_requests=64,
    token_buckets=buckets.COARSE,
    decode_only_buckets=frozenset(),
    compiler_options={},
    async_batching=False,
    pays_for_each_row=True,
    drafting=Drafting(max_drafts=7, max_rows=32, free_tokens=8),
    modest_pool=2 * GIB,
    flops_per_copied_byte=20,  # 100 GFLOP/s and 5 GB/s.
)
GPU = Defaults(
    name="a GPU",
    page_size=64,
    max_batch_tokens=4096,
    max_batch_requests=512,
    token_buckets=buckets.FINE,
    decode_only_buckets=buckets.FOR_DECODES_ONLY,
    compiler_options={
        # cuBLAS compiles twice as fast, and is faster on small batches.
        "xla_gpu_enable_triton_gemm": False,
        "xla_disable_hlo_passes": ",".join(DISABLED_PASSES),
        "xla_gpu_enable_dynamic_slice_fusion": False,
        # Tuning a fusion takes a copy of its operands, and one of them may be the pool.
        "xla_gpu_experimental_enable_fusion_autotuner": False,
        COMMAND_BUFFERS: GRAPH_COMMANDS,
    },
    async_batching=True,
    pays_for_each_row=False,
    drafting=Drafting(max_drafts=3, max_rows=128, free_tokens=200),  # Not measured on a GPU.
    modest_pool=None,
    flops_per_copied_byte=28_000,  # 700 TFLOP/s and 25 GB/s.
)


def for_device(device: jax.Device) -> Defaults:
    """Returns a device's defaults. Other accelerators take a GPU's, without its XLA options."""
    if device.platform == "cpu":
        return CPU
    if device.platform == "gpu":
        return GPU
    return dataclasses.replace(GPU, compiler_options={})


def has_loops_in_graphs(options: Mapping[str, Any]) -> bool:
    return "WHILE" in options.get(COMMAND_BUFFERS, "")


def autotune_level(options: Mapping[str, Any] | None, tokens: int) -> int:
    """Returns XLA's autotuning level for a step's size on a GPU, unless `options` set one."""
    if options and AUTOTUNE_LEVEL in options:
        return int(options[AUTOTUNE_LEVEL])
    return 4 if tokens in AUTOTUNED_TOKENS else 0
