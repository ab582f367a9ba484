"""`AsyncEngine`: an `Engine` for asyncio, which steps on its own thread."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any, Self, TypeVar

from jax.sharding import Mesh

from cbjax.config import EngineConfig
from cbjax.engine import startup
from cbjax.engine.input_processor import Sampling
from cbjax.engine.pump import Pump
from cbjax.outputs import Completion, Delta, EngineStats, in_order
from cbjax.sampling import SamplingParams
from cbjax.text.prompts import Prompt, split_prompts

T = TypeVar("T")


class AsyncEngine:
    """Takes the arguments of `Engine`, and has its calls. Building it blocks, and no call does.

    Requests from all tasks join the running batch. Cancelling a task cancels its requests.
    """

    def __init__(
        self,
        model: startup.Model,
        config: EngineConfig | None = None,
        *,
        tokenizer: Any = None,
        mesh: Mesh | None = None,
        **config_fields: Any,
    ) -> None:
        self._pump = Pump(startup.prepare(model, config, tokenizer, mesh, **config_fields))
        self._engine = self._pump.engine

    @property
    def config(self) -> EngineConfig:
        return self._engine.config

    async def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling: Sampling = None, **sampling_fields: Any
    ) -> list[Completion]:
        deltas = self._run(split_prompts(prompts), sampling, sampling_fields, streaming=False)
        return in_order([delta async for delta in deltas])

    def stream(
        self, prompt: Prompt, sampling: SamplingParams | None = None, **sampling_fields: Any
    ) -> AsyncGenerator[Delta, None]:
        """Starts when it is first read. Closing or dropping it cancels the request."""
        return self._run([prompt], sampling, sampling_fields, streaming=True)

    async def cancel(self, request_id: int) -> None:
        """Ends the stream that a `Delta` came from, with what it has so far."""
        await self._call(self._engine.cancel, request_id)

    async def update_weights(self, source: Any) -> int:
        return await self._call(self._engine.update_weights, source)

    async def sleep(self) -> None:
        """Frees the pool. Requests wait until some task calls `wake`."""
        await self._call(self._engine.sleep)

    async def wake(self) -> None:
        await self._call(self._engine.wake)

    async def warmup(self) -> None:
        await self._call(self._engine.warmup)

    async def stats(self) -> EngineStats:
        return await self._call(self._engine.stats)

    async def close(self) -> None:
        await self._call(self._engine.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()

    async def _run(
        self, prompts: list[Prompt], sampling: Sampling, fields: dict[str, Any], streaming: bool
    ) -> AsyncGenerator[Delta, None]:
        requests = await asyncio.to_thread(self._pump.inputs.requests, prompts, sampling, fields)
        async with contextlib.aclosing(self._pump.run(requests, streaming)) as results:
            async for _, delta in results:
                yield delta

    async def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        def call() -> T:
            try:
                return method(*arguments)
            finally:  # On this thread, which goes on even if the task is cancelled.
                self._pump.resume()

        return await asyncio.to_thread(call)
