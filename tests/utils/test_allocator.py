"""A default engine's memory, against a model of XLA's allocator and a stand-in for the driver.

The model has the rules of jax 0.12.1's allocator, and reproduces the largest free blocks that the
real one gave in `test_the_model_splits_memory_as_the_real_allocator_does`.
"""

import contextlib
import ctypes
import functools
import logging
import subprocess
from types import SimpleNamespace

import jax
import pytest

import cbjax
from cbjax.bench.shapes import shape
from cbjax.engine import device_memory
from cbjax.models.decoder import abstract_decoder
from cbjax.planning.resolve import resolve
from cbjax.utils import allocator, cuda_driver
from cbjax.utils.allocator import FreeMemory
from cbjax.utils.units import GIB, MIB
from tests.helpers import card


class Allocator:
    """Holes serve first, by best fit; then the top of the lowest block; then growth, if it may."""

    def __init__(self, gib, others=0.5, grows=True):
        total = int(gib * GIB)
        self.share, self.reserved, self.step = total * 3 // 4, 0, 2 * MIB
        self.limit, self.card_free = total if grows else self.share, total - int(others * GIB)
        self.arrays = {}
        self.device = card("modelled", "9.0", memory_stats=self.stats, allocator=self)

    def blocks(self):
        edges = [0, *(x for at in sorted(self.arrays) for x in (at, at + self.arrays[at]))]
        return [range(*x) for x in zip(edges[::2], [*edges[1::2], self.reserved], strict=True)]

    def stats(self):
        return {
            "bytes_limit": self.limit,
            "bytes_in_use": sum(self.arrays.values()),
            "pool_bytes": self.reserved,
            "largest_free_block_bytes": max(map(len, self.blocks())),
        }

    def allocate(self, size):
        if not self.reserved:
            self.reserve(self.share)
        lowest, *holes = self.blocks()
        block = next((x for x in [*sorted(holes, key=len), lowest] if len(x) >= size), None)
        if block is None:
            self.grow(size)
            return self.allocate(size)
        self.arrays[at := block.stop - size] = size
        return SimpleNamespace(delete=lambda: self.arrays.pop(at))

    def grow(self, size):
        step = max(self.step, 1 << (size - 1).bit_length())
        self.step, step = step * (1 + (step == self.step)), min(step, self.limit - self.reserved)
        while step > self.card_free:
            step = int(step * 0.9)
        if step < size - len(self.blocks()[-1]):
            raise MemoryError
        self.reserve(step)

    def reserve(self, size):
        self.reserved, self.card_free = self.reserved + size, self.card_free - size


@pytest.fixture
def modelled_driver(monkeypatch):
    @contextlib.contextmanager
    def holding(device, size):
        assert device.allocator.card_free >= size
        device.allocator.card_free -= size
        yield
        device.allocator.card_free += size

    monkeypatch.setattr(cuda_driver, "holding", holding)
    monkeypatch.setattr(cuda_driver, "free_bytes", lambda device: device.allocator.card_free)
    monkeypatch.setattr(allocator, "_filler", lambda device, n: device.allocator.allocate(n or 1))


@functools.cache
def weights_of(name):
    return [x.size * 2 for x in jax.tree.leaves(abstract_decoder(shape(name), "bfloat16"))]


