"""`OutputProcessor`: from sampled tokens to stops, text, deltas and completions."""

import math
import time
from collections import OrderedDict
from typing import NamedTuple

from cbjax.engine.output_queue import OutputQueue
from cbjax.engine.samples import (
    BAD_HIDDEN_STATES,
    BAD_PROMPT_LOGITS,
    Sharing,
    begin_pooling,
    begin_version,
    completion_of,
    new_samples,
    text_of,
)
from cbjax.execution.sampler.sampler import ALL_BANNED, NO_TOKEN, REJECTED
from cbjax.outputs import Completion, Delta, FinishReason
from cbjax.request import Logprobs, Request, Sample
from cbjax.scheduling.drafts import confirm
from cbjax.scheduling.scheduler import Scheduler
from cbjax.scheduling.sequence import ScheduledStep

# Readers share the GIL with the engine, so the time that they spend on deltas slows it.
MERGED_DELTAS_A_SECOND = 2000

BAD_LOGITS = (
    "no token could be sampled: the logits were NaN or infinite (look at the weights, any hooks, "
    "model_args and logits_processors; float16 also overflows where bfloat16 does not)"
)
# Any other error comes from the request's options.
MODEL_ERRORS = BAD_LOGITS, BAD_PROMPT_LOGITS, BAD_HIDDEN_STATES
NOTHING_ALLOWED = (
    "no token could be sampled: logit_bias, the constraint and any logits_processors ban them all"
)


class LiveRequest(NamedTuple):
    """A request's output queue, and its unfinished samples by their index."""

    queue: OutputQueue
    samples: dict[int, Sample]


