"""`Engine.score`: from pairs of a context and a continuation to requests, and back to scores."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable
from typing import Any

from cbjax.engine.input_processor import InputProcessor, naming
from cbjax.outputs import Completion, Score
from cbjax.request import Request
from cbjax.sampling import SamplingParams
from cbjax.text.chats import chat_text
from cbjax.text.prompts import Prompt, encode_prompt
from cbjax.utils.checks import plain


def scoring_requests(
    inputs: InputProcessor, contexts: Iterable[Prompt], continuations: Iterable[Prompt]
) -> list[Request]:
    """Each scores only its continuation, so that cached pages can stand for its context."""
    if isinstance(contexts, str) or isinstance(continuations, str):
        raise TypeError("score takes two lists, with an item for each pair")
    contexts, continuations = list(plain(contexts)), list(plain(continuations))
    if len(contexts) != len(continuations):
        raise ValueError(
            f"there are {len(contexts)} contexts for {len(continuations)} continuations; "
            "repeat a context for each of its own"
        )
    params = SamplingParams(max_new_tokens=0, prompt_logprobs=1, temperature=0)
    settings, siblings, requests = inputs.settings(inputs.with_defaults(params, {})), object(), []
    for index, pair in enumerate(zip(contexts, continuations, strict=True)):
        with naming(f"pair {index}"):
            context, continuation = _encode(inputs, *pair)
            if not (context and continuation):
                empty = "continuation" if context else "context"
                raise ValueError(f"its {empty} is empty; give it at least one token")
            request = inputs.request(index, context + continuation, settings, shared_seed=False)
        requests.append(dataclasses.replace(request, first_scored=len(context), siblings=siblings))
    return requests


def scores_of(requests: list[Request], completions: list[Completion]) -> list[Score]:
    scores = []
    for index, (request, done) in enumerate(zip(requests, completions, strict=True)):
        if done.finish_reason != "length":
            raise RuntimeError(f"pair {index} has no score: {done.error or 'it was cancelled'}")
        # The first entry stands for the context, and is None.
        logprobs: Any = (done.prompt_logprobs or [])[1:]
        best: Any = (done.prompt_top_logprobs or [])[1:]
        is_greedy = all(x >= max(top.values()) for x, top in zip(logprobs, best, strict=True))
        scores.append(Score(request.prompt_ids[request.first_scored :], logprobs, is_greedy))
    return scores


def _encode(inputs: InputProcessor, context: Any, continuation: Any) -> tuple[list[int], list[int]]:
    """Two texts are tokenized as one. A token that spans both belongs to the continuation."""
    tokenizer, limit = inputs.tokenizer, inputs.max_len
    context_ids = encode_prompt(context, tokenizer, {}, limit)
    if not isinstance(continuation, str):
        if isinstance(continuation, list) and any(isinstance(x, dict) for x in continuation):
            raise ValueError("its continuation must be a string or token ids")
        return context_ids, encode_prompt(continuation, tokenizer, {}, limit)
    if not encode_prompt(continuation, tokenizer, {}, limit) or tokenizer is None:
        return context_ids, []
    if isinstance(context, str):
        context_ids = context_ids or tokenizer.encode("", add_special_tokens=True)
        whole = tokenizer.encode(context + continuation, add_special_tokens=True)
    elif context_ids and isinstance(plain(context)[0], dict):
        text = chat_text(context, tokenizer, {})
        whole = tokenizer.encode(text + continuation, add_special_tokens=False)
    else:
        whole = []
    shared = sum(itertools.takewhile(bool, map(operator.eq, context_ids, whole)))
    if not 0 < shared < len(whole):
        return context_ids, tokenizer.encode(continuation, add_special_tokens=False)
    return whole[:shared], whole[shared:]
