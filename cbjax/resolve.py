"""From a user's config, a model and a device to a complete plan. Pure: nothing is allocated."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from cbjax.config import EngineConfig
from cbjax.device import default_dtype
from cbjax.execution import buckets
from cbjax.memory import sizing
from cbjax.memory.layout import KVLayout, KVShape
from cbjax.memory.sizing import GIB, format_bytes
from cbjax.models.config import DecoderConfig
from cbjax_kernels import mosaic_obstacle


class NoRoomError(ValueError):
    """The device has too little free memory for the engine as configured."""


@dataclasses.dataclass(frozen=True)
class Defaults:
    page_size: int
    max_batch_tokens: int
    max_batch_requests: int
    token_buckets: tuple[int, ...]
    async_batching: bool
    largest_pool: int | None


# A CPU's memory is shared with everything else, and its programs are slow to compile.
CPU_DEFAULTS = Defaults(
    page_size=16,
    max_batch_tokens=512,
    max_batch_requests=64,
    token_buckets=buckets.COARSE,
    async_batching=False,
    largest_pool=2 * GIB,
)
GPU_DEFAULTS = Defaults(
    page_size=64,
    max_batch_tokens=4096,
    max_batch_requests=512,
    token_buckets=buckets.FINE,
    async_batching=True,
    largest_pool=None,
)

GPU_COMPILER_OPTIONS = {
    # cuBLAS without autotuning compiles twice as fast, and is faster on small batches.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    # This pass miscounts the pool, concludes that the card is full, and repeats work to save room.
    "xla_disable_hlo_passes": "rematerialization",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """`config` with every field filled in, and what follows from it.

    Attributes:
        backends: The attention back end of each layer group.
        length_limit: What sets `max_model_len`, and how to raise it.
        reasons: Why the choices that a user may not expect were made.
    """

    config: EngineConfig
    dtype: str
    max_len: int
    max_tokens: int
    max_requests: int
    buckets: buckets.Buckets
    layout: KVLayout
    blocks: int
    backends: tuple[str, ...]
    length_limit: str
    reasons: tuple[str, ...]


def resolve(user: EngineConfig, model: DecoderConfig, device: Any, free_bytes: int) -> Plan:
    """`free_bytes` is the device's free memory once the weights are on it."""
    defaults = CPU_DEFAULTS if device.platform == "cpu" else GPU_DEFAULTS
    dtype = str(user.dtype or default_dtype(device))
    if user.max_model_len and user.max_model_len > model.max_positions:
        raise ValueError(
            f"max_model_len is {user.max_model_len}, but the model has {model.max_positions} "
            "positions; lower it, or stretch the model with load_model(config_overrides=...)"
        )

    budget = int(free_bytes * user.max_memory_percent)
    tokens, requests, working = _batch_limits(user, defaults, model, budget)
    specs = [layer.attention for layer in model.layers]
    shapes = [KVShape(spec.kv_heads, spec.head_dim, spec.window) for spec in specs]
    page_size = user.page_size or defaults.page_size
    layout = KVLayout.build(shapes, page_size, jnp.dtype(dtype).itemsize, max_chunk=tokens)
    backends, reasons = zip(
        *(_backend(user, device, dtype, layout, g.shape) for g in layout.groups), strict=True
    )

    wanted_len = user.max_model_len or model.max_positions
    blocks = _pool_blocks(user, defaults, layout, budget - working, requests, wanted_len)
    max_len = layout.longest_request(blocks, wanted_len)
    pool_bytes = blocks * layout.block_bytes
    length_limit = _way_to_a_longer_limit(user, pool_bytes, pool_binds=max_len < wanted_len)

    ladder = user.token_buckets or buckets.up_to(defaults.token_buckets, tokens)
    options = GPU_COMPILER_OPTIONS if device.platform == "gpu" else {}
    overlap = defaults.async_batching if user.async_batching is None else user.async_batching
    config = dataclasses.replace(
        user,
        dtype=dtype,
        page_size=page_size,
        max_model_len=max_len,
        max_batch_tokens=tokens,
        max_batch_requests=requests,
        kv_cache_bytes=pool_bytes,
        attention=backends[0] if len(set(backends)) == 1 else "auto",
        token_buckets=ladder,
        compiler_options=options | dict(user.compiler_options or {}),
        async_batching=overlap,
    )
    return Plan(
        config=config,
        dtype=dtype,
        max_len=max_len,
        max_tokens=tokens,
        max_requests=requests,
        buckets=buckets.Buckets.build(ladder, tokens, requests),
        layout=layout,
        blocks=blocks,
        backends=backends,
        length_limit=length_limit,
        reasons=(
            *reasons,
            f"the KV pool takes {format_bytes(pool_bytes)} in {blocks} blocks",
            f"max_model_len is {max_len}; for more, {length_limit}",
        ),
    )


