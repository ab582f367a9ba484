import os
import sys

# Set before JAX starts. scripts/check_gpu.sh chooses the GPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if sys.version_info >= (3, 12):  # Interpreted warpgroups wait for one another, so need threads.
    os.environ.setdefault("PJRT_NPROC", "16")

import jax
import pytest
from hypothesis import settings

from tests.helpers import QUICK_COMPILES

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if config.option.markexpr == "not slow":  # The slow ones compile as users do.
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)


def pytest_runtest_setup(item):
    on_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    if item.get_closest_marker("gpu") and not on_hopper:
        pytest.skip("needs a Hopper GPU: run scripts/check_gpu.sh")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Lets engines of one shape share their programs, and keeps the user's cache clean."""
    own = tmp_path_factory.getbasetemp()
    of_all_workers = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    jax.config.update("jax_compilation_cache_dir", str(of_all_workers / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def quick_processes(monkeypatch):
    """Those that a test starts compile quickly, and share the tests' programs."""
    monkeypatch.setenv("XLA_FLAGS", QUICK_COMPILES)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)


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