def start(memory, name, own):
    """Loads weights, plans, and allocates all that the plan counts. Returns the pool's bytes."""
    device, weights = memory.device, weights_of(name)
    memory.allocate(8)  # The user's random key.
    if own:
        allocator.make_room(device, sum(weights))
    for size in weights:
        memory.allocate(size)
    plan = resolve(cbjax.EngineConfig(), shape(name), device, allocator.free_memory(device))
    with allocator.sparing_the_driver(device):
        memory.allocate(plan.pool_bytes)
        memory.allocate(plan.overhead.slots)
    allocator.keep_free(device, plan.overhead.peak + plan.autotuning)
    for size in plan.overhead.peak, *[plan.autotuning // 2] * 2:
        memory.allocate(size)
    assert memory.card_free >= GIB, "the driver has no room for CUDA graphs"
    return plan.pool_bytes


# Each card's GiB, a model, and the GiB of the largest free block beside its weights.
SPLITS = [
    (79.2, "Llama-3.1-8B", 44.4),
    (139.8, "Llama-3.1-8B", 89.9),
    (23.5, "Llama-3.1-8B", 2.7),
    (23.5, "SmolLM2-135M", 17.4),
    (79.2, "Gemma 4 31B", 2.2),
]


@pytest.mark.parametrize(("gib", "name", "largest"), SPLITS)
def test_the_model_splits_memory_as_the_real_allocator_does(gib, name, largest):
    memory = Allocator(gib)
    for size in weights_of(name):
        memory.allocate(size)
    assert memory.stats()["largest_free_block_bytes"] / GIB == pytest.approx(largest, abs=0.06)


@pytest.mark.usefixtures("modelled_driver")
@pytest.mark.parametrize("others", [0.5, 2], ids=["alone", "beside-a-desktop"])
@pytest.mark.parametrize(("gib", "name"), [split[:2] for split in SPLITS])
def test_a_default_engine_starts_and_its_pool_gets_most_of_the_card(gib, name, others):
    fixed, given, own = (
        start(Allocator(gib, others, grows), name, own)
        for grows, own in ((False, True), (True, False), (True, True))
    )
    assert fixed <= given
    assert own > (gib - others) * GIB / 2 - sum(weights_of(name)) / 2
    if (gib, name) == SPLITS[0][:2]:
        assert given < 44.4 * GIB < 50 * GIB < own


@pytest.mark.parametrize(
    ("stats", "free"),
    [
        (None, None),
        # A tenth of the card, of which one block is in use.
        ({"pool_bytes": 8 * GIB, "largest_free_block_bytes": 5 * GIB}, (7 * GIB, 5 * GIB)),
        ({"largest_free_block_bytes": 0}, (7 * GIB, 7 * GIB)),  # CUDA's own allocator.
    ],
)
def test_free_memory_is_the_allocators_and_not_the_cards(stats, free):
    stats = stats and stats | {"bytes_limit": 8 * GIB, "bytes_in_use": GIB}
    assert allocator.free_memory(card("A100", "8.0", memory_stats=lambda: stats)) == free


def test_a_pool_that_fits_no_block_is_refused_for_that_reason():
    config, free = cbjax.EngineConfig(kv_cache_bytes=6 * GIB), FreeMemory(10 * GIB, 5 * GIB)
    with pytest.raises(ValueError, match=r"5\.0 GiB, the largest block of the 10\.0 GiB"):
        resolve(config, shape("Qwen3-0.6B"), card("A100", "8.0"), free)


def test_room_is_made_for_the_weights_that_cbjax_loads(llama, monkeypatch):
    sizes = []
    for module in "engine.startup", "checkpoints.weights":
        monkeypatch.setattr(f"cbjax.{module}.make_room", lambda device, size: sizes.append(size))
    model = cbjax.load_model(llama.folder)
    llama.engine().close()
    cbjax.Engine(model).close()
    assert sizes == [*[sum(x.nbytes for x in jax.tree.leaves(model))] * 2, 0]


@pytest.mark.parametrize(
    ("version", "setting", "largest", "pool", "notice"),
    [
        ((0, 11, 2), None, 8, None, ("WARNING", "JAX may use only 75%")),
        ((0, 11, 2), None, 8, GIB, None),
        ((0, 12, 1), None, 8, None, None),
        ((0, 12, 1), None, 5, None, ("WARNING", "earlier arrays split")),
        ((0, 12, 1), "0.5", 8, None, ("INFO", "JAX may use only 50%")),
        ((0, 12, 1), "0.95", 5, None, None),
    ],
)
def test_jaxs_memory_fraction_is_named_when_it_would_give_a_larger_pool(
    monkeypatch, caplog, version, setting, largest, pool, notice
):
    device, free = card("A100", "8.0"), FreeMemory(8 * GIB, largest * GIB)
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(device_memory, "free_memory", lambda device: free)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", setting or "")
    planned = resolve(cbjax.EngineConfig(kv_cache_bytes=pool), shape("Qwen3-0.6B"), device, free)
    with caplog.at_level(logging.INFO, "cbjax"):
        device_memory.report_small_pool(planned, device)
    # JAX refuses to start with both of its names set.
    advice = f"set XLA_{'' if setting else 'PYTHON_'}CLIENT_MEM_FRACTION=0.95"
    notices = [(r.levelname, r.message[:20]) for r in caplog.records if advice in r.message]
    assert notices == [notice] * bool(notice)


DRIVER = """
#include <stddef.h>
size_t free_bytes = 70ull << 30;
int retained, pushed;
static void *const CONTEXT = (void *)0x123456789abcull;
int cuDeviceGet(int *card, int ordinal) { *card = 10 + ordinal; return ordinal == 3 ? 0 : 101; }
int cuDevicePrimaryCtxRetain(void **to, int card) { retained++; *to = CONTEXT; return card != 13; }
int cuDevicePrimaryCtxRelease_v2(int card) { retained--; return card != 13; }
int cuCtxPushCurrent_v2(void *context) { pushed++; return context != CONTEXT; }
int cuCtxPopCurrent_v2(void **out) { pushed--; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = free_bytes; return !pushed; }
int cuMemAlloc_v2(unsigned long long *at, size_t n) { free_bytes -= *at = n; return !pushed; }
int cuMemFree_v2(unsigned long long at) { free_bytes += at; return !pushed; }
"""


@pytest.mark.slow
def test_the_drivers_calls_carry_64_bits_and_leave_no_context_behind(tmp_path, monkeypatch):
    library = str(tmp_path / "driver.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=DRIVER, text=True)
    monkeypatch.setattr(cuda_driver, "LIBRARY", library)
    device = SimpleNamespace(local_hardware_id=3)
    with cuda_driver.holding(device, 5 * GIB):
        assert cuda_driver.free_bytes(device) == 65 * GIB
    assert cuda_driver.free_bytes(device) == 70 * GIB
    for count in "retained", "pushed":
        assert ctypes.c_int.in_dll(ctypes.CDLL(library), count).value == 0
    with pytest.raises(RuntimeError, match="cuDeviceGet failed with error 101"):
        cuda_driver.free_bytes(SimpleNamespace(local_hardware_id=0))


def test_a_filler_takes_whole_mib_on_its_device():
    (device,) = jax.devices()
    fillers = [allocator._filler(device, size) for size in (0, 3 * MIB + 5)]
    assert [(x.nbytes, *x.devices()) for x in fillers] == [(1, device), (3 * MIB, device)]
