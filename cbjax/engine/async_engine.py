"""`AsyncEngine`: an `Engine` for asyncio, which steps on its own thread."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable
from typing import Any, Self

from jax.sharding import Mesh

from cbjax.config import EngineConfig
from cbjax.engine import startup
from cbjax.engine.client import EngineClient
from cbjax.engine.input_processor import Sampling
from cbjax.outputs import Completion, Delta, EngineStats, in_order
from cbjax.sampling import SamplingParams
from cbjax.text.prompts import Prompt, split_prompts


class AsyncEngine:
    """An engine for asyncio, with the arguments and the calls of `Engine`.

    Building it blocks, and no call does. Requests from all tasks join the running batch.
    Cancelling a task cancels its requests.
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
        setup = startup.prepare(model, config, tokenizer, mesh, **config_fields)
        self._client = EngineClient(setup, steps_itself=True)

    @property
    def config(self) -> EngineConfig:
        return self._client.config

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
        await asyncio.to_thread(self._client.cancel, request_id)

    async def update_weights(self, source: Any) -> int:
        return await asyncio.to_thread(self._client.update_weights, source)

    async def sleep(self) -> None:
        """Frees the pool. Requests wait until some task calls `wake`."""
        await asyncio.to_thread(self._client.sleep)

    async def wake(self) -> None:
        await asyncio.to_thread(self._client.wake)

    async def warmup(self) -> None:
        await asyncio.to_thread(self._client.warmup)

    async def stats(self) -> EngineStats:
        return await asyncio.to_thread(self._client.stats)

    async def close(self) -> None:
        await asyncio.to_thread(self._client.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()

    async def _run(
        self, prompts: list[Prompt], sampling: Sampling, fields: dict[str, Any], streaming: bool
    ) -> AsyncGenerator[Delta, None]:
        requests = await asyncio.to_thread(self._client.inputs.requests, prompts, sampling, fields)
        async with contextlib.aclosing(self._client.run_async(requests, streaming)) as results:
            async for _, delta in results:
                yield delta
