"""The KV layout's arithmetic, and how a config is resolved for a device."""

import dataclasses
from types import SimpleNamespace

import jax
import pytest

from cbjax import EngineConfig
from cbjax.device import free_bytes
from cbjax.memory.layout import KVLayout, KVShape
from cbjax.memory.sizing import GIB
from cbjax.resolve import resolve
from tests.helpers import decoder_config

CPU = SimpleNamespace(platform="cpu", device_kind="cpu")
H100 = SimpleNamespace(platform="gpu", device_kind="H100", compute_capability="9.0")
A100 = SimpleNamespace(platform="gpu", device_kind="A100", compute_capability="8.0")
MODEL = decoder_config("llama", num_key_value_heads=8, max_position_embeddings=131072)
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2


def plan(device=H100, free=56 * GIB, model=MODEL, **fields):
    return resolve(EngineConfig(**fields), model, device, free)


@pytest.fixture
def recent_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))


def test_unlike_layers_each_pay_their_true_bytes():
    windowed, full = KVShape(4, 64, window=32), KVShape(1, 128, window=None)
    layout = KVLayout.build([windowed, windowed, full, windowed], 16, itemsize=2, max_chunk=16)
    assert (layout.lanes, layout.tiles) == (64, 4)
    assert layout.places == ((0, 0), (0, 8), (1, 0), (0, 16))
    windowed_page, full_page = 3 * 2 * 4 * 64 * 16 * 2, 2 * 128 * 16 * 2
    assert layout.blocks_for(20) * layout.block_bytes == 2 * windowed_page + 2 * full_page
    assert layout.blocks_for(1600) * layout.block_bytes == 4 * windowed_page + 100 * full_page
    assert layout.longest_request(layout.blocks_for(1600), limit=10**6) == 1600


def test_a_hopper_card_takes_the_mosaic_kernels_by_default(recent_jax):
    config = plan().config
    assert (config.attention, config.dtype, config.async_batching) == ("mosaic", "bfloat16", True)
    assert 44 * GIB < config.kv_cache_bytes < 0.9 * 56 * GIB
    assert None not in dataclasses.astuple(config)
    assert resolve(config, MODEL, H100, 56 * GIB).config == config


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": A100}, "Hopper GPU, and the device is A100"),
        ({"dtype": "float32"}, "dtype is float32"),
        ({"page_size": 8}, "page_size is 8"),
        ({"model": decoder_config("llama", head_dim=80)}, "80"),
    ],
)
def test_mosaic_is_dropped_with_a_reason_or_refused(recent_jax, options, cause):
    automatic = plan(**options)
    assert automatic.backends == ("xla",)
    assert cause in automatic.reasons[0]
    with pytest.raises(ValueError, match=f"{cause}.*use attention='xla'"):
        plan(attention="mosaic", **options)


def test_an_old_jax_is_named_as_the_reason(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "jax 0.11.2 or later" in plan().reasons[0]


def test_the_length_limit_is_the_smaller_of_the_models_and_the_pools():
    assert plan().max_len == 131072
    small = plan(kv_cache_bytes=1024 * TOKEN_BYTES)
    assert small.max_len == 1024
    assert "max_model_len is 1024; for more, raise kv_cache_bytes" in small.reasons[-1]


def test_a_cpu_takes_a_modest_pool_unless_asked_for_more():
    assert plan(CPU).config.kv_cache_bytes == 2 * GIB
    assert plan(CPU, max_model_len=32768).config.kv_cache_bytes == 32768 * TOKEN_BYTES * 2


def test_little_memory_shrinks_the_defaults_and_not_the_users_values():
    tight = plan(free=2 * GIB, max_batch_tokens=1024)
    assert tight.max_tokens == 1024
    assert tight.max_requests < 512
    assert GIB < tight.config.kv_cache_bytes < 1.8 * GIB


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free": -GIB}, "leave 0 bytes.*XLA_PYTHON_CLIENT_MEM_FRACTION"),
        ({"kv_cache_bytes": 60 * GIB}, "needs 60.0 GiB.*lower kv_cache_bytes"),
        ({"kv_cache_bytes": 100}, "kv_cache_bytes is 100.*raise it"),
        ({"kv_cache_bytes": GIB, "max_model_len": 9000}, "9000 tokens needs.*lower max_model_len"),
        ({"max_model_len": 131073}, "the model has 131072 positions"),
        ({"token_buckets": [64], "max_batch_tokens": 65}, "add a larger bucket"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_out(options, message):
    with pytest.raises(ValueError, match=message):
        plan(**options)


def test_free_memory_is_the_allocators_and_not_the_cards():
    stats = {"bytes_limit": 8 * GIB, "bytes_in_use": GIB}
    assert free_bytes(SimpleNamespace(**vars(H100), memory_stats=lambda: stats)) == 7 * GIB
    assert free_bytes(SimpleNamespace(**vars(H100), memory_stats=lambda: None)) is None


@pytest.mark.parametrize(("tokens", "requests"), [(1, 1), (5, 100), (100, 20), (4096, 512)])
def test_buckets_hold_every_batch(tokens, requests):
    buckets = plan(max_batch_tokens=tokens, max_batch_requests=requests).buckets
    assert buckets.tokens[-1] >= tokens
    assert buckets.decodes[-1] == buckets.sampled[-1] >= min(tokens, requests)
    assert all(size % 8 == 0 for size in buckets.tokens + buckets.decodes + buckets.sampled)
