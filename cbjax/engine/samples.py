"""A sample's beginning and its end: from a request to samples, and from each to its completion."""

import math
import time
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, cast

import numpy as np

from cbjax.model_args import ModelArgs
from cbjax.outputs import Completion, FinishReason, Timing, TopLogprobs
from cbjax.request import LogprobRecord, PoolingRecord, Request, Sample
from cbjax.scheduling.routes import RouteRecord
from cbjax.scheduling.sequence import Scoring
from cbjax.text.output_text import OutputText

BAD_PROMPT_LOGITS = "the prompt could not be scored: its logits were NaN or infinite"
BAD_HIDDEN_STATES = "the prompt could not be pooled: its hidden states were NaN or infinite"


class Sharing(NamedTuple):
    """How an engine's samples share pages."""

    prefix_cache: bool
    page_size: int


def new_samples(
    request_id: int, request: Request, sharing: Sharing, now: float
) -> Iterator[Sample]:
    """Yields a request's samples, for the scheduler."""
    token_ids = request.prompt_ids
    max_length = request.max_length
    if request.only_scores and not request.pooling:
        # It samples in its last token's place, and drops the result.
        token_ids = token_ids[:-1] or token_ids
        max_length = len(token_ids) + 1
    elif request.resumed:
        token_ids = token_ids + request.resumed.token_ids
    top_logprobs = request.params.logprobs
    scope = _scope(request_id, request, sharing.prefix_cache)
    # All images have one placeholder, so a hash takes the place of each one's first token.
    stand_ins = tuple(
        (image.start, int.from_bytes(image.digest))
        for image in request.images
        if image.start < len(token_ids)
    )
    for index in request.keys:
        sample = Sample(
            token_ids=token_ids,
            max_length=max_length,
            scope=scope,
            stand_ins=stand_ins,
            request=request,
            request_id=request_id,
            index=index,
            submitted_at=now,
            checks_each_token=request.pooling is None,
            logprobs=None if top_logprobs is None else LogprobRecord(top_logprobs),
        )
        if request.routes_shape:
            sample.routes = RouteRecord(sharing.page_size, _earlier_routes(request))
        if request.resumed and request.resumed.token_ids:
            _take_over(sample, request.resumed)
        yield sample


def _scope(request_id: int, request: Request, prefix_cache: bool) -> Hashable:
    """Returns what joins the tokens in the prefix key. Only samples of one scope share pages.

    Anything that changes a request's KV, beside its tokens, images and weights, has to be in it.
    """
    scope: Hashable = None
    if not prefix_cache:
        scope = request.siblings or request_id
    if isinstance(request.params.model_args, ModelArgs):
        scope = request.params.model_args.digest, scope
    if request.adapter:
        scope = request.adapter.version, scope
    if request.cache_salt is not None:
        scope = "salt", request.cache_salt, scope
    if request.routes_shape:  # Only a sample that recorded a page's experts can pass them on.
        scope = "routes", scope
    return scope


def _earlier_routes(request: Request) -> np.ndarray:
    """Returns the experts that a resumed sample has recorded, up to its first unknown token."""
    done = request.resumed
    if not (done and done.token_ids) or done.routed_experts is None:
        return np.empty((0, *(request.routes_shape or ())), np.int16)
    is_known = done.routed_experts[:, 0, 0] >= 0
    num_known = len(is_known) if is_known.all() else is_known.argmin()
    return done.routed_experts[:num_known]


def _take_over(sample: Sample, done: Completion) -> None:
    """Gives a resumed sample what it had when it stopped."""
    request = sample.request
    sample.versions = dict(zip(done.version_starts, done.weight_versions, strict=True))
    if sample.logprobs:
        sample.logprobs.chosen += done.logprobs or []
        sample.logprobs.best += done.top_logprobs or []

    top_logprobs = request.params.prompt_logprobs
    if top_logprobs is not None and done.prompt_logprobs is None:
        sample.scoring = Scoring(len(request.prompt_ids) - 1)
        sample.prompt_logprobs = LogprobRecord(top_logprobs)
    elif top_logprobs is not None:
        # The first token's entries are None.
        chosen = cast(list[float], done.prompt_logprobs)[1:]
        best = cast(list[TopLogprobs], done.prompt_top_logprobs or [])[1:]
        has_best = bool(done.prompt_top_logprobs)
        sample.prompt_logprobs = LogprobRecord(has_best, list(chosen), list(best))

    # A stop string did not count within the minimum length, so that part is read by itself.
    min_length = len(request.prompt_ids) + (request.params.min_new_tokens or 0)
    text_of(sample).read(sample.token_ids, min(min_length, len(sample.token_ids)))


