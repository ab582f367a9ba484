"""Where planning starts on each kind of device."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from cbjax.planning import buckets
from cbjax.planning.plan import Drafting
from cbjax.utils.units import GIB

COMMAND_BUFFERS = "xla_gpu_enable_command_buffer"  # XLA's name for CUDA graphs.
STRAIGHT_COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION"
STRAIGHT_COMMANDS += ",COLLECTIVES_KERNEL" * (jax.__version_info__ >= (0, 12, 1))
# What goes into them: XLA's own choice, and loops, whose every pass would else wait for the host.
GRAPH_COMMANDS = f"{STRAIGHT_COMMANDS},CONDITIONAL,WHILE"
DISABLED_PASSES = (
    "rematerialization",  # It miscounts the pool, takes the card for full, and repeats work.
    "dynamic-slice-annotator",  # With its fusion, it turns slices into calls that no graph takes.
    "cublas-pad-for-gemms",  # On every step, it copies a weight whose size is no multiple of 8.
)
AUTOTUNE_LEVEL = "xla_gpu_autotune_level"
# Untuned, cuBLAS picks a poor kernel for steps of these sizes. For the others it does as well or
# better without tuning, and compiles sooner.
AUTOTUNED_TOKENS = range(97, 257)


@dataclasses.dataclass(frozen=True)
class Defaults:
    """The defaults on one kind of device. Most are those of `EngineConfig`'s fields.

    Attributes:
        pays_for_each_row: Whether even a few rows of padding slow a step down.
        modest_pool: The pool's size for a workload that is unknown, if not all there is room for.
        flops_per_copied_byte: The device's matmul rate over that of its link to host memory.
    """

    name: str
    page_size: int
    max_batch_tokens: int
    max_batch_requests: int
    token_buckets: tuple[int, ...]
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
    drafting=Drafting(max_drafts=3, max_rows=128, free_tokens=200),  # No card has measured them.
    modest_pool=None,
    flops_per_copied_byte=28_000,  # 700 TFLOP/s and 25 GB/s.
)


def for_device(device: Any) -> Defaults:
    if device.platform == "cpu":
        return CPU
    return GPU if device.platform == "gpu" else dataclasses.replace(GPU, compiler_options={})


def has_loops_in_graphs(options: Mapping[str, Any]) -> bool:
    return "WHILE" in options.get(COMMAND_BUFFERS, "")


def autotune_level(options: Mapping[str, Any] | None, tokens: int) -> int:
    """XLA's level for a step of this size on a GPU, unless the user's `options` give one."""
    return int((options or {}).get(AUTOTUNE_LEVEL, 4 if tokens in AUTOTUNED_TOKENS else 0))
