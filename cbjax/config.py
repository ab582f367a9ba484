"""`EngineConfig`: the options that a user may fix."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from cbjax.model_args import default_model_args
from cbjax.utils import checks
from cbjax.utils.checks import option

DTYPES = "bfloat16", "float16", "float32"

FP8 = "float8_e4m3fn"

BACKENDS = "auto", "mosaic", "llvm", "xla"
QUANTIZATIONS = "stored", "fp8", "none"

# From (logits, token_ids, lengths) to logits. Row i has its tokens in token_ids[i, :lengths[i]].
# It may take a fourth parameter, `rows`.
LogitsProcessor = Callable[..., Array]

check_version = checks.integer(0, 2**31 - 1)  # Trainers keep versions in int32 arrays.


def dtype_name(name: str, value: Any, choices: Sequence[str] = DTYPES) -> str:
    """One of the choices, given as a string or a dtype."""
    for choice in choices:
        if value == choice or value == jnp.dtype(choice):
            return choice
    raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _token_buckets(name: str, value: Any) -> tuple[int, ...]:
    buckets = checks.several(checks.integer(8))(name, value)
    if not buckets or any(bucket % 8 for bucket in buckets):
        raise ValueError(f"{name} must be one or more multiples of 8, not {value!r}")
    return tuple(sorted(set(buckets)))


def _function(name: str, value: Any) -> Any:
    if not callable(value):
        raise ValueError(f"{name} must be a function (logits, token_ids, lengths), not {value!r}")
    return value


def processor_args(name: str, value: Any) -> dict[str, float]:
    number = checks.real("a number that float32 holds", lambda x: abs(x) < 3e38 or math.isinf(x))
    return {
        checks.text(f"each key of {name}", key): number(f"{name}[{key!r}]", own)
        for key, own in checks.mapping(name, value).items()
    }


@checks.documented
@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The options of an engine. A value given here wins, or is refused with the reason.

    Unset fields follow from the model and the device; `engine.config` has them all filled in.
    """

    dtype: DTypeLike | None = option(
        dtype_name,
        "The dtype of weights and activations. Unset, it is bfloat16 on a GPU, float16 on "
        "one before Ampere, and float32 on a CPU.",
    )
    kv_dtype: DTypeLike | None = option(
        functools.partial(dtype_name, choices=(FP8, *DTYPES)),
        "The dtype of the KV pool. Unset, it is dtype. With float8_e4m3fn, the pool holds twice as "
        "many tokens as with 16 bits, and logprobs are less exact.",
    )
    quantization: Literal["stored", "fp8", "none"] = option(
        checks.one_of(*QUANTIZATIONS),
        "How weights are held: stored keeps a quantized checkpoint's packed, fp8 packs any on "
        "loading and on each update, and none expands them to dtype.",
        default="stored",
    )
    page_size: int | None = option(checks.integer(1), "The tokens in a page of the KV pool.")
    max_model_len: int | None = option(
        checks.integer(2),
        "The most tokens of a prompt plus its output. Unset, it is the smaller of the model's "
        "limit and what the KV pool holds.",
    )
    max_batch_tokens: int | None = option(
        checks.integer(1), "The most tokens in a step. Longer prompts run in chunks."
    )
    max_batch_requests: int | None = option(checks.integer(1), "The most samples that run at once.")
    max_memory_percent: float | None = option(
        checks.fraction,
        "The engine's share, from 0 to 1, of the memory that the weights leave free. Unset, it "
        "is 0.9, or 0.8 with logits processors.",
    )
    kv_cache_bytes: int | None = option(checks.integer(1), "The size of the KV pool.")
    host_cache_bytes: int | None = option(
        checks.integer(0),
        "The host memory for the KV of preempted requests. Unset, they are computed again.",
    )
    attention: Literal["auto", "mosaic", "llvm", "xla"] = option(
        checks.one_of(*BACKENDS),
        "The back end for attention and recurrent layers: mosaic for a GPU's kernels, llvm for a "
        "CPU's, xla, or auto, which takes the kernels wherever they run and pass their self-check.",
        default="auto",
    )
    experts: Literal["auto", "mosaic", "llvm", "xla"] = option(
        checks.one_of(*BACKENDS),
        "The back end for a mixture of experts: mosaic, llvm, xla or auto.",
        default="auto",
    )
    matmul: Literal["auto", "mosaic", "llvm", "xla"] = option(
        checks.one_of(*BACKENDS),
        "The back end for packed weights outside the experts, and on a CPU for all others too: "
        "mosaic, llvm, xla or auto.",
        default="auto",
    )
    decode_fast_path: bool = option(
        checks.flag, "Gives steps that only decode a program of their own.", default=True
    )
    token_buckets: Sequence[int] | None = option(
        _token_buckets, "The token counts that steps are padded to, in multiples of 8."
    )
    max_cached_programs: int | None = option(
        checks.integer(1), "The most programs to compile. The default buckets are thinned to fit."
    )
    cuda_graphs: bool | None = option(
        checks.flag, "Launches each program as a CUDA graph, as by default on a GPU."
    )
    compiler_options: Mapping[str, Any] | None = option(
        checks.mapping, "XLA options for the engine's programs, on top of the defaults."
    )
    prefix_cache: bool | None = option(
        checks.flag,
        "Lets requests reuse each other's KV, as by default. Without it, a request's own samples "
        "still share.",
    )
    max_cached_states: int | None = option(
        checks.integer(0),
        "For a model with recurrent layers, the states that are kept for sharing prompts. Unset, "
        "it is a quarter of max_batch_requests, and at least 2.",
    )
    speculation: Literal["off", "ngram", "mtp"] = option(
        checks.one_of("off", "ngram", "mtp"),
        "Where drafts come from: off, ngram for a request's own text, or mtp for the "
        "checkpoint's draft layer. The samples are the same with any.",
        default="off",
    )
    max_draft_tokens: int | None = option(
        checks.integer(1, 15), "With speculation, the most tokens that a sample drafts in a step."
    )
    mixed_batches: bool = option(
        checks.flag, "Lets prompt chunks and decodes share a step.", default=True
    )
    async_batching: bool | None = option(
        checks.flag,
        "Dispatches a step before the last one's tokens reach the host, as by default on a GPU.",
    )
    scheduler: Literal["fifo", "prefill_first"] = option(
        checks.one_of("fifo", "prefill_first"),
        "What gets a step's tokens first: decodes with fifo, or prompts with prefill_first.",
        default="fifo",
    )
    logprobs_mode: Literal["raw", "processed"] = option(
        checks.one_of("raw", "processed"),
        "Which logprobs are reported: the model's own with raw, or with processed those after "
        "the temperature and filters.",
        default="raw",
    )
    logits_processors: Sequence[LogitsProcessor] = option(
        checks.several(_function),
        "Pure JAX functions that change the logits, in order, before each request's own options.",
        default=(),
    )
    processor_args: Mapping[str, float] | None = option(
        processor_args,
        "The numbers that a request may give the logits processors, by name, with their defaults.",
    )
    model_args: Mapping[str, Any] | None = option(
        default_model_args,
        "The arrays that a request may give the model's layers and hooks, by name, with their "
        "defaults. A default sets the shape and the dtype.",
    )
    max_adapters: int = option(
        checks.integer(0), "The most named LoRA adapters that requests can choose among.", default=0
    )
    max_adapter_rank: int | None = option(
        checks.integer(1), "The highest rank of a named adapter. Unset, it is 16."
    )
    adapter_targets: Sequence[str] | None = option(
        checks.several(checks.text),
        "The projections that named adapters may have, as add_lora names them. Unset, it is all "
        "of them, with the embedding, the head and routed experts.",
    )
    vision: bool | None = option(
        checks.flag,
        "Loads the vision tower, so that chats may have images. Unset, it is on for a module that "
        "has its tower, and for a job or a call of cbjax.generate that has an image.",
    )
    max_image_pixels: int | None = option(
        checks.integer(0),
        "The area that larger images are scaled down to. Unset or 0, it is the checkpoint's.",
    )
    tensor_parallel: int | None = option(
        checks.integer(1),
        "The number of devices to shard the model over. Sizes in bytes are then for each.",
    )
    weight_version: int = option(
        check_version,
        "The version that completions report for the first weights, as for a run that restarts.",
        default=0,
    )

    def __new__(cls, **fields: Any) -> Self:
        checks.check_keywords(cls, fields, _OUR_NAMES)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        checks.check_fields(self)


_OUR_NAMES = {
    "torch_dtype": "dtype",
    "kv_cache_dtype": "kv_dtype",
    "block_size": "page_size",
    "max_num_batched_tokens": "max_batch_tokens",
    "max_num_seqs": "max_batch_requests",
    "gpu_memory_utilization": "max_memory_percent",
    "kv_cache_memory_bytes": "kv_cache_bytes",
    "max_pixels": "max_image_pixels",
    "swap_space": "host_cache_bytes",
    "enable_prefix_caching": "prefix_cache",
    "enforce_eager": "cuda_graphs=False",
    "logits_processor": "logits_processors",
    "tensor_parallel_size": "tensor_parallel",
    "speculative_config": "speculation",
    "num_speculative_tokens": "max_draft_tokens",
    "enable_lora": "max_adapters",
    "max_loras": "max_adapters",
    "max_lora_rank": "max_adapter_rank",
    "lora_target_modules": "adapter_targets",
    "tp_size": "tensor_parallel",
    "attn_implementation": "attention",
    "revision": "Engine(cbjax.load_model(source, revision=...))",
}
