"""The engine's heartbeat: schedule, launch, collect. All of it runs on one thread."""

import time

from cbjax.execution.runner import Launch, Runner
from cbjax.execution.sampler import NO_TOKEN
from cbjax.outputs import Delta, EngineStats
from cbjax.planning.plan import Plan
from cbjax.request import Outbox, Request, Sample
from cbjax.scheduling.scheduler import Scheduler
from cbjax.scheduling.sequence import Step
from cbjax.scheduling.swap import HostCache

TURN_SECONDS = 0.02
ACTIVITIES = "host", "dispatch", "wait", "compile"
BAD_LOGITS = (
    "no token could be sampled: the logits were NaN or infinite (float16 overflows where "
    "bfloat16 does not), or every token was banned"
)


class Loop:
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
        )
        self._prefix_cache = plan.config.prefix_cache
        self._overlap = plan.config.async_batching
        self._in_flight: Launch | None = None
        self._notable_tokens = {NO_TOKEN}  # And the stop ids of every request so far.
        self._unfinished: dict[int, dict[int, Sample]] = {}  # By request id, then sample index.

    def add(self, requests: dict[int, Request], outbox: Outbox) -> None:
        if outbox.abandoned:
            return
        now = time.perf_counter()
        for request_id, request in requests.items():
            self._notable_tokens |= request.stop_ids
            samples = self._unfinished[request_id] = {}
            for index in request.keys:
                samples[index] = Sample(
                    token_ids=request.prompt_ids.copy(),
                    max_length=request.max_length,
                    scope=None if self._prefix_cache else request_id,
                    request=request,
                    request_id=request_id,
                    index=index,
                    outbox=outbox,
                    submitted_at=now,
                )
                self.scheduler.add(samples[index])
            outbox.unfinished += len(samples)

    def cancel(self, request_id: int) -> None:
        for sample in list(self._unfinished.get(request_id, {}).values()):
            self._publish(sample, sample.finish("cancelled", []))

    def step(self) -> None:
        """With overlap, the tokens that it collects are those of the step before."""
        with self.runner.stopwatch("host"):
            step = self.scheduler.schedule()
            launch = self.runner.launch(step) if step.rows else None
            if self._overlap:
                launch, self._in_flight = self._in_flight, launch
            if launch:
                self._confirm(launch.step, self.runner.wait(launch))

    def run(self, outbox: Outbox) -> None:
        """Takes a turn of steps for a caller. Waking its thread for each one would slow them."""
        deadline = time.perf_counter() + TURN_SECONDS
        while outbox.unfinished and time.perf_counter() < deadline:
            self.step()
            if outbox.streaming:
                return
        running = (sample for sample in self.scheduler.running if sample.outbox is outbox)
        outbox.running_tokens = sum(len(s.token_ids) - s.prompt_length for s in running)

    def stats(self) -> EngineStats:
        return EngineStats(
            pages_in_use=self.scheduler.pager.pool.held_pages,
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

    def _confirm(self, step: Step[Sample], tokens: list[int]) -> None:
        notable = self._notable_tokens
        for sample, token in zip(step.sampling, tokens, strict=True):
            if not (sample.watched or token in notable):
                sample.token_ids.append(token)
            elif step.number > sample.void_until:
                self._advance(sample, token)
        for sample in step.ending:
            if not sample.watched:
                self._publish(sample, sample.finish("length", []))

    def _advance(self, sample: Sample, token: int) -> None:
        if token == NO_TOKEN:
            return self._fail(sample)
        sample.token_ids.append(token)
        if delta := sample.advance():
            self._publish(sample, delta)

    def _fail(self, sample: Sample) -> None:
        # A NaN spreads to the earlier tokens of its chunk, so a shared page may be to blame.
        if sample.borrowed:
            sample.watched = True
            self.scheduler.start_over(sample)
        else:
            self._publish(sample, sample.finish("error", [], error=BAD_LOGITS))

    def _publish(self, sample: Sample, delta: Delta) -> None:
        """A delta with a completion is the one way out for a sample."""
        sample.outbox.deltas.append(delta)
        if delta.completion is not None:
            self.scheduler.remove(sample, spoiled=delta.completion.finish_reason == "error")
            siblings = self._unfinished[sample.request_id]
            del siblings[sample.index]
            if not siblings:
                del self._unfinished[sample.request_id]
            sample.outbox.unfinished -= 1
            sample.outbox.finished_tokens += len(delta.completion.token_ids)
