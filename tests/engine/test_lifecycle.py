"""Interrupts, failures, closing, and sharing a machine."""

import concurrent.futures
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref

import jax
import pytest

import cbjax
from cbjax.execution.compile_cache import use_persistent_cache
from cbjax.execution.runner import Runner
from cbjax.execution.steps import Step
from cbjax.utils.allocator import FreeMemory
from tests.helpers import completions_of, drain, exactly, random_prompts, runner_of
from tests.tiny import ENGINE

pytestmark = pytest.mark.newest_jax

PROMPTS = random_prompts([5, 9])


@pytest.fixture(autouse=True)
def interruptible():
    """A background job starts with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def before_step(monkeypatch, number, action):
    launch, calls = Runner.launch_forward, iter(range(10**6))

    def hooked(self, step):
        if next(calls) == number:
            action()
        return launch(self, step)

    monkeypatch.setattr(Runner, "launch_forward", hooked)


def test_ctrl_c_returns_mid_step_and_leaves_the_engine_usable(llama, engine, monkeypatch):
    caller_is_back, overtook = threading.Event(), []

    def interrupt_a_long_step():
        time.sleep(0.2)  # Python overlooks a signal that comes just as a thread starts to wait.
        os.kill(os.getpid(), signal.SIGINT)
        overtook.append(caller_is_back.wait(30))

    before_step(monkeypatch, 3, interrupt_a_long_step)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS * 9, ignore_eos=True)
    caller_is_back.set()
    assert engine.stats().pages_in_use == 0
    assert overtook == [True]
    llama.check_greedy(engine.generate(PROMPTS, exactly([5, 5])), [5, 5])


def test_ctrl_c_before_the_requests_are_queued_leaves_none_behind(engine):
    caller_is_back = threading.Event()
    engine._client._thread.submit(caller_is_back.wait, 30)  # Stands for a long compilation.
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS, ignore_eos=True)
    caller_is_back.set()
    engine.step()
    assert engine.stats().pages_in_use == 0


def test_a_failed_step_reaches_every_waiter_and_every_later_call(llama, monkeypatch):
    def fail():
        raise MemoryError("the device is full")

    before_step(monkeypatch, 5, fail)
    with llama.engine() as engine, concurrent.futures.ThreadPoolExecutor(3) as threads:
        runner = weakref.ref(runner_of(engine))
        calls = [threads.submit(engine.generate, PROMPTS, ignore_eos=True) for _ in range(3)]
        for call in calls:
            with pytest.raises(RuntimeError, match="failed: the device is full") as caught:
                call.result(timeout=60)
            assert isinstance(caught.value.__cause__, MemoryError)
        with pytest.raises(RuntimeError, match="failed: the device is full"):
            engine.add_request([3])
        gc.collect()
        assert runner() is None, "the error keeps the device's memory"


def test_closing_mid_stream_wakes_the_reader_and_refuses_new_work(llama):
    engine = llama.engine()
    stream = engine.stream(PROMPTS[0], ignore_eos=True)
    next(stream)
    engine.close()
    engine.close()
    for call in lambda: next(stream), lambda: engine.generate([3]), engine.step:
        with pytest.raises(RuntimeError, match="closed"):
            call()


@pytest.mark.parametrize("how", ["close", "drop"])
def test_the_pool_and_the_thread_are_freed(llama, how):
    others = set(threading.enumerate())
    engine = llama.engine()
    engine.generate([3], max_new_tokens=2)
    pool = weakref.ref(runner_of(engine).state.pool)
    (thread,) = (t for t in set(threading.enumerate()) - others if t.name.startswith("cbjax"))
    if how == "close":
        engine.close()
    else:
        del engine
        gc.collect()
    thread.join(30)
    assert not thread.is_alive()
    assert pool() is None


def test_a_second_engine_takes_what_is_left_or_names_the_first(llama, monkeypatch):
    with llama.engine() as first:
        monkeypatch.setattr(
            "cbjax.engine.device_memory.free_memory", lambda device: FreeMemory.unsplit(1_100_000)
        )
        with llama.engine() as second:
            assert second.config.kv_cache_bytes < min(first.config.kv_cache_bytes, 1_100_000)
        monkeypatch.setattr(
            "cbjax.engine.device_memory.free_memory", lambda device: FreeMemory.unsplit(1000)
        )
        with pytest.raises(ValueError, match=f"engine for {llama.folder} holds memory too; close"):
            llama.engine()


def test_a_new_engine_frees_a_large_one_that_only_a_cycle_keeps(llama):
    cycle = [llama.engine(kv_cache_bytes=2**26)]
    cycle.append(cycle)
    pool = weakref.ref(runner_of(cycle[0]).state.pool)
    del cycle
    with llama.engine():
        assert pool() is None


def test_a_device_that_reports_no_memory_needs_an_explicit_pool(llama, monkeypatch):
    monkeypatch.setattr("cbjax.engine.device_memory.free_memory", lambda device: None)
    with pytest.raises(ValueError, match="does not report its memory; set kv_cache_bytes"):
        llama.engine()
    with llama.cramped_engine() as engine:
        assert engine.config.max_model_len == 56


def test_the_engine_keeps_its_weights_when_the_module_changes(llama):
    model = cbjax.load_model(llama.folder)
    with cbjax.Engine(model, **ENGINE) as engine:
        model.norm.weight[...] = -model.norm.weight[...]
        llama.check_greedy(engine.generate(PROMPTS, exactly([4, 4])), [4, 4])


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_an_unusable_donation_is_an_error(llama, monkeypatch):
    def reshaping_end(step, state, *inputs, end=Step._end):
        state, last_hidden = end(step, state, *inputs)
        return state._replace(pool=state.pool[1:]), last_hidden

    monkeypatch.setattr(Step, "_end", reshaping_end)
    with pytest.raises(RuntimeError, match="copy the KV pool"), llama.engine() as engine:
        engine.generate([3])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn(llama, engine):
    def child():
        for call in (
            lambda: engine.generate([3], regex="a"),
            engine.stats,
            lambda: cbjax.generate(llama.folder, [3]),
            lambda: cbjax.load_model(llama.folder),
        ):
            with pytest.raises(RuntimeError, match=r'forked .*get_context\("spawn"\)'):
                call()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert engine.generate([3], max_new_tokens=1)


def test_samples_share_their_prompt_until_they_run_or_are_read(engine):
    def run(prompt):
        tracemalloc.start()
        engine.cancel(engine.add_request(prompt, n=count))
        completions, (_, peak) = completions_of(drain(engine)), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return completions, peak

    prompt, count = [40] * 250, 300
    (_, short_peak), ((first, second, *_), peak) = run(prompt[:20]), run(prompt)
    assert peak - short_peak < count * len(prompt)  # A copy for each would take 8 bytes a token.
    first.prompt_ids.append(0)
    assert (first.prompt_ids, second.prompt_ids) == ([*prompt, 0], prompt)
    assert pickle.loads(pickle.dumps(second)) == second


@pytest.mark.slow
def test_the_default_compilation_cache_keeps_to_its_limit(tmp_path):
    """It takes the user's own programs too, and may hold entries from before it had a limit."""
    (folder := tmp_path / "cbjax" / "xla").mkdir(parents=True)
    (folder / "jit_old-cache").write_bytes(bytes(10**5))
    program = (
        "import jax; from cbjax.execution import compile_cache as c; c.MAX_BYTES = 20_000;"
        "c.use_persistent_cache(); [jax.jit(lambda x: x + n)(0.0) for n in range(30)]"
    )
    settings = {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    subprocess.run(
        [sys.executable, "-Werror::UserWarning", "-c", program],
        env=os.environ | settings,
        check=True,
    )
    assert 10_000 < sum(path.stat().st_size for path in folder.glob("*-cache")) <= 20_000


def test_the_users_choice_of_compilation_cache_stands():
    chosen = jax.config.jax_compilation_cache_dir
    use_persistent_cache()
    assert jax.config.jax_compilation_cache_dir == chosen is not None
