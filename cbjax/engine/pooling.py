"""`Engine.embed` and `Engine.classify`: from prompts to requests, and back to an array."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from cbjax.engine.image_prompts import EncodedPrompt
from cbjax.engine.input_processor import InputProcessor, naming
from cbjax.outputs import Completion
from cbjax.request import PoolingRecord, Request
from cbjax.sampling import SamplingParams
from cbjax.text.prompts import Prompt, split_prompts
from cbjax.utils import checks

PoolingMethod = Literal["last", "mean"]


@dataclasses.dataclass(frozen=True)
class PoolingJob:
    """The requests of one call, each of which ends with a vector of `width` numbers."""

    requests: list[Request]
    width: int

    def results(self, completions: list[Completion]) -> np.ndarray:
        """Returns the vectors, `[prompts, width]`. Raises `RuntimeError` if a prompt has none."""
        vectors = np.empty((len(self.requests), self.width), np.float32)
        for index, (request, done) in enumerate(zip(self.requests, completions, strict=True)):
            if done.finish_reason != "length":
                cause = done.error or "it was cancelled"
                raise RuntimeError(f"prompt {index} has no result: {cause}")
            assert request.pooling is not None
            vectors[index] = request.pooling.mean()
        return vectors


def embedding_job(
    inputs: InputProcessor,
    prompts: Prompt | Iterable[Prompt],
    pooling: PoolingMethod,
    model_args: Mapping[str, Any] | None,
    adapter: str | None,
    add_special_tokens: bool | None = None,
) -> PoolingJob:
    """Makes the requests for prompts' embeddings."""
    checks.one_of("last", "mean")("pooling", pooling)
    maker = _RequestMaker(inputs, model_args, adapter)
    requests = []
    for index, prompt in enumerate(split_prompts(prompts)):
        with naming(f"prompt {index}"):
            ids, images = maker.encode(prompt, add_special_tokens)
            first = 0 if pooling == "mean" else len(ids) - 1
            record = PoolingRecord(range(first, len(ids)))
            requests.append(maker.request(index, EncodedPrompt(ids, images), record))
    return PoolingJob(requests, inputs.checkpoint.config.hidden_size)


def classifying_job(
    inputs: InputProcessor,
    prompts: Prompt | Iterable[Prompt],
    model_args: Mapping[str, Any] | None,
    adapter: str | None,
) -> PoolingJob:
    """Makes the requests for prompts' scores, at the last token of each that is not padding."""
    classifier = inputs.checkpoint.config.classifier
    if classifier is None:
        raise ValueError(
            f"{inputs.checkpoint.name} has no head for labels; "
            "classify needs a ...ForSequenceClassification checkpoint"
        )
    maker = _RequestMaker(inputs, model_args, adapter)
    requests = []
    for index, prompt in enumerate(split_prompts(prompts)):
        with naming(f"prompt {index}"):
            ids, images = maker.encode(prompt)
            # Later tokens change nothing. If all are padding, transformers takes the first.
            while len(ids) > 1 and ids[-1] == classifier.pad_token_id:
                ids.pop()
            record = PoolingRecord(range(len(ids) - 1, len(ids)), classifies=True)
            requests.append(maker.request(index, EncodedPrompt(ids, images), record))
    return PoolingJob(requests, classifier.labels)


class _RequestMaker:
    """Makes requests that only read their prompts."""

    def __init__(
        self, inputs: InputProcessor, model_args: Mapping[str, Any] | None, adapter: str | None
    ) -> None:
        params = SamplingParams(
            max_new_tokens=0, temperature=0, model_args=model_args, adapter=adapter
        )
        params = dataclasses.replace(inputs.with_defaults(params, {}), prompt_logprobs=None)
        self._inputs = inputs
        self._settings = inputs.settings(params)

    def encode(self, prompt: Prompt, add_special_tokens: bool | None = None) -> EncodedPrompt:
        return self._inputs.encode(prompt, self._settings.params, add_special_tokens)

    def request(self, index: int, prompt: EncodedPrompt, record: PoolingRecord) -> Request:
        ids, images = prompt
        return self._inputs.request(
            index, ids, self._settings, shared_seed=False, pooling=record, images=images
        )