def _batch_limits(
    user: EngineConfig, defaults: Defaults, model: DecoderConfig, budget: int
) -> tuple[int, int, int]:
    """Tokens and requests a step, and the bytes they need. Unset ones shrink to spare the pool."""
    largest_bucket = max(user.token_buckets) if user.token_buckets else None
    fixed_tokens = user.max_batch_tokens or largest_bucket
    if fixed_tokens and largest_bucket and fixed_tokens > largest_bucket:
        raise ValueError(
            f"max_batch_tokens is {fixed_tokens}, but the largest of token_buckets is "
            f"{largest_bucket}; add a larger bucket"
        )
    specs = [layer.attention for layer in model.layers]
    qkv = max(spec.kv_heads * (spec.group + 2) * spec.head_dim for spec in specs)
    widths = sizing.Widths(model.hidden_size, qkv, model.mlp_size, model.vocab_size)
    for divisor in 1, 2, 4, 8:
        tokens = fixed_tokens or defaults.max_batch_tokens // divisor
        requests = user.max_batch_requests or defaults.max_batch_requests // divisor
        working = sizing.working_bytes(widths, tokens, requests)
        if working <= budget // 4:
            break
    return tokens, requests, working


def _backend(
    user: EngineConfig, device: Any, dtype: str, layout: KVLayout, shape: KVShape
) -> tuple[str, str]:
    """A layer group's attention back end, and the reason for it."""
    layers = f"layers with a window of {shape.window}" if shape.window else "full-attention layers"
    if user.attention == "xla":
        return "xla", f"{layers} use XLA attention, as configured"
    obstacle = mosaic_obstacle(device, dtype, shape.head_dim, layout.page_size, layout.lanes)
    if obstacle is None:
        return "mosaic", f"{layers} use the Mosaic GPU kernels"
    if user.attention == "mosaic":
        raise ValueError(f"the Mosaic GPU kernels cannot run: {obstacle}; use attention='xla'")
    return "xla", f"{layers} use XLA attention and not the Mosaic GPU kernels: {obstacle}"


def _pool_blocks(
    user: EngineConfig, defaults: Defaults, layout: KVLayout, room: int, requests: int, max_len: int
) -> int:
    shortest = user.max_model_len or 2
    needed = layout.blocks_for(shortest)
    if user.kv_cache_bytes is None:
        share = min(room, defaults.largest_pool or room)
        blocks = max(sizing.default_blocks(layout, share, requests, max_len), needed)
    elif (blocks := user.kv_cache_bytes // layout.block_bytes) < needed:
        raise ValueError(
            f"kv_cache_bytes is {user.kv_cache_bytes}, but a request of {shortest} tokens needs "
            f"{needed * layout.block_bytes}; raise it, or lower max_model_len or page_size"
        )
    if blocks * layout.block_bytes > room:
        raise NoRoomError(
            f"the KV pool needs {format_bytes(blocks * layout.block_bytes)}, but the weights and "
            f"the steps' own memory leave {format_bytes(max(room, 0))}; lower kv_cache_bytes, "
            "max_model_len, max_batch_tokens or max_batch_requests, or raise max_memory_percent "
            "(and on a GPU, XLA_PYTHON_CLIENT_MEM_FRACTION)"
        )
    return blocks


def _way_to_a_longer_limit(user: EngineConfig, pool_bytes: int, pool_binds: bool) -> str:
    if user.max_model_len:
        return "raise max_model_len"
    if pool_binds:
        return f"raise kv_cache_bytes, as the KV pool of {format_bytes(pool_bytes)} holds no more"
    return "stretch the model's positions with load_model(config_overrides=...)"
