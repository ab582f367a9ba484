"""Runs a call on the engine and sends its answer, for as long as the client stays."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

from starlette.concurrency import iterate_in_threadpool
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cbjax.engine.client import AsyncDeltas, EngineClient
from cbjax.server.calls import Call, SamplingCall
from cbjax.server.encoding import BLOCK_CHARACTERS, blocks, encoded
from cbjax.server.errors import ApiError
from cbjax.server.listening import STALL_SECONDS
from cbjax.server.metrics import Metrics
from cbjax.server.protocol.common import Json

COMPILING_THREADS = 2
JSON = "application/json"


class WhileConnected(Response):
    """A response that is cancelled if its client leaves. The body has to be read already."""

    def __init__(self, respond: ASGIApp) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._respond(scope, receive, send))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            if not work.cancel():
                work.result()


class Responder:
    """The sender of answers. It admits `max_queue` samples, and holds each until it is sent."""

    def __init__(self, client: EngineClient, metrics: Metrics, max_queue: int) -> None:
        self._client, self._metrics, self._max_queue = client, metrics, max_queue
        self._taken = 0
        # Constraints wait only for each other, and take none of the threads that others need.
        self._compiling = ThreadPoolExecutor(COMPILING_THREADS, "cbjax-constraints")

    def check_engine(self) -> None:
        if failure := self._client.failure:
            raise ApiError(503, f"the engine has failed: {failure}", code="engine_failed")
        if self._client.is_closed:
            raise ApiError(503, "the engine is closed", code="engine_failed")

    async def answer(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises `ApiError` only while nothing has been sent."""
        self.check_engine()
        with self._room_for(call.samples):
            threads = self._compiling if call.is_constrained else None
            await asyncio.get_running_loop().run_in_executor(threads, call.prepare)
            send = functools.partial(_send_unless_stalled, send)
            async with contextlib.aclosing(self._results(call)) as results:
                if isinstance(call, SamplingCall) and call.streams:
                    headers = {"cache-control": "no-cache", "content-type": "text/event-stream"}
                    events = StreamingResponse(self._events(call, results), headers=headers)
                    return await events.stream_response(send)
                finished = [pair async for pair in results]
            body = blocks(await asyncio.to_thread(call.whole, finished))
            first = await asyncio.to_thread(next, body)
            if len(first) < BLOCK_CHARACTERS:
                await Response(first, media_type=JSON)(scope, receive, send)
            else:
                rest = iterate_in_threadpool(itertools.chain([first], body))
                await StreamingResponse(rest, media_type=JSON).stream_response(send)

    @contextlib.contextmanager
    def _room_for(self, samples: int) -> Iterator[None]:
        limit = f"the server takes {self._max_queue:,} samples at once"
        if samples > self._max_queue:
            raise ApiError(400, f"{limit}, and this request has {samples:,}; split it")
        if self._taken + samples > self._max_queue:
            raise ApiError(503, f"{limit}, and is full; try again soon", code="queue_full")
        self._taken += samples
        try:
            yield
        except asyncio.CancelledError:
            self._metrics.disconnects.inc()
            raise
        except TimeoutError:  # uvicorn closes the connection of an answer that is left unfinished.
            self._metrics.disconnects.inc()
        finally:
            self._taken -= samples

    async def _results(self, call: Call) -> AsyncDeltas:
        results = self._client.run_async(call.requests, call.needs_each_token, merges=True)
        try:
            async for request, delta in results:
                if delta.completion:
                    self._metrics.observe(delta.completion, len(request.prompt_ids))
                yield request, delta
        except RuntimeError as error:
            raise ApiError(500, str(error), code="engine_failed") from error
        finally:
            await results.aclose()

    async def _events(self, call: SamplingCall, results: AsyncDeltas) -> AsyncIterator[str]:
        try:
            if first := call.first_events():
                yield _as_text(first)
            async for request, delta in results:
                events = call.events(request, delta)
                if not call.needs_each_token:
                    for event in events:
                        yield "data: "
                        async for block in iterate_in_threadpool(blocks(event)):
                            yield block
                        yield "\n\n"
                elif events:
                    yield _as_text(events)
                await asyncio.sleep(0)  # Without it, one client's backlog would hold up the rest.
            last = call.last_events()
        except ApiError as error:
            self._metrics.errors.labels(error.status).inc()
            last = call.error_events(error)
        yield _as_text(last) + call.end_of_stream


async def _send_unless_stalled(send: Send, message: Message) -> None:
    """A client that has stopped reading would otherwise keep its place in the queue for good."""
    async with asyncio.timeout(STALL_SECONDS):
        await send(message)


def _as_text(events: list[Json]) -> str:
    """Server-sent events. One that has a type is named after it."""
    names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    return "".join(f"{name}data: {encoded(x)}\n\n" for name, x in zip(names, events, strict=True))
