"""Keeps an engine stepping on its own thread, and hands the results to event loops."""

import asyncio
import contextlib
import dataclasses
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import Future

from cbjax.engine import startup
from cbjax.engine.core import EngineCore
from cbjax.engine.engine import started
from cbjax.outputs import Delta
from cbjax.request import OutputQueue, Request

Results = AsyncGenerator[tuple[Request, Delta], None]


@dataclasses.dataclass(eq=False, kw_only=True)
class Mailbox(OutputQueue):
    """An outbox whose reader waits on an event loop. With a new delta it joins `to_wake`."""

    to_wake: set["Mailbox"]
    reader: asyncio.AbstractEventLoop = dataclasses.field(default_factory=asyncio.get_running_loop)
    news: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    error: BaseException | None = None

    def put(self, delta: Delta) -> None:
        self.deltas.append(delta)
        self.to_wake.add(self)


class Pump:
    """Each step queues the next behind any other calls, and never waits for a reader.

    `stats` are as of the last step, so that reading them never waits for a compile.
    """

    def __init__(self, setup: startup.Setup) -> None:
        if setup.mesh.is_multi_process:
            raise ValueError(
                "across hosts every process has to step alike, which only Engine can; "
                "keep tensor_parallel within one host"
            )
        self.engine = started(setup)
        self.inputs, self._worker = self.engine._inputs, self.engine._worker
        self.stats = self.engine.stats()
        self._waiting: set[Mailbox] = set()
        self._to_wake: set[Mailbox] = set()
        self._step_is_queued = threading.Lock()

    @property
    def failure(self) -> Exception | None:
        return self._worker.failure

    async def run(self, requests: list[Request], streaming: bool) -> Results:
        """Yields deltas until these requests end. Cancels them if it is left sooner."""
        numbered = self._worker.numbered(requests)
        mailbox = Mailbox(streaming, to_wake=self._to_wake)
        unfinished = sum(len(request.keys) for request in requests)

        def add(loop: EngineCore) -> None:
            loop.add(numbered, mailbox)
            self.resume()

        self._waiting.add(mailbox)
        try:
            self._submit(add)
            while unfinished:
                await mailbox.news.wait()
                mailbox.news.clear()
                error = mailbox.error  # First, since no delta follows it.
                for delta in mailbox.drain():
                    unfinished -= delta.completion is not None
                    yield numbered[delta.request_id], delta
                if error and unfinished:
                    raise RuntimeError(str(error)) from error
        finally:
            self._waiting.remove(mailbox)
            if unfinished:
                mailbox.abandoned = True
                self._worker.abandon(numbered)
                self.resume()

    def resume(self) -> None:
        """For whatever may have given the engine work, or a reader news."""
        if self._step_is_queued.acquire(blocking=False):
            self._submit(self._step)

    def _step(self, loop: EngineCore) -> None:
        self._step_is_queued.release()
        if loop.has_work:
            loop.step()
        self.stats = loop.stats()
        _wake(self._to_wake)
        self._to_wake.clear()
        if loop.has_work:
            self.resume()

    def _submit(self, action: Callable[[EngineCore], None]) -> None:
        def check(outcome: Future[None]) -> None:
            if error := outcome.exception():
                self._fail(error)

        try:
            self._worker.submit(action).add_done_callback(check)
        except RuntimeError as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        waiting = self._waiting.copy()
        for mailbox in waiting:
            mailbox.error = error
        _wake(waiting)


def _wake(mailboxes: Iterable[Mailbox]) -> None:
    """With one call for each event loop, since a call costs a write to its socket."""
    events = defaultdict(list)
    for mailbox in mailboxes:
        events[mailbox.reader].append(mailbox.news)
    for reader, own in events.items():
        with contextlib.suppress(RuntimeError):  # It has closed, so nobody waits.
            reader.call_soon_threadsafe(_set_all, own)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
