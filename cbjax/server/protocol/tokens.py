"""The bodies of vLLM's routes that take or give token ids."""

from typing import Annotated, ClassVar

from pydantic import Field, StrictInt, StrictStr

from cbjax.server.protocol.chat import ChatBody
from cbjax.server.protocol.common import (
    MAX_N,
    UNUSED_FIELDS,
    VLLM_DEFAULTS,
    ChoicesBody,
    EngineBody,
    ListOf,
    ModelBody,
    Ranks,
    SamplingFields,
    StreamOptions,
    StructuredOutputs,
)

MAX_TOKENIZED = 2**22  # The characters of a text to tokenize, and the tokens to detokenize.


class GenerateParams(SamplingFields):
    """The `sampling_params` of a request to `/inference/v1/generate`."""

    # It only cuts the routed experts of an answer, and no answer has any.
    ignored = ("routed_experts_prompt_start",)
    neutral: ClassVar = {name: VLLM_DEFAULTS[name] for name in VLLM_DEFAULTS.keys() - set(ignored)}

    n: Annotated[StrictInt, Field(ge=1, le=MAX_N)] = 1
    max_tokens: Annotated[StrictInt, Field(ge=0)] | None = None
    logprobs: Ranks | None = None
    prompt_logprobs: Ranks | None = None
    structured_outputs: StructuredOutputs | None = None


class GenerateBody(EngineBody):
    """The body of a request to `/inference/v1/generate`."""

    ignored = UNUSED_FIELDS
    neutral: ClassVar = {"priority": 0}

    token_ids: ListOf[StrictInt]
    sampling_params: GenerateParams = Field(default_factory=GenerateParams)
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False

    def flattened(self) -> ChoicesBody:
        """Returns the request with its sampling fields on top, as the other routes have them."""
        return ChoicesBody.model_construct(**dict(self.sampling_params) | dict(self))


class TokenizeTextBody(ModelBody):
    """The body of a request to `/tokenize` that has a `prompt`."""

    prompt: StrictStr
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ChatBody):
    """The body of a request to `/tokenize` that has `messages`."""

    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    """The body of a request to `/detokenize`."""

    tokens: Annotated[ListOf[StrictInt], Field(max_length=MAX_TOKENIZED)]
