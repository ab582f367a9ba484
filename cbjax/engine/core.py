"""The engine's heartbeat: schedule, launch, collect. All of it runs on one thread."""

import time

import jax

from cbjax.engine.weight_updates import Update
from cbjax.execution.runner import Launch, Runner
from cbjax.execution.sampler.sampler import ALL_BANNED, NO_TOKEN
from cbjax.execution.weights import LOST
from cbjax.outputs import Delta, EngineStats
from cbjax.planning.plan import Plan
from cbjax.request import (
    BAD_LOGITS,
    MODEL_ERRORS,
    NOTHING_ALLOWED,
    LogprobRecord,
    Logprobs,
    OutputQueue,
    Request,
    Sample,
    begin_version,
)
from cbjax.scheduling.scheduler import Scheduler
from cbjax.scheduling.sequence import ScheduledStep
from cbjax.scheduling.swap import HostCache
from cbjax.utils.units import format_bytes

TURN_SECONDS = 0.02
ACTIVITIES = "host", "dispatch", "wait", "compile"


class RecoverableError(RuntimeError):
    """A call failed, but the engine can go on once the cause is mended."""


class EngineCore:
    def __init__(self, runner: Runner, plan: Plan) -> None:
        self.runner = runner
        self.scheduler: Scheduler[Sample] = Scheduler(
            plan.layout,
            blocks=plan.blocks,
            max_tokens=plan.max_tokens,
            max_requests=plan.max_requests,
            prefill_first=plan.config.scheduler == "prefill_first",
            mixed=plan.config.mixed_batches,
            host=HostCache(plan.swap, runner) if plan.swap else None,
            shares_pages=not plan.overhead.recurrent,
        )
        self.is_asleep = False
        self._state_bytes = plan.pool_bytes + plan.overhead.slots
        self._prefix_cache = plan.config.prefix_cache
        self._overlap = plan.config.async_batching
        self._in_flight: Launch | None = None
        self._notable_tokens = {NO_TOKEN, ALL_BANNED}  # And the stop ids of every request so far.
        self._unfinished: dict[int, dict[int, Sample]] = {}  # By request id, then sample index.

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished) and not self.is_asleep

    def add(self, requests: dict[int, Request], outbox: OutputQueue) -> None:
        if outbox.abandoned:
            return
        now = time.perf_counter()
        self._notable_tokens.update(*{request.stop_ids for request in requests.values()})
        for request_id, request in requests.items():
            samples = self._unfinished[request_id] = {}
            ids, max_length, ranks = request.prompt_ids, request.max_length, request.params.logprobs
            if request.only_scores:  # It samples in its last token's place, and drops the result.
                ids = ids[:-1] or ids
                max_length = len(ids) + 1
            for index in request.keys:
                samples[index] = Sample(
                    token_ids=ids,
                    max_length=max_length,
                    scope=None if self._prefix_cache else request_id,
                    request=request,
                    request_id=request_id,
                    index=index,
                    outbox=outbox,
                    submitted_at=now,
                    logprobs=None if ranks is None else LogprobRecord(ranks),
                )
                self.scheduler.add(samples[index])
            begin_version(samples.values(), self.runner.weights.version)
            outbox.unfinished += len(samples)

    def cancel(self, request_id: int) -> None:
        for sample in list(self._unfinished.get(request_id, {}).values()):
            self._publish(sample, sample.finish("cancelled", []))

    def step(self) -> None:
        """With overlap, the tokens that it collects are those of the step before."""
        if self._can_step():
            self._step()

    def run(self, outbox: OutputQueue) -> None:
        """Takes a turn of steps for a caller. Waking its thread for each one would slow them."""
        if not self._can_step():
            return
        deadline = time.perf_counter() + TURN_SECONDS
        while outbox.unfinished and time.perf_counter() < deadline:
            self._step()
            if outbox.streaming:
                return
        running = (sample for sample in self.scheduler.running if sample.outbox is outbox)
        outbox.running_tokens = sum(len(s.token_ids) - s.prompt_length for s in running)

    def sleep(self) -> None:
        if not self.is_asleep:
            self._empty_pool(keep_swapped=True)
            self.runner.free_state()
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

    def update_weights(self, update: Update) -> int:
        self._empty_pool(keep_swapped=False)
        weights = self.runner.weights
        try:
            weights.replace(update.indices, update.arrays(weights.arrays))
        except Exception as error:
            raise RecoverableError(f"{error}; so {LOST}") from error
        for samples in self._unfinished.values():
            begin_version(samples.values(), weights.version)
        return weights.version

    def stats(self) -> EngineStats:
        pool = self.scheduler.kv_cache.pool
        return EngineStats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            pages_in_use=pool.held_pages,
            pool_use=1 - pool.available / pool.size,
            preemptions=self.scheduler.preemptions,
            swaps=self.scheduler.swaps,
            cached_prompt_tokens=self.scheduler.cached_prompt_tokens,
            peak_running=self.scheduler.peak_running,
            compiles=self.runner.programs.compiles,
            steps=dict(self.runner.steps),
            computed_tokens=self.runner.computed_tokens,
            padding_tokens=self.runner.padding_tokens,
            seconds={name: self.runner.stopwatch.seconds[name] for name in ACTIVITIES},
        )

    def _can_step(self) -> bool:
        if not self.runner.weights.are_whole and not self.is_asleep:
            raise RecoverableError(LOST)
        return not self.is_asleep

    def _step(self) -> None:
        with self.runner.stopwatch("host"):
            step = self.scheduler.schedule()
            launch = self.runner.launch(step, self._collect) if step.rows else None
            self._collect()
            self._in_flight = launch
            if not self._overlap:
                self._collect()

    def _collect(self) -> None:
        launch, self._in_flight = self._in_flight, None
        if launch:
            self._confirm(launch.step, *self.runner.wait(launch))

    def _empty_pool(self, keep_swapped: bool) -> None:
        self._collect()
        self.scheduler.empty_pool(keep_swapped)

    def _confirm(
        self, step: ScheduledStep[Sample], tokens: list[int], logprobs: Logprobs | None
    ) -> None:
        if logprobs:
            for row, sample in enumerate(step.sampling):
                if sample.logprobs and tokens[row] >= 0 and step.number > sample.discarded_through:
                    sample.logprobs.add(logprobs, row)
        notable = self._notable_tokens
        for sample, token in zip(step.sampling, tokens, strict=True):
            if not (sample.checks_each_token or token in notable):
                sample.token_ids.append(token)
            elif step.number > sample.discarded_through:
                self._advance(sample, token)
        for sample in step.ending:
            if not sample.checks_each_token:
                self._publish(sample, sample.finish("length", []))

    def _advance(self, sample: Sample, token: int) -> None:
        if token == NO_TOKEN:
            return self._fail(sample)
        if token == ALL_BANNED:
            return self._publish(sample, sample.finish("error", [], error=NOTHING_ALLOWED))
        sample.token_ids.append(token)
        if delta := sample.advance():
            self._publish(sample, delta)

    def _fail(self, sample: Sample) -> None:
        # A NaN spreads to the earlier tokens of its chunk, so a shared page may be to blame.
        if sample.had_cache_hit:
            sample.checks_each_token = True
            self.scheduler.start_over(sample)
        else:
            self._publish(sample, sample.finish("error", [], error=BAD_LOGITS))

    def _publish(self, sample: Sample, delta: Delta) -> None:
        """A delta with a completion is the one way out for a sample."""
        sample.outbox.put(delta)
        if delta.completion is not None:
            self.scheduler.remove(sample, evict_pages=delta.completion.error in MODEL_ERRORS)
            siblings = self._unfinished[sample.request_id]
            del siblings[sample.index]
            if not siblings:
                del self._unfinished[sample.request_id]
            sample.outbox.unfinished -= 1
            sample.outbox.finished_tokens += len(delta.completion.token_ids)
