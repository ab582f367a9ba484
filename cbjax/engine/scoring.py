"""`Engine.score`: from pairs of a context and a continuation to requests, and back to scores."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, cast

from cbjax.engine.input_processor import InputProcessor, naming
from cbjax.outputs import Completion, Score, TopLogprobs
from cbjax.request import Request
from cbjax.sampling import SamplingParams
from cbjax.text.chats import render_chat
from cbjax.text.prompts import Prompt, encode_prompt
from cbjax.text.tokenizer import Tokenizer
from cbjax.utils.checks import plain


def scoring_requests(
    inputs: InputProcessor,
    contexts: Iterable[Prompt],
    continuations: Iterable[Prompt],
    model_args: Mapping[str, Any] | None,
    adapter: str | None,
) -> list[Request]:
    """Makes a request of each pair. The context is not scored, so it may be cached."""
    if isinstance(contexts, str) or isinstance(continuations, str):
        raise TypeError("score takes two lists, with an item for each pair")
    contexts = list(plain(contexts))
    continuations = list(plain(continuations))
    if len(contexts) != len(continuations):
        raise ValueError(
            f"there are {len(contexts)} contexts for {len(continuations)} continuations; "
            "repeat a context for each of its own"
        )
    params = SamplingParams(
        max_new_tokens=0, prompt_logprobs=1, temperature=0, model_args=model_args, adapter=adapter
    )
    settings = inputs.settings(inputs.with_defaults(params, {}))
    siblings = object()
    requests = []
    for index, pair in enumerate(zip(contexts, continuations, strict=True)):
        with naming(f"pair {index}"):
            sources = inputs.image_prompts.sources_in(pair[0])
            context, continuation = _encode(inputs, *pair)
            context, images = inputs.image_prompts.expanded(context, sources)
            if not (context and continuation):
                empty = "continuation" if context else "context"
                raise ValueError(f"its {empty} is empty; give it at least one token")
            request = inputs.request(
                index, context + continuation, settings, shared_seed=False, images=images
            )
        requests.append(dataclasses.replace(request, first_scored=len(context), siblings=siblings))
    return requests


def scores_of(requests: list[Request], completions: list[Completion]) -> list[Score]:
    """Makes the score of each pair from its completion."""
    scores = []
    for index, (request, done) in enumerate(zip(requests, completions, strict=True)):
        if done.finish_reason != "length":
            raise RuntimeError(f"pair {index} has no score: {done.error or 'it was cancelled'}")
        # The first entry is the context's, and is None.
        logprobs = cast(list[float], done.prompt_logprobs)[1:]
        best = cast(list[TopLogprobs], done.prompt_top_logprobs)[1:]
        is_greedy = all(x >= max(top.values()) for x, top in zip(logprobs, best, strict=True))
        scores.append(Score(request.prompt_ids[request.first_scored :], logprobs, is_greedy))
    return scores


def _encode(
    inputs: InputProcessor, context: Prompt, continuation: Prompt
) -> tuple[list[int], list[int]]:
    """Tokenizes a pair. Two texts are tokenized as one, and a token that spans both is scored."""
    tokenizer = inputs.tokenizer
    if isinstance(continuation, list) and any(isinstance(x, dict) for x in continuation):
        raise ValueError("its continuation must be a string or token ids")
    # A tokenizer may append an EOS, which belongs neither between the two nor behind them.
    context_ids = encode_prompt(context, tokenizer, {}, inputs.max_len, add_special_tokens=False)
    continuation_ids = encode_prompt(
        continuation, tokenizer, {}, inputs.max_len, add_special_tokens=False
    )
    if tokenizer is None:
        return context_ids, continuation_ids
    bos = tokenizer.added_around[0] if isinstance(context, str) else []
    if not (isinstance(continuation, str) and continuation_ids):
        return bos + context_ids, continuation_ids

    text = _text_of(context, context_ids, tokenizer)
    if text is not None:
        whole = bos + tokenizer.encode(text + continuation, add_special_tokens=False)
        shared = _common_prefix_length(bos + context_ids, whole)
        if 0 < shared < len(whole):
            return whole[:shared], whole[shared:]
    return bos + context_ids, tokenizer.encode_continuation(continuation)


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


def _text_of(context: Prompt, context_ids: list[int], tokenizer: Tokenizer) -> str | None:
    """Returns the text that gives a context's tokens. Ids, and a sanitized chat, have none."""
    if isinstance(context, str):
        return context
    if not (context_ids and isinstance(plain(context)[0], Mapping)):
        return None
    text = render_chat(cast(Any, context), tokenizer, {}).text
    return text if tokenizer.encode(text, add_special_tokens=False) == context_ids else None
