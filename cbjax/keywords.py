"""The types of the keywords that set single options. A test holds them to their dataclasses."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import jax
from jax.typing import DTypeLike

from cbjax.config import LogitsProcessor


class SamplingKeywords(TypedDict, total=False):
    """The fields of `SamplingParams`."""

    max_new_tokens: int | None
    min_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    n: int
    seed: int | jax.Array | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_in_text: bool
    skip_special_tokens: bool
    chat_template_kwargs: Mapping[str, Any] | None
    logprobs: int | None
    prompt_logprobs: int | None
    json_schema: Mapping[str, Any] | str | type | None
    regex: str | None
    choices: Sequence[str] | None
    return_routed_experts: bool
    processor_args: Mapping[str, float] | None
    model_args: Mapping[str, Any] | None
    adapter: str | None


class EngineKeywords(TypedDict, total=False):
    """The fields of `EngineConfig`."""

    dtype: DTypeLike | None
    kv_dtype: DTypeLike | None
    quantization: Literal["stored", "fp8", "none"]
    page_size: int | None
    max_model_len: int | None
    max_batch_tokens: int | None
    max_batch_requests: int | None
    max_memory_percent: float | None
    kv_cache_bytes: int | None
    host_cache_bytes: int | None
    attention: Literal["auto", "mosaic", "llvm", "xla"]
    experts: Literal["auto", "mosaic", "llvm", "xla"]
    matmul: Literal["auto", "mosaic", "llvm", "xla"]
    decode_fast_path: bool
    token_buckets: Sequence[int] | None
    max_cached_programs: int | None
    cuda_graphs: bool | None
    compiler_options: Mapping[str, Any] | None
    prefix_cache: bool | None
    max_cached_states: int | None
    speculation: Literal["off", "ngram", "mtp"]
    max_draft_tokens: int | None
    mixed_batches: bool
    async_batching: bool | None
    scheduler: Literal["fifo", "prefill_first"]
    logprobs_mode: Literal["raw", "processed"]
    logits_processors: Sequence[LogitsProcessor]
    processor_args: Mapping[str, float] | None
    model_args: Mapping[str, Any] | None
    max_adapters: int
    max_adapter_rank: int | None
    adapter_targets: Sequence[str] | None
    vision: bool | None
    max_image_pixels: int | None
    tensor_parallel: int | None
    weight_version: int
