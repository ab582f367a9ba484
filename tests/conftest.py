import gc
import importlib.util
import itertools
import os
import sys
from pathlib import Path

# Set before JAX starts. scripts/check_gpu.sh chooses the GPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # On tiny models, PyTorch's threads only spin.
if sys.version_info >= (3, 12):  # Interpreted warpgroups wait for one another, so need threads.
    os.environ.setdefault("PJRT_NPROC", "16")

import jax
import pytest
from hypothesis import settings

from cbjax_kernels import mosaic_obstacle
from tests import verdicts
from tests.helpers import QUICK_COMPILES

MOST_MAPS = 45_000  # Of the 65,530 that a process may have by default.
_tests_run = itertools.count()

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # The README's slow tests, and those on a card, compile as users do.
    if config.option.markexpr != "slow" and os.environ["JAX_PLATFORMS"] == "cpu":
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)


def pytest_collection_finish():
    # Tracing makes much garbage, and each collection would walk all that has been imported.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_teardown():
    # XLA maps memory for each kernel that it compiles for a CPU, and crashes at Linux's limit.
    maps = Path("/proc/self/maps")
    if maps.exists() and next(_tests_run) % 8 == 0 and maps.read_bytes().count(b"\n") > MOST_MAPS:
        jax.clear_caches()
        gc.collect()


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if "gpu" in marks and (obstacle := mosaic_obstacle(jax.devices()[0], "bfloat16")):
        pytest.skip(f"for the Mosaic GPU kernels, and {obstacle}: run scripts/check_gpu.sh")
    if marks & {"simulates", "interprets", "compiles"} and jax.__version_info__ < (0, 11, 2):
        pytest.skip("the Mosaic GPU kernels need jax 0.11.2, on Python 3.12")
    if marks & {"simulates", "compiles"} and not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("compiling for a card needs cbjax[compile]")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Lets engines of one shape share their programs, and keeps the user's cache clean."""
    own = tmp_path_factory.getbasetemp()
    of_all_workers = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    jax.config.update("jax_compilation_cache_dir", str(of_all_workers / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session", autouse=True)
def shared_verdicts():
    with verdicts.shared():
        yield


@pytest.fixture
def quick_processes(monkeypatch):
    """Those that a test starts compile quickly, and share the tests' programs."""
    monkeypatch.setenv("XLA_FLAGS", QUICK_COMPILES)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.tiny import Tiny

    return Tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The shape of `llama`, with other weights."""
    from tests.tiny import Tiny

    return Tiny(tmp_path_factory.mktemp("trained"), "llama", seed=1)


@pytest.fixture(scope="session")
def shared_engine(llama):
    with llama.engine() as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    """One engine for many tests, each of which has to leave it idle."""
    yield shared_engine
    assert shared_engine.stats().pages_in_use == 0
    assert not shared_engine.has_unfinished()
