"""`Engine`, a loaded model that serves requests by continuous batching, and `generate`."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Self, Unpack

import numpy as np
from jax.sharding import Mesh

from cbjax.config import EngineConfig
from cbjax.engine import startup
from cbjax.engine.client import EngineClient
from cbjax.engine.input_processor import Sampling
from cbjax.engine.named_adapters import AdapterSource
from cbjax.engine.output_queue import OutputQueue
from cbjax.engine.pooling import PoolingMethod, classifying_job, embedding_job
from cbjax.engine.resuming import Resumption
from cbjax.engine.scoring import scores_of, scoring_requests
from cbjax.keywords import EngineKeywords, SamplingKeywords
from cbjax.outputs import Completion, Delta, EngineStats, Score, in_order
from cbjax.planning.plan import WorkloadBounds
from cbjax.request import Request
from cbjax.sampling import SamplingParams
from cbjax.text.content_parts import has_images
from cbjax.text.prompts import Prompt, split_prompts
from cbjax.utils.progress import progress_bar


class Engine:
    """A model with its KV pool, ready to generate. Calls from several threads share the batch.

    Args:
        model: A Hub id, a Hugging Face, PEFT or converted folder, what `load_model` returns, or an
            NNX module with a `ModelSpec`. The engine shares a module's arrays where it can.
        config: Options; keywords named after its fields override it.
        tokenizer: A transformers tokenizer, or a Hub id or folder with one, in place of the
            model's own. Without any, prompts must be token ids.
        mesh: Shards the weights and the pool over all its devices, as `tensor_parallel` does.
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
        self._client = EngineClient(setup)
        self._added = OutputQueue(streaming=True)  # For the requests from `add_request`.

    @property
    def config(self) -> EngineConfig:
        """The resolved config, with every field filled in."""
        return self._client.config

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None. What you change in it does not reach the engine."""
        tokenizer = self._client.inputs.tokenizer
        return tokenizer.users_copy if tokenizer else None

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling: Sampling = None,
        *,
        progress: bool | None = None,
        **sampling_fields: Unpack[SamplingKeywords],
    ) -> list[Completion]:
        """Runs prompts to the end, and returns their completions by prompt, then by sample.

        Args:
            prompts: Strings, token ids or lists of chat messages; or a lone one of these.
            sampling: One `SamplingParams`, or one per prompt. Keywords override its fields.
            progress: Shows a bar on stderr. By default, only on a terminal or in a notebook.
        """
        queue = self._new_queue(streaming=False)
        requests = self._client.inputs.requests(split_prompts(prompts), sampling, sampling_fields)
        return _complete(self._client, requests, queue, progress)

    def resume(
        self,
        completions: Completion | Iterable[Completion],
        sampling: Sampling = None,
        *,
        progress: bool | None = None,
        **sampling_fields: Unpack[SamplingKeywords],
    ) -> list[Completion]:
        """Goes on with samples that were cancelled or cut off, and returns them whole, in order.

        A sample keeps its random draws, and all its options but `max_new_tokens`. Keywords override
        those, and `sampling` replaces them all. Limits count the tokens that a sample has. One
        that is finished comes back as it is.
        """
        queue = self._new_queue(streaming=False)
        resumption = Resumption(self._client.inputs, completions, sampling, sampling_fields)
        return resumption.results(_complete(self._client, resumption.requests, queue, progress))

    def score(
        self,
        contexts: Iterable[Prompt],
        continuations: Iterable[Prompt],
        *,
        model_args: Mapping[str, Any] | None = None,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> list[Score]:
        """Returns the logprobs of each continuation after its context.

        Equal contexts are computed once.

        Args:
            contexts: Strings, token ids or lists of chat messages.
            continuations: A string or token ids for each of the contexts.
            model_args: Values for some of the engine's `model_args`, for all the pairs.
            adapter: The name of an adapter, for all the pairs.
        """
        queue = self._new_queue(streaming=False)
        requests = scoring_requests(
            self._client.inputs, contexts, continuations, model_args, adapter
        )
        return scores_of(requests, _complete(self._client, requests, queue, progress))

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling: PoolingMethod = "last",
        model_args: Mapping[str, Any] | None = None,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> np.ndarray:
        """Returns each prompt's hidden state after the last norm, as float32 `[prompts, hidden]`.

        Args:
            pooling: `last` takes the last token's state, and `mean` the mean over all tokens.
            model_args: Values for some of the engine's `model_args`, for all the prompts.
            adapter: The name of an adapter, for all the prompts.
        """
        queue = self._new_queue(streaming=False)
        job = embedding_job(self._client.inputs, prompts, pooling, model_args, adapter)
        return job.results(_complete(self._client, job.requests, queue, progress))

    def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        model_args: Mapping[str, Any] | None = None,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> np.ndarray:
        """Returns a `...ForSequenceClassification` model's logits, as float32 `[prompts, labels]`.

        As in transformers, they are those of a prompt's last token that is not the pad token.
        """
        queue = self._new_queue(streaming=False)
        job = classifying_job(self._client.inputs, prompts, model_args, adapter)
        return job.results(_complete(self._client, job.requests, queue, progress))

    def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        **sampling_fields: Unpack[SamplingKeywords],
    ) -> Generator[Delta, None, None]:
        """Yields one prompt's deltas as they come. Closing or dropping the stream cancels it."""
        queue = self._new_queue(streaming=True)
        requests = self._client.inputs.requests([prompt], sampling, sampling_fields)

        def deltas() -> Generator[Delta, None, None]:
            turns = self._client.run(requests, queue)
            with contextlib.closing(turns):
                for turn in turns:
                    yield from turn

        return deltas()

    def add_request(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        **sampling_fields: Unpack[SamplingKeywords],
    ) -> int:
        """Queues one prompt, whose deltas `step` will return, and gives its request id."""
        requests = self._client.inputs.requests([prompt], sampling, sampling_fields)
        (request_id,) = self._client.submit(requests, self._added)
        return request_id

    def step(self) -> list[Delta]:
        """Runs one batch, and returns what is new for the requests from `add_request`."""
        self._client.step()
        return self._added.drain()

    def has_unfinished(self) -> bool:
        """Says whether `step` has yet to return the last delta of a request from `add_request`."""
        return self._added.num_unread > 0

    def cancel(self, request_id: int) -> None:
        """Ends a request with what it has so far. One that has already ended is left as it is."""
        self._client.cancel(request_id)

    def cancel_all(self) -> None:
        """Ends every request. Calls under way on other threads return what they have so far."""
        self._client.cancel_all()

    def update_weights(
        self, source: object, *, keep_kv: bool = False, version: int | None = None
    ) -> int:
        """Replaces weights, with no compilation of steps, and returns their new version.

        Live requests go on with the new weights, which by default compute their KV again.

        Args:
            source: A model, its parameter pytree, a checkpoint or PEFT folder, or (Hugging Face
                tensor name, array) pairs. A pytree and pairs may cover only some of the weights. A
                model or a checkpoint must differ from the engine's in nothing but its weights.
            keep_kv: Samples that are past their prompts go on from the KV that they have. No other
                request gets that KV.
            version: The number that completions report for these weights. Unset, it is one more
                than the last.
        """
        return self._client.update_weights(source, keep_kv, version)

    def add_adapter(self, name: str, source: AdapterSource) -> None:
        """Adds a LoRA adapter that requests can name, or replaces the one of that name.

        Nothing is compiled, and live requests keep the adapter that they began with.

        Args:
            source: A PEFT folder or Hub id, or a loaded model, whose adapters alone are copied.
        """
        self._client.add_adapter(name, source)

    def remove_adapter(self, name: str) -> None:
        """Frees an adapter's name and its room. Live requests go on with the adapter."""
        self._client.remove_adapter(name)

    def sleep(self) -> None:
        """Frees the pool until `wake`. Other threads' calls wait, and live requests then go on."""
        self._client.sleep()

    def wake(self) -> None:
        """Allocates the pool again."""
        self._client.wake()

    def warmup(self) -> None:
        """Compiles every program now, on several threads, so that no later step has to."""
        self._client.warmup()

    def stats(self) -> EngineStats:
        return self._client.stats()

    def close(self) -> None:
        """Frees the pool and the engine's thread. Calls under way raise, as do later ones."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._client.__exit__(kind)

    def _new_queue(self, streaming: bool) -> OutputQueue:
        queue = OutputQueue(streaming)
        queue.epoch = self._client.epoch
        return queue


def generate(
    model: startup.Model,
    prompts: Prompt | Iterable[Prompt],
    sampling: Sampling = None,
    *,
    config: EngineConfig | None = None,
    progress: bool | None = None,
    **sampling_fields: Unpack[SamplingKeywords],
) -> list[Completion]:
    """Builds an engine sized for these prompts, runs them, and frees the device again.

    For several calls keep an `Engine`, which loads and compiles only once.
    """
    return complete_once(
        startup.prepare(model, config), prompts, sampling, sampling_fields, progress
    )


def complete_once(
    setup: startup.Setup,
    prompts: Prompt | Iterable[Prompt],
    sampling: Sampling,
    sampling_fields: Mapping[str, Any],
    progress: bool | None = None,
) -> list[Completion]:
    """Runs prompts in an engine that is sized for them."""
    # A bad prompt or option should not cost the user a download and a load.
    prompts = split_prompts(prompts)
    if any(map(has_images, prompts)):
        setup = setup.for_images()
    requests = setup.input_processor().requests(prompts, sampling, sampling_fields)
    if not requests:
        return []
    first, *others = map(WorkloadBounds.of, requests)
    setup = dataclasses.replace(setup, workload=sum(others, first))
    setup.input_processor(setup.forecast()).fitted(requests)  # Refuses a prompt before the load.
    with EngineClient(setup) as client:
        requests = client.inputs.fitted(requests)
        return _complete(client, requests, OutputQueue(streaming=False), progress)


def _complete(
    client: EngineClient, requests: list[Request], queue: OutputQueue, progress: bool | None
) -> list[Completion]:
    """Runs requests to their ends, and returns their completions in order."""
    deltas: list[Delta] = []
    with (
        progress_bar(sum(request.params.n for request in requests), progress) as update,
        contextlib.closing(client.run(requests, queue)) as turns,
    ):
        for turn in turns:
            deltas += turn
            update(len(deltas), queue.tokens)
    return in_order(deltas)
