"""Runs an engine's `EngineCore` on a thread of its own, one call at a time.

So callers on several threads need no locks, and Ctrl-C, which lands on a caller's thread, never
cuts a step in half or has to wait for one.
"""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from cbjax.engine.core import EngineCore, RecoverableError
from cbjax.request import Request
from cbjax.utils.device import check_not_forked

T = TypeVar("T")

SLEEPER_CHECK_SECONDS = 0.2


class Worker:
    def __init__(self, loop: EngineCore) -> None:
        self._loop: EngineCore | None = loop
        self.failure: Exception | None = None
        self._abandoned: deque[Iterable[int]] = deque()
        self._thread = ThreadPoolExecutor(1, "cbjax-engine")
        self._sleeper: threading.Thread | None = None  # Who put the engine to sleep.
        self._awake = threading.Event()
        self.issued, self._issuing = 0, threading.Lock()

    def numbered(self, requests: list[Request]) -> dict[int, Request]:
        with self._issuing:
            self.issued += len(requests)
            return dict(enumerate(requests, self.issued - len(requests)))

    def call(self, action: Callable[[EngineCore], T]) -> T:
        return self.submit(action).result()

    def submit(self, action: Callable[[EngineCore], T]) -> Future[T]:
        check_not_forked()
        try:
            return self._thread.submit(self._run, action)
        except RuntimeError as error:
            self._open_loop()  # Raises if that is because the engine is closed.
            raise RuntimeError("Python is exiting; join the threads that use an engine") from error

    def advance(self, action: Callable[[EngineCore], None]) -> None:
        """A call that steps. It waits for a sleeping engine, unless nobody is left to wake it."""
        while (sleeper := self._sleeper) and self._loop:
            if sleeper is threading.current_thread() or not sleeper.is_alive():
                raise RuntimeError("the engine is asleep; call wake() first")
            self._awake.wait(SLEEPER_CHECK_SECONDS)
        self.call(action)

    def sleep(self) -> None:
        caller = threading.current_thread()

        def sleep(loop: EngineCore) -> None:
            loop.sleep()
            self._awake.clear()
            self._sleeper = caller

        self.call(sleep)

    def wake(self) -> None:
        def wake(loop: EngineCore) -> None:
            loop.wake()
            self._sleeper = None
            self._awake.set()

        self.call(wake)

    def abandon(self, request_ids: Iterable[int]) -> None:
        """Cancels requests ahead of the next call. It takes no lock, so finalizers may use it."""
        self._abandoned.append(request_ids)

    def close(self, wait: bool) -> None:
        """Lets go of the device's memory as soon as the running call, if any, is over."""
        self._loop = None
        self._thread.shutdown(wait=wait)

    def _open_loop(self) -> EngineCore:
        loop = self._loop
        if self.failure is not None:
            raise RuntimeError(f"the engine has failed: {self.failure}") from self.failure
        if loop is None:
            raise RuntimeError("the engine is closed; build a new one") from None
        return loop

    def _run(self, action: Callable[[EngineCore], T]) -> T:
        loop = self._open_loop()
        try:
            while self._abandoned:
                for request_id in self._abandoned.popleft():
                    loop.cancel(request_id)
            return action(loop)
        except RecoverableError as error:
            del loop
            traceback.clear_frames(error.__traceback__)
            raise
        except Exception as error:
            # The state was donated, so nothing can go on. The traceback must not keep the pool.
            self.failure, self._loop = error, None
            del loop
            traceback.clear_frames(error.__traceback__)
            raise RuntimeError(f"the engine has failed: {error}") from error
