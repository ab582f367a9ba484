"""The body of a request to `/v1/completions`."""

from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from cbjax.server.protocol.common import VLLM_DEFAULTS, ChoicesBody, Ranks, unsupported
from cbjax.text.prompts import Prompt, split_prompts

DEFAULT_MAX_TOKENS = 16  # OpenAI's.


def _as_ranks(logprobs: Any) -> Any:
    """Clients that share their settings with a chat's send a flag."""
    return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs


def as_prompts(value: Any) -> list[Prompt]:
    """Returns the prompts of a field that has a string, token ids, or a list of either."""
    prompts = split_prompts(value)
    for prompt in prompts or [None]:
        is_ids = isinstance(prompt, list) and not any(isinstance(x, dict) for x in prompt[:1])
        if not is_ids and not isinstance(prompt, str):
            raise ValueError("must be a string, token ids, or a list of either")
    return prompts


class CompletionBody(ChoicesBody):
    """The body of a request to `/v1/completions`."""

    neutral: ClassVar = VLLM_DEFAULTS | {"suffix": ""}

    prompt: Annotated[Any, AfterValidator(as_prompts)]
    max_tokens: Annotated[StrictInt, Field(ge=0)] | None = None
    logprobs: Annotated[Ranks | None, BeforeValidator(_as_ranks)] = None
    add_special_tokens: bool = True
    echo: bool = False
    best_of: StrictInt | None = None

    @classmethod
    def parse(cls, content: Any) -> Self:
        """Here alone a null differs from no value: for `max_tokens`, it means no limit."""
        defaults = {"max_tokens": DEFAULT_MAX_TOKENS}
        return super().parse(defaults | content if isinstance(content, dict) else content)

    @pydantic.model_validator(mode="after")
    def _keeps_all_its_samples(self) -> Self:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of")
        return self
