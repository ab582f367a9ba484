"""`Engine`: a loaded model that serves requests by continuous batching."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Self

from jax.sharding import Mesh

from cbjax.config import EngineConfig
from cbjax.engine import startup
from cbjax.engine.client import Worker
from cbjax.engine.core import EngineCore
from cbjax.engine.input_processor import InputProcessor, Sampling
from cbjax.engine.weight_updates import Update
from cbjax.models.attributes import static_attributes
from cbjax.outputs import Completion, Delta, EngineStats, in_order
from cbjax.parallel.meshes import outside_any_mesh
from cbjax.request import OutputQueue, Request
from cbjax.sampling import SamplingParams
from cbjax.text.prompts import Prompt, split_prompts
from cbjax.utils import checks
from cbjax.utils.progress import progress_bar

BACKLOG = 4  # Batches of samples that a fed engine holds, so that it is full throughout a turn.

Turn = tuple[list[Completion], int]  # What finished in it, and all the tokens so far.


class Engine:
    """Holds a model and its KV pool. Calls from several threads share the batch.

    Args:
        model: A Hub id, a Hugging Face or converted folder, what `load_model` returns, or an NNX
            module with a `ModelSpec`. The engine shares a module's arrays where it can.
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
        tokenizer: Any = None,
        mesh: Mesh | None = None,
        **config_fields: Any,
    ) -> None:
        self._start(startup.prepare(model, config, tokenizer, mesh, **config_fields))

    @property
    def config(self) -> EngineConfig:
        """The resolved config, with every field filled in."""
        return self._config

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling: Sampling = None,
        *,
        progress: bool | None = None,
        **sampling_fields: Any,
    ) -> list[Completion]:
        """Runs prompts to the end, and returns their completions by prompt, then by sample.

        Args:
            prompts: Strings, token ids or lists of chat messages; or a lone one of these.
            sampling: One `SamplingParams`, or one per prompt. Keywords override its fields.
            progress: Shows a bar on stderr. By default, only on a terminal or in a notebook.
        """
        requests = self._inputs.requests(split_prompts(prompts), sampling, sampling_fields)
        return self._complete(requests, progress)

    def stream(
        self, prompt: Prompt, sampling: SamplingParams | None = None, **sampling_fields: Any
    ) -> Generator[Delta, None, None]:
        """Yields one prompt's deltas as they come. Closing or dropping the stream cancels it."""
        requests = self._inputs.requests([prompt], sampling, sampling_fields)

        def deltas(outbox: OutputQueue) -> Generator[Delta, None, None]:
            with contextlib.closing(self._run(requests, outbox)) as steps:
                for _ in steps:
                    yield from outbox.drain()
            yield from outbox.drain()  # Another thread's step may have finished the request.

        return deltas(OutputQueue(streaming=True))

    def add_request(
        self, prompt: Prompt, sampling: SamplingParams | None = None, **sampling_fields: Any
    ) -> int:
        """Queues one prompt, whose deltas `step` will return, and gives its request id."""
        requests = self._worker.numbered(self._inputs.requests([prompt], sampling, sampling_fields))
        self._worker.call(lambda loop: loop.add(requests, self._added))
        return next(iter(requests))

    def step(self) -> list[Delta]:
        """Runs one batch, and returns what is new for the requests from `add_request`."""
        self._worker.advance(EngineCore.step)
        return self._added.drain()

    def has_unfinished(self) -> bool:
        """Whether `step` has yet to return the last delta of a request from `add_request`."""
        return bool(self._added.unfinished or self._added.deltas)

    def cancel(self, request_id: int) -> None:
        """Ends a request with what it has so far. One that has already ended is left as it is."""
        request_id = checks.integer()("request_id", request_id)
        if not 0 <= request_id < self._worker.issued:
            raise ValueError(f"no request has the id {request_id!r}; use one from add_request")
        self._worker.call(lambda loop: loop.cancel(request_id))

    @outside_any_mesh
    def update_weights(self, source: Any) -> int:
        """Replaces weights, with no compilation of steps, and returns their new version.

        Live requests go on with the new weights, which also compute their KV again.

        Args:
            source: A model, its parameter pytree, a checkpoint folder, or (Hugging Face tensor
                name, array) pairs. A pytree and pairs may cover only some of the weights. A
                model or a checkpoint must differ from the engine's in nothing but its weights.
        """
        update = Update(self._shapes, self._attributes, source)
        update.check_tie(self._worker.call(lambda loop: loop.runner.weights.arrays))
        return self._worker.call(lambda loop: loop.update_weights(update))

    def sleep(self) -> None:
        """Frees the pool until `wake`. Other threads' calls wait, and live requests then go on."""
        self._worker.sleep()

    def wake(self) -> None:
        """Allocates the pool again."""
        self._worker.wake()

    @outside_any_mesh
    def warmup(self) -> None:
        """Compiles every program now, on several threads, so that no later step has to."""
        self._worker.call(lambda loop: loop.runner.programs).compile_all()

    def stats(self) -> EngineStats:
        return self._worker.call(EngineCore.stats)

    def close(self) -> None:
        """Frees the pool and the engine's thread. Calls under way raise, as do later ones."""
        self._worker.close(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._worker.close(wait=kind is not KeyboardInterrupt)

    def _start(self, setup: startup.Setup) -> None:
        runner, plan = setup.start()
        self._config, self._inputs = plan.config, setup.input_processor(plan)
        self._shapes = runner.programs.model
        self._attributes = static_attributes(self._shapes)
        self._worker = Worker(EngineCore(runner, plan))
        self._added = OutputQueue(streaming=True)

    def _complete(self, requests: list[Request], progress: bool | None) -> list[Completion]:
        outbox, samples = (
            OutputQueue(streaming=False),
            sum(request.params.n for request in requests),
        )
        with (
            progress_bar(samples, progress) as update,
            contextlib.closing(self._run(requests, outbox)) as steps,
        ):
            for _ in steps:
                update(len(outbox.deltas), outbox.finished_tokens + outbox.running_tokens)
        return in_order(outbox.deltas)

    def _feed(self, requests: Iterator[Request]) -> Iterator[Turn]:
        outbox, backlog = (
            OutputQueue(streaming=False),
            BACKLOG * (self._config.max_batch_requests or 1),
        )
        while True:
            taken, room = [], backlog - outbox.unfinished
            while room > 0 and (request := next(requests, None)):
                taken.append(request)
                room -= len(request.keys)
            if taken:
                add = functools.partial(
                    EngineCore.add, requests=self._worker.numbered(taken), outbox=outbox
                )
                self._worker.call(add)
            if not outbox.unfinished:
                return
            self._worker.advance(lambda loop: loop.run(outbox))
            yield in_order(outbox.drain()), outbox.finished_tokens + outbox.running_tokens

    def _run(self, requests: list[Request], outbox: OutputQueue) -> Generator[None, None, None]:
        """Yields after each turn until these requests end. Cancels them if it is left sooner."""
        numbered = self._worker.numbered(requests)
        try:
            self._worker.call(lambda loop: loop.add(numbered, outbox))
            while outbox.unfinished:
                self._worker.advance(lambda loop: loop.run(outbox))
                yield
        except BaseException:
            outbox.abandoned = True  # In case the worker has yet to add the requests.
            self._worker.abandon(numbered)
            raise


def run_once(
    setup: startup.Setup, requests: list[Request], progress: bool | None
) -> list[Completion]:
    """Builds an engine for requests that are checked already, runs them, and closes it."""
    with started(setup) as engine:
        return engine._complete(engine._inputs.fitted(requests), progress)


def run_fed(
    setup: startup.Setup, requests: Callable[[InputProcessor], Iterator[Request]]
) -> Generator[Turn, None, None]:
    """Builds an engine, and draws requests as it gets room for them, so they can be any number."""
    with started(setup) as engine:
        yield from engine._feed(requests(engine._inputs))


def started(setup: startup.Setup) -> Engine:
    engine = Engine.__new__(Engine)
    engine._start(setup)
    return engine
