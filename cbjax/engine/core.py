"""`EngineCore`: the loop that schedules a step, launches it and collects its tokens."""

import time

import jax

from cbjax.engine.adapter_slots import AdapterSlots
from cbjax.engine.output_processor import OutputProcessor
from cbjax.engine.output_queue import OutputQueue
from cbjax.engine.weight_updates import WeightUpdate
from cbjax.execution.features.swap import HostMover
from cbjax.execution.runner import LaunchedStep, Runner
from cbjax.execution.weights import LOST
from cbjax.outputs import EngineStats
from cbjax.planning.plan import Plan
from cbjax.planning.program_keys import StepKind
from cbjax.request import Request, Sample
from cbjax.scheduling.scheduler import Scheduler
from cbjax.scheduling.step_sizes import StepSizes
from cbjax.scheduling.swap import HostCache
from cbjax.speculation.speculator import Speculator
from cbjax.utils.units import format_bytes

TURN_SECONDS = 0.02
ACTIVITIES = "host", "dispatch", "wait", "compile"


class RecoverableError(RuntimeError):
    """An error after which the engine can go on, once its cause is mended."""


class EngineCore:
    """An engine's scheduler, runner and output processor. All its methods run on one thread."""

    def __init__(self, runner: Runner, plan: Plan) -> None:
        self.runner = runner
        self.scheduler: Scheduler[Sample] = Scheduler(
            plan.layout,
            blocks=plan.blocks,
            max_tokens=plan.max_tokens,
            max_requests=plan.max_requests,
            prefill_first=plan.config.scheduler == "prefill_first",
            mixed=plan.config.mixed_batches,
            host=HostCache(plan.swap, HostMover(runner)) if plan.swap else None,
            state_slots=plan.cached_state_slots if plan.overhead.recurrent else None,
            sizes=StepSizes(plan.buckets.tokens, plan.buckets.decodes),
        )
        self.outputs = OutputProcessor(self.scheduler, bool(plan.config.prefix_cache))
        self._speculator = Speculator(plan, self.scheduler) if plan.drafting.max_drafts else None
        self._add_drafts = self._speculator.add_drafts if self._speculator else None
        self._adapters = AdapterSlots(runner, self.outputs, plan.config.max_adapters)
        self.is_asleep = False
        self._state_bytes = plan.pool_bytes + plan.overhead.slots
        self._async_batching = plan.config.async_batching
        self._in_flight: LaunchedStep | None = None

    def step(self) -> None:
        """Runs one batch. With async batching, its tokens are collected during the next one."""
        with self.runner.stopwatch("host"):
            if self._speculator and self._speculator.needs_last_tokens:
                self._collect()
            self._adapters.before_step()
            step = self.scheduler.schedule(self._add_drafts)
            forward = self.runner.launch_forward(step) if step.rows else None
            # The device is busy now, and a constraint's mask will need the last step's tokens.
            self._collect()
            if forward:
                self._in_flight = self.runner.launch_sampler(forward)
            if not self._async_batching:
                self._collect()

    def _collect(self) -> None:
        """Waits for the step in flight, if there is one, and passes its tokens on."""
        launched = self._in_flight
        self._in_flight = None
        if launched:
            tokens, logprobs = self.runner.wait(launched)
            self.outputs.process(launched.step, tokens, logprobs)

    def take_turn(self, queue: OutputQueue | None = None) -> None:
        """Runs a step, if the engine can. For a `queue` that does not stream, it goes on a while.

        Waking the caller's thread after each step would slow the steps.
        """
        if self.is_asleep:
            return
        if not self.runner.weights.are_whole:
            raise RecoverableError(LOST)
        deadline = time.perf_counter() + TURN_SECONDS
        self.step()
        if queue is None:
            return
        while queue.request_ids and not queue.streaming and time.perf_counter() <= deadline:
            self.step()
        running = (x for x in self.scheduler.running if x.request_id in queue.request_ids)
        queue.running_tokens = sum(len(x.token_ids) - x.prompt_length for x in running)

    @property
    def has_work(self) -> bool:
        has_requests = self.outputs.has_unfinished or bool(self._adapters.waiting)
        return has_requests and not self.is_asleep

    def add(self, requests: dict[int, Request], queue: OutputQueue) -> None:
        if not queue.is_abandoned:
            self._adapters.add(requests, queue)

    def cancel(self, request_id: int) -> None:
        self._adapters.release(request_id)
        self.outputs.cancel(request_id)

    def cancel_all(self) -> None:
        for request_id in list(self._adapters.waiting):
            self._adapters.release(request_id)
        self.outputs.cancel_all()

    def sleep(self) -> None:
        if not self.is_asleep:
            self._empty_pool(keep_swapped=True)
            self.runner.free_state()
            self._adapters.forget_uploads()
            self.is_asleep = True

    def wake(self) -> None:
        try:
            if self.is_asleep:
                self.runner.allocate_state()
        except jax.errors.JaxRuntimeError as error:
            raise RecoverableError(
                f"the engine needs {format_bytes(self._state_bytes)} to wake; free other arrays "
                f"and call wake() again, or build it with a smaller kv_cache_bytes ({error})"
            ) from None
        self.is_asleep = False

    def update_weights(self, update: WeightUpdate, keep_kv: bool, version: int | None) -> int:
        if keep_kv:
            self._collect()
            self.scheduler.span_update()
        else:
            self._empty_pool(keep_swapped=False)
        self.runner.drop_cached()
        weights = self.runner.weights
        try:
            weights.replace(update.indices, update.arrays(weights.arrays))
        except Exception as error:
            raise RecoverableError(f"{error}; so {LOST}") from error
        finally:
            self.runner.programs = self.runner.programs.for_weights(weights.arrays)
        weights.version = weights.version + 1 if version is None else version
        self.outputs.begin_version(weights.version)
        return weights.version

    def stats(self) -> EngineStats:
        pool = self.scheduler.kv_cache.pool
        steps = self.runner.steps
        return EngineStats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting) + self._adapters.num_waiting,
            pages_in_use=pool.held_pages,
            pool_use=1 - pool.available / pool.size,
            preemptions=self.scheduler.preemptions,
            swaps=self.scheduler.swaps,
            cached_prompt_tokens=self.scheduler.cached_prompt_tokens,
            peak_running=self.scheduler.peak_running,
            compiles=self.runner.programs.compiles,
            steps={
                "prefill": steps[StepKind.PREFILL],
                "decode": steps[StepKind.DECODE] + steps[StepKind.VERIFY],
                "mixed": steps[StepKind.MIXED],
            },
            computed_tokens=self.runner.computed_tokens,
            padding_tokens=self.runner.padding_tokens,
            drafted_tokens=self.scheduler.drafted_tokens,
            accepted_tokens=self.scheduler.accepted_tokens,
            seconds={name: self.runner.stopwatch.seconds[name] for name in ACTIVITIES},
        )

    def _empty_pool(self, keep_swapped: bool) -> None:
        self._collect()
        self.scheduler.empty_pool(keep_swapped)
