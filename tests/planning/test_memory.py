"""What a pool holds, against bytes worked out by hand, and how much memory there is."""

import logging
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from cbjax.bench.shapes import shape
from cbjax.planning.footprint import kv_layout
from cbjax.scheduling.kv_layout import KVLayout, KVShape
from cbjax.utils import host_memory as host
from cbjax.utils.allocator import FreeMemory, free_memory
from cbjax.utils.device import PINNED_LIMIT, check_host_cache, nbytes
from cbjax.utils.units import GIB, MIB, parse_bytes
from tests.helpers import card, exactly, random_prompts, runner_of
from tests.tiny import GEMMA_4, Tiny


def test_unlike_layers_share_blocks_of_one_size():
    windowed, full = KVShape(4, 64, window=32), KVShape(1, 128, window=None)
    layout = KVLayout.build([windowed, windowed, full, windowed, 2], 16, itemsize=2)
    assert (layout.lanes, layout.tiles) == (64, 4)
    assert layout.places == {0: (0, 0), 1: (0, 8), 2: (1, 0), 3: (0, 16), 4: (1, 0)}
    assert layout.longest_request(layout.blocks_for(1600), limit=10**6) == 1600


@pytest.mark.parametrize(
    ("name", "windowed", "full", "window"),
    [
        ("Gemma 3 27B", 52 * 16 * 128, 10 * 16 * 128, 1024),
        ("Gemma 4 31B", 50 * 16 * 256, 10 * 4 * 512, 1024),
        ("Gemma 4 E2B", 12 * 1 * 256, 3 * 1 * 512, 512),  # The other 20 layers keep nothing.
    ],
)
def test_a_request_pays_each_layers_true_bytes(name, windowed, full, window):
    layout = kv_layout(shape(name), page_size=64, dtype="bfloat16")
    for tokens, in_window in (256, 256), (65536, window + 64):
        paid = layout.blocks_for(tokens) * layout.block_bytes
        assert paid == 2 * 2 * (windowed * in_window + full * tokens)


def test_one_pool_holds_many_short_requests_and_then_one_long(tmp_path):
    tiny = Tiny(tmp_path, "gemma4_text", **GEMMA_4)
    # K and V in float32: two layers of 2 heads of 8 with a window of 10, and one of 1 head of 24.
    windowed, full = 2 * 4 * 2 * 2 * 8, 2 * 4 * 1 * 24
    pool = 7 * 8 * (windowed + full)  # Seven requests of 8 tokens.
    longest = (pool - 16 * windowed) // full // 4 * 4  # The window can touch four pages of 4.
    with tiny.engine(kv_cache_bytes=pool) as engine:
        assert nbytes(runner_of(engine).state.pool) == pool
        tiny.check_greedy(engine.generate(random_prompts([3] * 20), exactly([5] * 20)), [5] * 20)
        assert engine.stats().peak_running == 7
        for prompt in random_prompts([3, longest - 4]):
            completions = engine.generate(prompt, ignore_eos=True)
            tiny.check_greedy(completions, [longest - len(prompt)])
        assert (engine.config.max_model_len, engine.stats().preemptions) == (longest, 0)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": 100 * MIB,
                "job/memory.current": 70 * MIB,
                "job/memory.stat": f"anon 5\ninactive_file {10 * MIB}",
            },
        ),
        (
            "5:cpu:/\n4:memory:/docker/not:mounted",
            {"memory/memory.limit_in_bytes": 100 * MIB, "memory/memory.usage_in_bytes": 60 * MIB},
        ),
    ],
    ids=["v2", "v1"],
)
def test_a_cpus_memory_is_what_its_cgroup_leaves(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    assert free_memory(SimpleNamespace(platform="cpu")) == (40 * MIB, 40 * MIB)


def test_a_host_cache_past_what_xla_may_pin_is_refused(monkeypatch):
    monkeypatch.setattr("cbjax.utils.device.available_host_bytes", lambda: 200 * GIB)
    monkeypatch.delenv(PINNED_LIMIT, raising=False)
    with pytest.raises(ValueError, match=f"64.0 GiB that XLA may pin.*{PINNED_LIMIT}"):
        check_host_cache(card("A100", "8.0"), 100 * GIB)
    monkeypatch.setenv(PINNED_LIMIT, "512")
    check_host_cache(card("A100", "8.0"), 100 * GIB)
    with pytest.raises(ValueError, match=r"the host has 200\.0 GiB"):
        check_host_cache(card("A100", "8.0"), 300 * GIB)


def test_sizes_as_people_write_them():
    texts = "80GiB", "24 GB", "1.5gib", "4096"
    assert list(map(parse_bytes, texts)) == [80 * GIB, 24 * 10**9, 3 * GIB // 2, 4096]
    for text in "80G", "-1GiB", "", "lots":
        with pytest.raises(ValueError, match="such as 80GiB"):
            parse_bytes(text)


def test_a_program_that_outgrows_the_plan_is_refused_before_it_runs(llama, monkeypatch, caplog):
    def greedy_for_memory(logits, token_ids, lengths):
        spread = jax.lax.sort(logits[..., None] + np.arange(4096, dtype=np.float32))
        return spread[..., 0]  # The same logits, by way of 4 MiB.

    def generate(free):
        monkeypatch.setattr(
            "cbjax.engine.device_memory.free_memory", lambda device: FreeMemory.unsplit(free)
        )
        with llama.engine(logits_processors=[greedy_for_memory], kv_cache_bytes=2**16) as engine:
            llama.check_greedy(engine.generate([[5]], exactly([2])), [2])

    with pytest.raises(RuntimeError, match=r"needs 4.\d MiB.*only 2.\d MiB.*lower max_memory"):
        generate(3 * MIB)
    with caplog.at_level(logging.INFO, "cbjax"):
        generate(8 * MIB)
    assert "it fits the memory that was left spare" in caplog.text
