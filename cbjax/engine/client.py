"""`EngineClient`: the owner of an engine's thread, and the one way to submit work to it."""

import contextlib
import math
import threading
import traceback
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar, cast

from cbjax.checkpoints.narrow import widened
from cbjax.config import check_version
from cbjax.engine.core import EngineCore, RecoverableError
from cbjax.engine.named_adapters import AdapterSource
from cbjax.engine.output_queue import AsyncOutputQueue, OutputQueue, wake_readers
from cbjax.engine.startup import Setup
from cbjax.engine.update_sources import UpdateChecker
from cbjax.execution.weights import NarrowWeights
from cbjax.models.decoder import Decoder
from cbjax.outputs import Delta, EngineStats
from cbjax.parallel.meshes import outside_any_mesh
from cbjax.request import Request
from cbjax.utils import checks
from cbjax.utils.device import check_not_forked

T = TypeVar("T")
AsyncDeltas = AsyncGenerator[tuple[Request, Delta], None]

SLEEPER_CHECK_SECONDS = 0.2


class EngineClient:
    """The owner of an `EngineCore`, which it runs on a thread of its own, one call at a time.

    So callers on several threads need no locks, and Ctrl-C, which lands on a caller's thread,
    never cuts a step in half or has to wait for one.

    Args:
        steps_itself: The engine steps whenever it has work, for readers on event loops. Otherwise
            it steps only when a caller asks, as all the processes of a multi-host engine must.

    Attributes:
        last_stats: With `steps_itself`, the stats after the last step. Reading them never waits.
        epoch: Counts the calls of `cancel_all`.
        failure: The error that ended the engine, if one has.
    """

    def __init__(self, setup: Setup, steps_itself: bool = False) -> None:
        if steps_itself and setup.mesh.is_multi_process:
            raise ValueError(
                "across hosts every process has to step alike, which only Engine can; "
                "keep tensor_parallel within one host"
            )
        runner, plan = setup.start()
        core = EngineCore(runner, plan)
        self.config = plan.config
        self.inputs = setup.input_processor(plan)
        self.last_stats = core.stats()
        self.epoch = 0
        self.failure: Exception | None = None
        self._core: EngineCore | None = core
        model = runner.programs.model
        if isinstance(runner.weights, NarrowWeights):  # An update must not be rounded on its way.
            model = widened(cast(Decoder, model))
        self._updates = UpdateChecker(model, plan)
        self._update_lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "cbjax-engine")
        self._num_requests = 0
        self._ids_lock = threading.Lock()
        self._abandoned: deque[OutputQueue] = deque()
        self._sleeper: threading.Thread | None = None  # The one that put the engine to sleep.
        self._is_awake = threading.Event()
        self._steps_itself = steps_itself
        self._step_is_queued = threading.Lock()
        self._async_queues: set[AsyncOutputQueue] = set()
        self._to_wake: set[AsyncOutputQueue] = set()

    @property
    def is_closed(self) -> bool:
        return self._core is None

    def submit(self, requests: list[Request], queue: OutputQueue) -> dict[int, Request]:
        """Queues requests behind any other calls, and returns them by their new ids."""
        with self._ids_lock:
            by_id = dict(enumerate(requests, self._num_requests))
            self._num_requests += len(requests)

        def add(core: EngineCore) -> None:
            core.add(by_id, queue)
            if queue.epoch < self.epoch:  # `cancel_all` came while the call was tokenizing.
                for request_id in by_id:
                    core.cancel(request_id)

        added = self._send(add)
        queue.expect(sum(request.num_samples for request in requests))
        added.add_done_callback(lambda _: self._queue_step())
        return by_id

    def run(
        self, requests: Iterable[Request], queue: OutputQueue, backlog: float = math.inf
    ) -> Generator[list[Delta], None, None]:
        """Steps until these requests end, and yields the new deltas after each turn of steps.

        It draws requests only while fewer than `backlog` samples are unfinished. If it is left
        early, it cancels them.
        """
        pending = iter(requests)
        with self._abandoning(queue):
            while True:
                if drawn := _draw(pending, backlog - queue.num_unread):
                    self.submit(drawn, queue)
                if not queue.num_unread:
                    return
                if not queue.is_finished:  # Another thread's steps may have finished them.
                    self._call_when_awake(lambda core: core.take_turn(queue), queue)
                yield queue.drain()

    async def run_async(
        self,
        requests: list[Request],
        streaming: bool,
        merges: bool = False,
        epoch: float = math.inf,
    ) -> AsyncDeltas:
        """Yields these requests' deltas as they come. If it is left early, it cancels them.

        If it `merges`, a delta may have several tokens when the engine makes many.
        """
        queue = AsyncOutputQueue(streaming, merges, self._to_wake)
        queue.epoch = epoch
        self._async_queues.add(queue)
        try:
            with self._abandoning(queue):
                by_id = self.submit(requests, queue)
                while queue.num_unread:
                    await queue.has_news.wait()
                    queue.has_news.clear()
                    error = queue.error  # It is read first, since no delta follows it.
                    for delta in queue.drain():
                        yield by_id[delta.request_id], delta
                    if error and queue.num_unread:
                        raise RuntimeError(str(error)) from error
        finally:
            self._async_queues.remove(queue)
            self._queue_step()

    def step(self) -> None:
        self._call_when_awake(EngineCore.take_turn)

    def cancel(self, request_id: int) -> None:
        request_id = checks.integer()("request_id", request_id)
        if not 0 <= request_id < self._num_requests:
            raise ValueError(f"no request has the id {request_id!r}; use one from add_request")
        self.call(lambda core: core.cancel(request_id))

    def cancel_all(self) -> None:
        def cancel_all(core: EngineCore) -> None:
            self.epoch += 1
            core.cancel_all()

        self.call(cancel_all)

    @outside_any_mesh
    def update_weights(self, source: object, keep_kv: bool, version: int | None) -> int:
        keep_kv = checks.flag("keep_kv", keep_kv)
        if version is not None:
            version = check_version("version", version)
        update = self._updates.checked(source)
        with self._update_lock:  # The checks have to hold until the weights are replaced.
            arrays = self.call(lambda core: core.runner.weights.arrays)
            update.check_tie(arrays)
            if keep_kv:
                update.check_same_kv_scales(arrays)
            return self.call(lambda core: core.update_weights(update, keep_kv, version))

    @outside_any_mesh
    def add_adapter(self, name: str, source: AdapterSource) -> None:
        """Reads and checks on the caller's thread, so that steps go on meanwhile."""
        self._open_core()
        self.inputs.adapters.add(name, source)

    def remove_adapter(self, name: str) -> None:
        self._open_core()
        self.inputs.adapters.remove(name)

    def sleep(self) -> None:
        caller = threading.current_thread()

        def sleep(core: EngineCore) -> None:
            core.sleep()
            self._is_awake.clear()
            self._sleeper = caller

        self.call(sleep)

    def wake(self) -> None:
        def wake(core: EngineCore) -> None:
            core.wake()
            self._sleeper = None
            self._is_awake.set()

        self.call(wake)

    @outside_any_mesh
    def warmup(self) -> None:
        """Compiles on the caller's thread, so that steps go on meanwhile."""
        self.call(lambda core: core.runner.programs).compile_all()

    def pad_while_compiling(self) -> None:
        """Has steps take a larger program that is ready, so that a server need not wait."""
        self._open_core().runner.pads_while_compiling = True

    def stats(self) -> EngineStats:
        return self.call(EngineCore.stats)

    def call(self, action: Callable[[EngineCore], T]) -> T:
        """Runs `action` on the engine's thread, and waits for its result."""
        try:
            return self._send(action).result()
        finally:
            self._queue_step()

    def close(self, wait: bool = True) -> None:
        """Lets go of the device's memory as soon as the running call, if any, is over."""
        self._core = None
        self._thread.shutdown(wait=wait)
        self._fail_async_readers(self._closed_error())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close(wait=kind is not KeyboardInterrupt)

    @contextlib.contextmanager
    def _abandoning(self, queue: OutputQueue) -> Iterator[None]:
        """Has what is left of a queue's requests cancelled ahead of the next call.

        It takes no lock, since a generator's finalizer may end the block on any thread.
        """
        try:
            yield
        except BaseException:
            queue.is_abandoned = True
            self._abandoned.append(queue)
            raise

    def _call_when_awake(
        self, action: Callable[[EngineCore], None], queue: OutputQueue | None = None
    ) -> None:
        """Waits for a sleeping engine, unless nobody is left to wake it or `queue` is finished."""
        while self._core and (sleeper := self._sleeper):
            if queue and queue.is_finished:
                return
            if sleeper is threading.current_thread() or not sleeper.is_alive():
                raise RuntimeError("the engine is asleep; call wake() first")
            self._is_awake.wait(SLEEPER_CHECK_SECONDS)
        self.call(action)

    def _queue_step(self) -> None:
        """Queues a step behind any other calls, unless one is queued or callers do the stepping."""
        if self._steps_itself and self._step_is_queued.acquire(blocking=False):
            try:
                self._send(self._step_and_wake_readers).add_done_callback(self._report_error)
            except RuntimeError as error:
                self._fail_async_readers(error)

    def _step_and_wake_readers(self, core: EngineCore) -> None:
        self._step_is_queued.release()
        if core.has_work:
            core.take_turn()
        self.last_stats = core.stats()
        wake_readers(self._to_wake)
        self._to_wake.clear()
        if core.has_work:
            self._queue_step()

    def _report_error(self, step: Future[None]) -> None:
        if error := step.exception():
            self._fail_async_readers(error)

    def _fail_async_readers(self, error: BaseException) -> None:
        queues = self._async_queues.copy()
        for queue in queues:
            queue.error = error
        wake_readers(queues)

    def _send(self, action: Callable[[EngineCore], T]) -> Future[T]:
        check_not_forked()
        self._open_core()
        try:
            return self._thread.submit(self._run_on_thread, action)
        except RuntimeError as error:
            self._open_core()  # It raises if the engine has just been closed.
            raise RuntimeError("Python is exiting; join the threads that use an engine") from error

    def _open_core(self) -> EngineCore:
        if (core := self._core) is None:
            raise self._closed_error() from self.failure
        return core

    def _closed_error(self) -> RuntimeError:
        if self.failure is None:
            return RuntimeError("the engine is closed; build a new one")
        return RuntimeError(f"the engine has failed: {self.failure}")

    def _run_on_thread(self, action: Callable[[EngineCore], T]) -> T:
        core = self._open_core()
        try:
            while self._abandoned:
                for request_id in list(self._abandoned.popleft().request_ids):
                    core.cancel(request_id)
            return action(core)
        except Exception as error:
            del core  # The error's traceback must not keep the pool.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, RecoverableError):
                raise
            # The device's state was donated to the program that failed, so nothing can go on.
            self.failure = error
            self._core = None
            raise self._closed_error() from error


def _draw(requests: Iterator[Request], samples: float) -> list[Request]:
    """Takes requests until they have this many samples."""
    drawn = []
    while samples > 0 and (request := next(requests, None)):
        drawn.append(request)
        samples -= request.num_samples
    return drawn