def begin_version(samples: Iterable[Sample], version: int) -> None:
    """Has a request's samples go on with new weights. Those not begun score the prompt anew."""
    shared = None
    for sample in samples:
        request = sample.request
        num_made = len(sample.output_ids)
        sample.versions.pop(num_made, None)
        latest = next(reversed(sample.versions.values()), None)
        if latest != version:
            sample.versions[num_made] = version
        if num_made:
            continue
        if sample.routes:  # Its completion will name no earlier version.
            sample.routes = sample.routes.emptied()
        if request.pooling:
            begin_pooling(sample, request.pooling)
        top_logprobs = request.params.prompt_logprobs
        if top_logprobs is not None:
            scoring = Scoring(len(request.prompt_ids) - 1, num_scheduled=request.first_scored - 1)
            shared = shared or (scoring, LogprobRecord(top_logprobs))
            sample.scoring, sample.prompt_logprobs = shared


def begin_pooling(sample: Sample, record: PoolingRecord) -> None:
    """Has a sample pool its prompt from the start."""
    record.total = 0.0
    sample.scoring = Scoring(record.positions.stop, num_scheduled=record.positions.start)


def text_of(sample: Sample) -> OutputText:
    """Returns the detokenizer of a sample's output, which is made when it is first needed."""
    if sample.text is None:
        request = sample.request
        form = request.reply_format if request.constraint else None
        sample.text = OutputText(
            request.tokenizer, request.prompt_ids, request.params, request.stops, form
        )
    return sample.text


def completion_of(
    sample: Sample, reason: FinishReason, stop_token: int | None, error: str | None
) -> Completion:
    """Makes the completion of a sample that has ended."""
    request = sample.request
    output_text = text_of(sample)
    num_shown = len(sample.token_ids)
    if stop_token is not None and not request.params.include_stop_in_text:
        num_shown -= 1
    text = output_text.close(sample.token_ids, num_shown)
    if output_text.stop_string:
        reason = "stop"
    scores = sample.prompt_logprobs
    if scores and not all(map(math.isfinite, scores.chosen)):
        error = BAD_PROMPT_LOGITS
        scores = None
    error = error or _constraint_error(sample, reason, text, stop_token)

    output = sample.output_ids
    logprobs, best = sample.logprobs.last(len(output)) if sample.logprobs else (None, None)
    prompt_logprobs, prompt_best = scores.for_prompt() if scores else (None, None)
    # A version that took over after the last token made nothing. The first one always counts.
    versions = {at: x for at, x in sample.versions.items() if at < len(output) or at == 0}
    first_token = None
    if sample.first_token_at is not None:
        first_token = sample.first_token_at - sample.submitted_at
    routed_experts = None
    if sample.routes:
        routed_experts = sample.routes.result(len(request.prompt_ids) + len(output) - 1)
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
        timing=Timing(first_token=first_token, total=time.perf_counter() - sample.submitted_at),
        routed_experts=routed_experts,
        draw_key=sample.key,
        answer=_answer_in(text, sample, stop_token),
        cached_tokens=min(sample.num_reused, len(request.prompt_ids)),
        sampling=request.portable_params,
        adapter_versions=_adapter_versions(request, len(output)),
        images=request.images,
    )


def _adapter_versions(request: Request, num_made: int) -> dict[int, str | None] | None:
    """Returns the versions that made a sample's tokens, or None if none had a named adapter."""
    version = request.adapter.version if request.adapter else None
    versions: dict[int, str | None] = {0: version}
    done = request.resumed
    if done and done.token_ids:
        start = len(done.token_ids)
        earlier = done.adapter_versions or {0: None}
        versions = {index: x for index, x in earlier.items() if index < start}
        if num_made > start and versions[max(versions)] != version:
            versions[start] = version
    return versions if any(versions.values()) else None


def _answer_in(text: str, sample: Sample, stop_token: int | None) -> str | None:
    """Returns the constrained part of a reply. `text` may have the EOS, which is no part of it."""
    request = sample.request
    constraint = sample.constraint
    if not (request.reply_format and request.reply_format.has_answer):
        return None
    if request.params.include_stop_in_text and request.tokenizer and constraint:
        eos = [token for token in constraint.vocabulary.eos_ids if token == stop_token]
        shown = request.tokenizer.printable(eos, request.params.skip_special_tokens)
        text = text.removesuffix(request.tokenizer.decode(shown))
    parts = request.reply_format.parse(text)
    return None if parts.calls else parts.content


def _constraint_error(sample: Sample, reason: str, text: str, stop_token: int | None) -> str | None:
    """Returns what is wrong with a constrained output. One that stops has to be valid."""
    constraint = sample.constraint
    new_constraint = sample.request.constraint
    if constraint is None or new_constraint is None:
        return None
    if constraint.failure or reason != "stop":
        return constraint.failure
    if stop_token in constraint.vocabulary.eos_ids and not text_of(sample).stop_string:
        return constraint.fault_at_eos(sample.output_ids[:-1])
    return new_constraint().fault_in(text)
