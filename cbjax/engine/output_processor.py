"""`OutputProcessor`: from sampled tokens to stops, text, deltas and completions."""

import math
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from cbjax.engine.output_queue import OutputQueue
from cbjax.execution.sampler.sampler import ALL_BANNED, NO_TOKEN
from cbjax.outputs import Completion, Delta, FinishReason, Timing
from cbjax.request import LogprobRecord, Logprobs, Request, Sample
from cbjax.scheduling.scheduler import Scheduler
from cbjax.scheduling.sequence import ScheduledStep, Scoring
from cbjax.text.output_text import OutputText

# Readers share the GIL with the engine, and the server takes about 0.15 ms to send a delta.
MERGED_DELTAS_A_SECOND = 2000

BAD_LOGITS = (
    "no token could be sampled: the logits were NaN or infinite (float16 overflows where "
    "bfloat16 does not)"
)
BAD_PROMPT_LOGITS = "the prompt could not be scored: its logits were NaN or infinite"
MODEL_ERRORS = BAD_LOGITS, BAD_PROMPT_LOGITS  # Any other comes from the request's own options.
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
        self._prefix_cache = prefix_cache
        self._requests: dict[int, LiveRequest] = {}
        # The samples that stream, from their first token on. Those that merge take turns.
        self._streams: dict[Sample, OutputQueue] = {}
        self._merging_streams: OrderedDict[Sample, OutputQueue] = OrderedDict()
        self._merged_at = time.perf_counter()
        self._ending_tokens = {NO_TOKEN, ALL_BANNED}  # And the stop ids of every request so far.

    @property
    def has_unfinished(self) -> bool:
        return bool(self._requests)

    def add(self, requests: dict[int, Request], queue: OutputQueue, weight_version: int) -> None:
        now = time.perf_counter()
        self._ending_tokens.update(*{request.stop_ids for request in requests.values()})
        for request_id, request in requests.items():
            ids, max_length = request.prompt_ids, request.max_length
            if request.only_scores:  # It samples in its last token's place, and drops the result.
                ids = ids[:-1] or ids
                max_length = len(ids) + 1
            ranks = request.params.logprobs
            samples = {}
            for index in request.keys:
                samples[index] = Sample(
                    token_ids=ids,
                    max_length=max_length,
                    scope=None if self._prefix_cache else request_id,
                    request=request,
                    request_id=request_id,
                    index=index,
                    submitted_at=now,
                    logprobs=None if ranks is None else LogprobRecord(ranks),
                )
                self._scheduler.add(samples[index])
            _begin_version(samples.values(), weight_version)
            self._requests[request_id] = LiveRequest(queue, samples)
            queue.request_ids.add(request_id)

    def process(
        self, step: ScheduledStep[Sample], tokens: list[int], logprobs: Logprobs | None
    ) -> None:
        """Gives each sample of a step its token. Most only have to append it."""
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
                self._finish(sample, "length")
        for sample, queue in self._streams.items():
            _send_news(sample, queue)
        self._send_merged()

    def cancel(self, request_id: int) -> None:
        if live := self._requests.get(request_id):
            for sample in list(live.samples.values()):
                self._finish(sample, "cancelled")

    def begin_version(self, weight_version: int) -> None:
        for live in self._requests.values():
            _begin_version(live.samples.values(), weight_version)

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
            text = _text_of(sample)
            text.read(sample.token_ids, len(sample.token_ids))
            if text.stop_string:
                return self._finish(sample, "stop")
        queue = self._requests[sample.request_id].queue
        if is_first and queue.streaming:
            _send_news(sample, queue)
            (self._merging_streams if queue.merges else self._streams)[sample] = queue

    def _send_merged(self) -> None:
        """Sends the tokens of as many streams as the time since the last step allows."""
        before, self._merged_at = self._merged_at, time.perf_counter()
        allowed = math.ceil((self._merged_at - before) * MERGED_DELTAS_A_SECOND)
        for _ in range(min(allowed, len(self._merging_streams))):
            sample, queue = self._merging_streams.popitem(last=False)
            self._merging_streams[sample] = queue
            _send_news(sample, queue)

    def _fail(self, sample: Sample, token: int) -> None:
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
        completion = _completion(sample, reason, stop_token, error)
        self._scheduler.remove(sample, evict_pages=completion.error in MODEL_ERRORS)
        queue, siblings = self._requests[sample.request_id]
        del siblings[sample.index]
        if not siblings:
            del self._requests[sample.request_id]
            queue.request_ids.remove(sample.request_id)
        self._streams.pop(sample, None)
        self._merging_streams.pop(sample, None)
        _send_news(sample, queue, completion)


def _begin_version(samples: Iterable[Sample], version: int) -> None:
    """Has a request's samples go on with new weights, which score the prompt for any not begun."""
    shared = None
    for sample in samples:
        made, request = len(sample.output_ids), sample.request
        sample.versions[made] = version
        if not made and (k := request.params.prompt_logprobs) is not None:
            shared = shared or (Scoring(len(request.prompt_ids) - 1), LogprobRecord(k))
            sample.scoring, sample.prompt_logprobs = shared


def _text_of(sample: Sample) -> OutputText:
    if sample.text is None:
        request = sample.request
        sample.text = OutputText(
            request.tokenizer, request.prompt_ids, request.params, request.stops
        )
    return sample.text


def _send_news(sample: Sample, queue: OutputQueue, completion: Completion | None = None) -> None:
    """Queues a delta with what is new since the sample's last, if anything is."""
    token_ids, text = sample.token_ids, sample.text or _text_of(sample)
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


def _completion(
    sample: Sample, reason: FinishReason, stop_token: int | None, error: str | None
) -> Completion:
    request, output_text = sample.request, _text_of(sample)
    hides_last = stop_token is not None and not request.params.include_stop_in_text
    text = output_text.close(sample.token_ids, len(sample.token_ids) - hides_last)
    if output_text.stop_string:
        reason = "stop"
    scores = sample.prompt_logprobs
    if scores and not all(map(math.isfinite, scores.chosen)):
        error, scores = BAD_PROMPT_LOGITS, None
    error = error or _constraint_error(sample, reason, text, stop_token)

    output = sample.output_ids
    logprobs, best = sample.logprobs.last(len(output)) if sample.logprobs else (None, None)
    prompt_logprobs, prompt_best = scores.for_prompt() if scores else (None, None)
    versions = {
        at: version for at, version in sample.versions.items() if at < len(output) or not at
    }
    start, first = sample.submitted_at, sample.first_token_at
    return Completion(
        text=text,
        token_ids=output,
        prompt_ids=request.shared_prompt_ids,
        prompt_index=request.prompt_index,
        sample_index=sample.index,
        finish_reason="error" if error else reason,
        stop_reason=None if error else output_text.stop_string or stop_token,
        error=error,
        logprobs=logprobs,
        top_logprobs=best,
        prompt_logprobs=prompt_logprobs,
        prompt_top_logprobs=prompt_best,
        weight_versions=list(versions.values()),
        version_starts=list(versions),
        timing=Timing(first_token=first and first - start, total=time.perf_counter() - start),
    )


def _constraint_error(sample: Sample, reason: str, text: str, stop_token: int | None) -> str | None:
    """An output ends with "stop" only if its text is valid."""
    constraint, new_constraint = sample.constraint, sample.request.constraint
    if constraint is None or new_constraint is None:
        return None
    if constraint.failure or reason != "stop":
        return constraint.failure
    if stop_token in constraint.vocabulary.eos_ids and not _text_of(sample).stop_string:
        return constraint.fault_at_eos(sample.output_ids[:-1])
    return new_constraint().fault_in(text)
