"""`EngineConfig`: the options that a user may fix."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from cbjax.utils import checks

DTYPES = "bfloat16", "float16", "float32"

LogitsProcessor = Callable[[Array, Array, Array], Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """How an engine runs. A value given here wins, or is refused with the reason.

    Unset fields follow from the model and the device; `engine.config` has them all filled in.

    Attributes:
        dtype: Of weights, activations and KV: bfloat16 on a GPU, float16 on one that lacks it, and
            float32 on a CPU.
        page_size: Tokens per page of the KV pool.
        max_model_len: The longest prompt plus output. Unset, it is the smaller of the model's
            limit and what the pool holds for one request.
        max_batch_tokens: Tokens per step. Longer prompts run in chunks.
        max_batch_requests: Samples that run at once.
        max_memory_percent: The share of the memory left by the weights that the engine may take:
            0.9, or 0.8 with `logits_processors`.
        kv_cache_bytes: The size of the KV pool.
        host_cache_bytes: Host memory for the KV of preempted requests. Unset, there is none.
        attention: "auto" takes the Mosaic GPU kernels wherever they can run and pass their
            self-check, and XLA elsewhere.
        experts: The same choice for a mixture of experts.
        decode_fast_path: Runs batches of decodes alone through a program of their own.
        token_buckets: The token counts that steps are padded to, in multiples of 8.
        max_cached_programs: The most programs to compile. The default buckets are thinned to fit.
        cuda_graphs: Launches each program as CUDA graphs, as by default on a GPU.
        compiler_options: XLA options for the engine's programs, on top of the defaults.
        prefix_cache: Lets requests reuse each other's pages. It is on unless the model has
            recurrent layers. If it is switched off, the samples of one request still share.
        mixed_batches: Lets prompt chunks and decodes share a step.
        async_batching: Dispatches a step before the previous one's tokens reach the host.
        scheduler: Who gets a step's tokens first: decodes ("fifo") or prompts ("prefill_first").
        logprobs_mode: Sampled tokens' logprobs are the model's own ("raw"), or those of the
            distribution that was sampled from, after temperature and filters ("processed").
        logits_processors: Pure JAX functions `(logits, token_ids, lengths) -> logits`, applied in
            order before each request's own options. Row `i` has the prompt and the output so far
            in `token_ids[i, :lengths[i]]`.
        tensor_parallel: The devices to shard the weights and the pool over. Sizes in bytes are
            then for each device.
    """

    dtype: DTypeLike | None = None
    page_size: int | None = None
    max_model_len: int | None = None
    max_batch_tokens: int | None = None
    max_batch_requests: int | None = None
    max_memory_percent: float | None = None
    kv_cache_bytes: int | None = None
    host_cache_bytes: int | None = None
    attention: Literal["auto", "mosaic", "xla"] = "auto"
    experts: Literal["auto", "mosaic", "xla"] = "auto"
    decode_fast_path: bool = True
    token_buckets: Sequence[int] | None = None
    max_cached_programs: int | None = None
    cuda_graphs: bool | None = None
    compiler_options: Mapping[str, Any] | None = None
    prefix_cache: bool | None = None
    mixed_batches: bool = True
    async_batching: bool | None = None
    scheduler: Literal["fifo", "prefill_first"] = "fifo"
    logprobs_mode: Literal["raw", "processed"] = "raw"
    logits_processors: Sequence[LogitsProcessor] = ()
    tensor_parallel: int | None = None

    def __new__(cls, **fields: Any) -> Self:
        checks.check_keywords(cls, fields, _OUR_NAMES)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        checks.check_fields(self, _CHECKS)


def dtype_name(name: str, value: Any) -> str:
    """One of `DTYPES`, given as a string or a dtype."""
    for choice in DTYPES:
        if value == choice or value == jnp.dtype(choice):
            return choice
    raise ValueError(f"{name} must be one of {', '.join(DTYPES)}, not {value!r}")


def _token_buckets(name: str, value: Any) -> tuple[int, ...]:
    buckets = checks.several(checks.integer(8))(name, value)
    if not buckets or any(bucket % 8 for bucket in buckets):
        raise ValueError(f"{name} must be one or more multiples of 8, not {value!r}")
    return tuple(sorted(set(buckets)))


def _function(name: str, value: Any) -> Any:
    if not callable(value):
        raise ValueError(f"{name} must be a function (logits, token_ids, lengths), not {value!r}")
    return value


_CHECKS: dict[str, checks.Check] = {
    "dtype": dtype_name,
    "page_size": checks.integer(1),
    "max_model_len": checks.integer(2),
    "max_batch_tokens": checks.integer(1),
    "max_batch_requests": checks.integer(1),
    "max_memory_percent": checks.fraction,
    "kv_cache_bytes": checks.integer(1),
    "host_cache_bytes": checks.integer(0),
    "attention": checks.one_of("auto", "mosaic", "xla"),
    "experts": checks.one_of("auto", "mosaic", "xla"),
    "decode_fast_path": checks.flag,
    "token_buckets": _token_buckets,
    "max_cached_programs": checks.integer(1),
    "cuda_graphs": checks.flag,
    "compiler_options": checks.mapping,
    "prefix_cache": checks.flag,
    "mixed_batches": checks.flag,
    "async_batching": checks.flag,
    "scheduler": checks.one_of("fifo", "prefill_first"),
    "logprobs_mode": checks.one_of("raw", "processed"),
    "logits_processors": checks.several(_function),
    "tensor_parallel": checks.integer(1),
}

_OUR_NAMES = {
    "torch_dtype": "dtype",
    "block_size": "page_size",
    "max_num_batched_tokens": "max_batch_tokens",
    "max_num_seqs": "max_batch_requests",
    "gpu_memory_utilization": "max_memory_percent",
    "kv_cache_memory_bytes": "kv_cache_bytes",
    "swap_space": "host_cache_bytes",
    "enable_prefix_caching": "prefix_cache",
    "enforce_eager": "cuda_graphs=False",
    "logits_processor": "logits_processors",
    "tensor_parallel_size": "tensor_parallel",
    "tp_size": "tensor_parallel",
    "attn_implementation": "attention",
    "revision": "Engine(cbjax.load_model(source, revision=...))",
}