class OutputProcessor:
    """The output processor, which follows each sample from its submission to its completion.

    It adds samples to the scheduler, finds their stops, decodes their text, puts their deltas in
    queues, and removes each one when it ends.
    """

    def __init__(self, scheduler: Scheduler[Sample], prefix_cache: bool) -> None:
        self._scheduler = scheduler
        self._sharing = Sharing(prefix_cache, scheduler.layout.page_size)
        self._requests: dict[int, LiveRequest] = {}
        # The samples that stream, from their first token on. Those that merge take turns.
        self._streams: dict[Sample, OutputQueue] = {}
        self._merging_streams: OrderedDict[Sample, OutputQueue] = OrderedDict()
        self._merged_at = time.perf_counter()
        self._ending_tokens = {NO_TOKEN, ALL_BANNED}  # And the stop ids of every request so far.

    @property
    def has_unfinished(self) -> bool:
        return bool(self._requests)

    @property
    def live_requests(self) -> list[Request]:
        return [next(iter(live.samples.values())).request for live in self._requests.values()]

    def add(self, requests: dict[int, Request], queue: OutputQueue, weight_version: int) -> None:
        """Hands the samples of these requests, by their ids, to the scheduler."""
        now = time.perf_counter()
        self._ending_tokens.update(*{request.stop_ids for request in requests.values()})
        for request_id, request in requests.items():
            samples = {x.index: x for x in new_samples(request_id, request, self._sharing, now)}
            for sample in samples.values():
                self._scheduler.add(sample)
            begin_version(samples.values(), weight_version)
            self._requests[request_id] = LiveRequest(queue, samples)
            queue.request_ids.add(request_id)

    def process(
        self, step: ScheduledStep[Sample], tokens: list[int], logprobs: Logprobs | None
    ) -> None:
        """Gives each sample of a step its tokens, and sends those of the streams."""
        if step.drafts and step.num_drafts:
            self._take_verified(step, step.drafts.counts.tolist(), tokens, logprobs)
        else:
            self._take_tokens(step, tokens, logprobs)
        for sample, queue in self._streams.items():
            _send_news(sample, queue)
        self._send_merged()

    def cancel(self, request_id: int) -> None:
        if live := self._requests.get(request_id):
            for sample in list(live.samples.values()):
                self._finish(sample, "cancelled")

    def cancel_all(self) -> None:
        for request_id in list(self._requests):
            self.cancel(request_id)

    def begin_version(self, weight_version: int) -> None:
        for live in self._requests.values():
            begin_version(live.samples.values(), weight_version)

    def _take_verified(
        self,
        step: ScheduledStep[Sample],
        drafts: list[int],
        tokens: list[int],
        logprobs: Logprobs | None,
    ) -> None:
        """Takes a verify step's tokens. A sample has a row, and one more for each draft."""
        accepted = []
        first = 0
        for sample, count in zip(step.decodes, drafts, strict=True):
            rows = [row for row in range(first, first + count + 1) if tokens[row] != REJECTED]
            for row in rows:
                if step.number <= sample.discarded_through:  # It has ended, or starts again.
                    break
                if logprobs and sample.logprobs and tokens[row] >= 0:
                    sample.logprobs.add(logprobs, row)
                self._check_token(sample, tokens[row])
            # The step in flight may now reach its limit, which the scheduler could not know.
            sample.checks_each_token |= len(rows) > 1
            accepted.append(len(rows) - 1)
            first += count + 1
        confirm(self._scheduler, step, accepted)

    def _take_tokens(
        self, step: ScheduledStep[Sample], tokens: list[int], logprobs: Logprobs | None
    ) -> None:
        """Takes a step's tokens, one for each sample. Most samples only have to append theirs."""
        if logprobs:
            for row, sample in enumerate(step.sampling):
                if sample.logprobs and tokens[row] >= 0 and step.number > sample.discarded_through:
                    sample.logprobs.add(logprobs, row)
        ending_tokens = self._ending_tokens
        for sample, token in zip(step.sampling, tokens, strict=True):
            if not (sample.checks_each_token or token in ending_tokens):
                sample.token_ids.append(token)
            elif step.number > sample.discarded_through:
                self._check_token(sample, token)
        for sample in step.ending:
            if not sample.checks_each_token:
                self._finish_at_limit(sample)

    def _finish_at_limit(self, sample: Sample) -> None:
        """Ends a sample at its length limit. For one that is pooled, a NaN shows only now."""
        record = sample.request.pooling
        if record is None or record.is_finite:
            self._finish(sample, "length")
        elif sample.had_cache_hit:  # As in `_fail`, a shared page may be to blame.
            self._scheduler.start_over(sample)
            begin_pooling(sample, record)
        else:
            self._finish(sample, "error", error=BAD_HIDDEN_STATES)

    def _check_token(self, sample: Sample, token: int) -> None:
        """Appends a token, and ends the sample if that is due."""
        request = sample.request
        if token < 0:
            return self._fail(sample, token)
        if request.only_scores:
            return self._finish(sample, "length")
        sample.token_ids.append(token)
        is_first = sample.first_token_at is None
        sample.first_token_at = sample.first_token_at or time.perf_counter()
        if token in request.stop_ids:
            return self._finish(sample, "stop", stop_token=token)
        if len(sample.token_ids) == sample.max_length:
            return self._finish(sample, "length")
        sample.checks_each_token = bool(request.params.stop)
        if sample.checks_each_token:
            text = text_of(sample)
            text.read(sample.token_ids, len(sample.token_ids))
            if text.stop_string:
                return self._finish(sample, "stop")
        queue = self._requests[sample.request_id].queue
        if is_first and queue.streaming:
            _send_news(sample, queue)
            streams = self._merging_streams if queue.merges else self._streams
            streams[sample] = queue

    def _send_merged(self) -> None:
        """Sends the tokens of as many streams as the time since the last step allows."""
        now = time.perf_counter()
        allowed = math.ceil((now - self._merged_at) * MERGED_DELTAS_A_SECOND)
        self._merged_at = now
        for _ in range(min(allowed, len(self._merging_streams))):
            sample, queue = self._merging_streams.popitem(last=False)
            self._merging_streams[sample] = queue
            _send_news(sample, queue)

    def _fail(self, sample: Sample, token: int) -> None:
        """Handles a row for which the sampler found no token."""
        if token == ALL_BANNED:
            self._finish(sample, "error", error=NOTHING_ALLOWED)
        elif sample.had_cache_hit:
            # A NaN spreads to the earlier tokens of its chunk, so a shared page may be to blame.
            sample.checks_each_token = True
            self._scheduler.start_over(sample)
        else:
            self._finish(sample, "error", error=BAD_LOGITS)

    def _finish(
        self,
        sample: Sample,
        reason: FinishReason,
        stop_token: int | None = None,
        error: str | None = None,
    ) -> None:
        """Ends a sample with its final delta. Every sample leaves the engine through here."""
        sample.checks_each_token = True  # So that a token in flight is discarded.
        completion = completion_of(sample, reason, stop_token, error)
        self._scheduler.remove(sample, evict_pages=completion.error in MODEL_ERRORS)
        queue, siblings = self._requests[sample.request_id]
        del siblings[sample.index]
        if not siblings:
            del self._requests[sample.request_id]
            queue.request_ids.remove(sample.request_id)
        self._streams.pop(sample, None)
        self._merging_streams.pop(sample, None)
        _send_news(sample, queue, completion)


def _send_news(sample: Sample, queue: OutputQueue, completion: Completion | None = None) -> None:
    """Queues a delta with what is new since the sample's last, if anything is."""
    token_ids = sample.token_ids
    text = sample.text or text_of(sample)
    new_ids = token_ids[len(sample.request.prompt_ids) + sample.num_sent :]
    if not (new_ids or completion):
        return
    sample.num_sent += len(new_ids)
    logprobs, best = sample.logprobs.last(len(new_ids)) if sample.logprobs else (None, None)
    delta = Delta(
        request_id=sample.request_id,
        sample_index=sample.index,
        token_ids=new_ids,
        text=text.take_new() if completion else text.stream(token_ids),
        logprobs=logprobs,
        top_logprobs=best,
        completion=completion,
    )
    queue.put(delta)
