"""`AsyncEngine`: an `Engine` for asyncio, which steps on its own thread."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, Self, Unpack

import numpy as np
from jax.sharding import Mesh

from cbjax.config import EngineConfig
from cbjax.engine import startup
from cbjax.engine.client import EngineClient
from cbjax.engine.input_processor import Sampling
from cbjax.engine.named_adapters import AdapterSource
from cbjax.engine.pooling import PoolingMethod, classifying_job, embedding_job
from cbjax.engine.resuming import Resumption
from cbjax.engine.scoring import scores_of, scoring_requests
from cbjax.keywords import EngineKeywords, SamplingKeywords
from cbjax.outputs import Completion, Delta, EngineStats, Score, in_order
from cbjax.request import Request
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
        tokenizer: object = None,
        mesh: Mesh | None = None,
        **config_fields: Unpack[EngineKeywords],
    ) -> None:
        setup = startup.prepare(model, config, tokenizer, mesh, **config_fields)
        self._client = EngineClient(setup, steps_itself=True)

    @property
    def config(self) -> EngineConfig:
        return self._client.config

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None. What you change in it does not reach the engine."""
        tokenizer = self._client.inputs.tokenizer
        return tokenizer.users_copy if tokenizer else None

    async def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling: Sampling = None,
        **sampling_fields: Unpack[SamplingKeywords],
    ) -> list[Completion]:
        inputs = self._client.inputs
        epoch = self._client.epoch
        each_prompt = split_prompts(prompts)
        requests = await asyncio.to_thread(inputs.requests, each_prompt, sampling, sampling_fields)
        return await self._complete(requests, epoch)

    async def resume(
        self,
        completions: Completion | Iterable[Completion],
        sampling: Sampling = None,
        **sampling_fields: Unpack[SamplingKeywords],
    ) -> list[Completion]:
        inputs = self._client.inputs
        epoch = self._client.epoch
        resumption = await asyncio.to_thread(
            Resumption, inputs, completions, sampling, sampling_fields
        )
        return resumption.results(await self._complete(resumption.requests, epoch))

    async def score(
        self,
        contexts: Iterable[Prompt],
        continuations: Iterable[Prompt],
        *,
        model_args: Mapping[str, Any] | None = None,
        adapter: str | None = None,
    ) -> list[Score]:
        inputs = self._client.inputs
        epoch = self._client.epoch
        requests = await asyncio.to_thread(
            scoring_requests, inputs, contexts, continuations, model_args, adapter
        )
        return scores_of(requests, await self._complete(requests, epoch))

    async def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling: PoolingMethod = "last",
        model_args: Mapping[str, Any] | None = None,
        adapter: str | None = None,
    ) -> np.ndarray:
        inputs = self._client.inputs
        epoch = self._client.epoch
        job = await asyncio.to_thread(embedding_job, inputs, prompts, pooling, model_args, adapter)
        return job.results(await self._complete(job.requests, epoch))

    async def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        model_args: Mapping[str, Any] | None = None,
        adapter: str | None = None,
    ) -> np.ndarray:
        inputs = self._client.inputs
        epoch = self._client.epoch
        job = await asyncio.to_thread(classifying_job, inputs, prompts, model_args, adapter)
        return job.results(await self._complete(job.requests, epoch))

    def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        **sampling_fields: Unpack[SamplingKeywords],
    ) -> AsyncGenerator[Delta, None]:
        """Yields one prompt's deltas, from when it is first read. Closing the stream cancels it."""
        return self._stream(prompt, sampling, sampling_fields)

    async def cancel(self, request_id: int) -> None:
        """Ends the stream that a `Delta` came from, with what it has so far."""
        await asyncio.to_thread(self._client.cancel, request_id)

    async def cancel_all(self) -> None:
        """Has every call under way return what it has so far."""
        await asyncio.to_thread(self._client.cancel_all)

    async def update_weights(
        self, source: object, *, keep_kv: bool = False, version: int | None = None
    ) -> int:
        return await asyncio.to_thread(self._client.update_weights, source, keep_kv, version)

    async def add_adapter(self, name: str, source: AdapterSource) -> None:
        await asyncio.to_thread(self._client.add_adapter, name, source)

    async def remove_adapter(self, name: str) -> None:
        self._client.remove_adapter(name)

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

    async def _complete(self, requests: list[Request], epoch: int) -> list[Completion]:
        results = self._client.run_async(requests, streaming=False, epoch=epoch)
        async with contextlib.aclosing(results):
            return in_order([delta async for _, delta in results])

    async def _stream(
        self, prompt: Prompt, sampling: Sampling, fields: SamplingKeywords
    ) -> AsyncGenerator[Delta, None]:
        inputs = self._client.inputs
        epoch = self._client.epoch
        requests = await asyncio.to_thread(inputs.requests, [prompt], sampling, fields)
        results = self._client.run_async(requests, streaming=True, epoch=epoch)
        async with contextlib.aclosing(results):
            async for _, delta in results:
                yield delta
