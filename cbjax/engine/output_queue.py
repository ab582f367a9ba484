"""The queues through which deltas pass from the engine's thread to their readers."""

import asyncio
import contextlib
import math
import threading
from collections import defaultdict
from collections.abc import Iterable

from cbjax.outputs import Delta


class OutputQueue:
    """The deltas of one caller's requests. Unless it is `streaming`, only final ones are made.

    Attributes:
        merges: Whether a delta may have several tokens, when the engine makes very many.
        request_ids: The ids of the caller's requests that are running or waiting.
        finished_tokens, running_tokens: The output of its samples, for a progress bar.
        is_abandoned: Whether its reader has left, so that requests still on their way are dropped.
        epoch: The engine's epoch when the call began. `cancel_all` ends earlier epochs' calls.
    """

    def __init__(self, streaming: bool, merges: bool = False) -> None:
        self.streaming = streaming
        self.merges = merges
        self.request_ids: set[int] = set()
        self.finished_tokens = 0
        self.running_tokens = 0
        self.is_abandoned = False
        self.epoch = math.inf
        self.num_submitted = 0  # This and the next two count samples.
        self.num_finished = 0
        self.num_read = 0
        self._deltas: list[Delta] = []
        self._lock = threading.Lock()  # For callers. The engine's thread only appends.

    @property
    def num_unread(self) -> int:
        """The samples whose final delta `drain` has yet to return."""
        return self.num_submitted - self.num_read

    @property
    def is_finished(self) -> bool:
        return self.num_finished == self.num_submitted

    @property
    def tokens(self) -> int:
        return self.finished_tokens + self.running_tokens

    def expect(self, samples: int) -> None:
        with self._lock:
            self.num_submitted += samples

    def put(self, delta: Delta) -> None:
        self._deltas.append(delta)
        if delta.completion:
            self.finished_tokens += len(delta.completion.token_ids)
            self.num_finished += 1

    def drain(self) -> list[Delta]:
        with self._lock:
            deltas = self._deltas[:]
            del self._deltas[: len(deltas)]  # The engine's thread may have added more.
            self.num_read += len([delta for delta in deltas if delta.completion])
        return deltas


class AsyncOutputQueue(OutputQueue):
    """An output queue whose reader waits on an event loop. A new delta adds it to `to_wake`."""

    def __init__(self, streaming: bool, merges: bool, to_wake: set["AsyncOutputQueue"]) -> None:
        super().__init__(streaming, merges)
        self.event_loop = asyncio.get_running_loop()
        self.has_news = asyncio.Event()
        self.error: BaseException | None = None
        self._to_wake = to_wake

    def put(self, delta: Delta) -> None:
        super().put(delta)
        self._to_wake.add(self)


def wake_readers(queues: Iterable[AsyncOutputQueue]) -> None:
    """Wakes the queues' readers, with one call for each event loop: a call writes to a socket."""
    events = defaultdict(list)
    for queue in queues:
        events[queue.event_loop].append(queue.has_news)
    for event_loop, waiting in events.items():
        with contextlib.suppress(RuntimeError):  # It has closed, so nobody waits.
            event_loop.call_soon_threadsafe(_set_all, waiting)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
