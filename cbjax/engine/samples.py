"""A sample's beginning and its end: from a request to samples, and from each to its completion."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from cbjax.outputs import Completion, FinishReason, Timing
from cbjax.request import LogprobRecord, Request, Sample
from cbjax.scheduling.routes import RouteRecord
from cbjax.scheduling.sequence import Scoring
from cbjax.text.output_text import OutputText

BAD_PROMPT_LOGITS = "the prompt could not be scored: its logits were NaN or infinite"


class Sharing(NamedTuple):
    """How an engine's samples share pages."""

    prefix_cache: bool
    page_size: int


def new_samples(
    request_id: int, request: Request, sharing: Sharing, now: float
) -> Iterator[Sample]:
    ids, max_length, ranks = request.prompt_ids, request.max_length, request.params.logprobs
    if request.only_scores:  # It samples in its last token's place, and drops the result.
        ids = ids[:-1] or ids
        max_length = len(ids) + 1
    elif request.resumed:
        ids = ids + request.resumed.token_ids
    scope: Any = None if sharing.prefix_cache else request.siblings or request_id
    if request.routes_shape:  # Only a sample that recorded a page's experts can pass them on.
        scope = "routes", scope
    for index in request.keys:
        sample = Sample(
            token_ids=ids,
            max_length=max_length,
            scope=scope,
            request=request,
            request_id=request_id,
            index=index,
            submitted_at=now,
            logprobs=None if ranks is None else LogprobRecord(ranks),
        )
        if request.routes_shape:
            sample.routes = RouteRecord(sharing.page_size, _earlier_routes(request))
        if request.resumed and request.resumed.token_ids:
            _take_over(sample, request.resumed)
        yield sample


def _earlier_routes(request: Request) -> np.ndarray:
    done = request.resumed
    if done and done.token_ids and done.routed_experts is not None:
        known = done.routed_experts[:, 0, 0] >= 0
        return done.routed_experts[: len(known) if known.all() else known.argmin()]
    return np.empty((0, *(request.routes_shape or ())), np.int16)


def _take_over(sample: Sample, done: Completion) -> None:
    """Gives a resumed sample what it had when it stopped."""
    request, ranks = sample.request, sample.request.params.prompt_logprobs
    sample.versions = dict(zip(done.version_starts, done.weight_versions, strict=True))
    if sample.logprobs:
        sample.logprobs.chosen += done.logprobs or []
        sample.logprobs.best += done.top_logprobs or []
    if ranks is not None and done.prompt_logprobs is None:
        sample.scoring = Scoring(len(request.prompt_ids) - 1)
        sample.prompt_logprobs = LogprobRecord(ranks)
    elif ranks is not None:
        earlier: Any = done.prompt_logprobs, done.prompt_top_logprobs or []
        sample.prompt_logprobs = LogprobRecord(
            bool(earlier[1]), [*earlier[0][1:]], [*earlier[1][1:]]
        )
    # A stop string did not count within the minimum length, so that part is read by itself.
    unarmed = len(request.prompt_ids) + (request.params.min_new_tokens or 0)
    text_of(sample).read(sample.token_ids, min(unarmed, len(sample.token_ids)))


def begin_version(samples: Iterable[Sample], version: int) -> None:
    """Has a request's samples go on with new weights, which score the prompt for any not begun."""
    shared = None
    for sample in samples:
        made, request = len(sample.output_ids), sample.request
        sample.versions.pop(made, None)
        if version not in [*sample.versions.values()][-1:]:
            sample.versions[made] = version
        if sample.routes and not made:  # Its completion will name no earlier version.
            sample.routes = sample.routes.emptied()
        if not made and (k := request.params.prompt_logprobs) is not None:
            scoring = Scoring(len(request.prompt_ids) - 1, num_scheduled=request.first_scored - 1)
            shared = shared or (scoring, LogprobRecord(k))
            sample.scoring, sample.prompt_logprobs = shared


def text_of(sample: Sample) -> OutputText:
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
    request, output_text = sample.request, text_of(sample)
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
    start, first, routes = sample.submitted_at, sample.first_token_at, sample.routes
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
        routed_experts=routes.result(len(request.prompt_ids) + len(output) - 1) if routes else None,
        draw_key=sample.key,
        answer=_answer_in(text, sample, stop_token),
        cached_tokens=min(sample.num_reused, len(request.prompt_ids)),
        sampling=request.portable_params,
    )


def _answer_in(text: str, sample: Sample, stop_token: int | None) -> str | None:
    """`text` may have the EOS, which is no part of a valid answer."""
    request, constraint = sample.request, sample.constraint
    if not (request.reply_format and request.reply_format.has_answer):
        return None
    if request.params.include_stop_in_text and request.tokenizer and constraint:
        eos = [token for token in constraint.vocabulary.eos_ids if token == stop_token]
        shown = request.tokenizer.printable(eos, request.params.skip_special_tokens)
        text = text.removesuffix(request.tokenizer.decode(shown))
    parts = request.reply_format.parse(text)
    return None if parts.calls else parts.content


def _constraint_error(sample: Sample, reason: str, text: str, stop_token: int | None) -> str | None:
    """An output ends with "stop" only if its text is valid."""
    constraint, new_constraint = sample.constraint, sample.request.constraint
    if constraint is None or new_constraint is None:
        return None
    if constraint.failure or reason != "stop":
        return constraint.failure
    if stop_token in constraint.vocabulary.eos_ids and not text_of(sample).stop_string:
        return constraint.fault_at_eos(sample.output_ids[:-1])
    return new_constraint().fault_in(text)
