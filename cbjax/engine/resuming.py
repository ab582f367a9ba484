"""`Engine.resume`: from unfinished completions to the requests that go on with them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from cbjax.engine.input_processor import InputProcessor, Sampling, Settings, naming
from cbjax.outputs import Completion
from cbjax.request import Request
from cbjax.sampling import SamplingParams, sample_key

UNFINISHED = "cancelled", "length"


class Resumption:
    """The requests for those of some completions that can go on.

    Each request's `prompt_index` is its completion's place in the list.
    """

    def __init__(
        self,
        inputs: InputProcessor,
        completions: Completion | Iterable[Completion],
        sampling: Sampling,
        fields: Mapping[str, Any],
    ) -> None:
        self._given = [completions] if isinstance(completions, Completion) else list(completions)
        self._inputs = inputs
        self._settings: dict[Any, Settings] = {}
        self.requests: list[Request] = []
        each = inputs.each_with_defaults(sampling, fields, len(self._given))
        for place, (done, params) in enumerate(zip(self._given, each, strict=True)):
            if not isinstance(done, Completion):
                raise TypeError(f"resume takes completions, and item {place} is {done!r:.60}")
            if done.finish_reason not in UNFINISHED:
                continue
            with naming(f"completion {place}"):
                request = self._request(place, done, params)
            if len(done.prompt_ids) + len(done.token_ids) < request.max_length:
                self.requests.append(request)
            else:
                self._given[place] = dataclasses.replace(done, finish_reason="length")

    def results(self, completions: list[Completion]) -> list[Completion]:
        """All that were given, in their order, with the requests' completions in their places."""
        results = self._given.copy()
        for new in completions:
            old = results[new.prompt_index]
            results[new.prompt_index] = dataclasses.replace(new, prompt_index=old.prompt_index)
        return results

    def _request(self, place: int, done: Completion, params: SamplingParams) -> Request:
        inputs = self._inputs
        inputs.check_vocabulary("token id", done.token_ids)
        settings = self._settings_for(done, params)
        request = inputs.request(place, list(done.prompt_ids), settings, shared_seed=False)
        if (
            done.routed_experts is not None
            and done.routed_experts.shape[1:] != request.routes_shape
        ):
            raise ValueError("its routed_experts are those of another model")
        key = done.draw_key
        if key is None:  # An earlier release made it.
            seed: Any = inputs.seeds.getrandbits(64) if params.seed is None else params.seed
            key = sample_key(seed, done.prompt_index, done.sample_index)
        return dataclasses.replace(request, keys={done.sample_index: key}, resumed=done)

    def _settings_for(self, done: Completion, params: SamplingParams) -> Settings:
        """Logprobs and routed experts that a completion has go on, even if nobody asks again."""
        ranks, prompt_ranks = params.logprobs, params.prompt_logprobs
        if done.token_ids and ranks is not None:
            if done.logprobs is None or bool(ranks) != (done.top_logprobs is not None):
                raise ValueError(
                    f"logprobs is {ranks}, but its tokens so far were made with another"
                )
        elif ranks is None and done.logprobs is not None:
            ranks = max(map(len, done.top_logprobs or []), default=0)
        if prompt_ranks is None and done.prompt_logprobs is not None:
            prompt_ranks = max((len(x or ()) for x in done.prompt_top_logprobs or []), default=0)
        has_routes = params.return_routed_experts or done.routed_experts is not None
        key = id(params), ranks, prompt_ranks, has_routes
        if key not in self._settings:
            kept = {"logprobs": ranks, "prompt_logprobs": prompt_ranks}
            own = dataclasses.replace(params, n=1, return_routed_experts=has_routes, **kept)  # type: ignore[arg-type]
            self._settings[key] = self._inputs.settings(own)
        return self._settings[key]
