"""`Engine.resume`: from unfinished completions to the requests that go on with them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cbjax.engine.input_processor import InputProcessor, Sampling, Settings, naming
from cbjax.outputs import Completion
from cbjax.request import Request
from cbjax.sampling import SamplingParams, sample_key
from cbjax.utils import checks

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
        self._fields = fields
        self._carried: dict[tuple[int, bool], SamplingParams] = {}
        for place, done in enumerate(self._given):
            if not isinstance(done, Completion):
                raise TypeError(f"resume takes completions, and item {place} is {done!r:.60}")
        if sampling is None:
            each = list(map(self._carried_params, self._given))
        else:
            each = inputs.each_with_defaults(sampling, fields, len(self._given))
        for place, (done, params) in enumerate(zip(self._given, each, strict=True)):
            if done.finish_reason not in UNFINISHED:
                continue
            with naming(f"completion {place}"):
                request = self._request(place, _checked(done), params)
            is_unscored = request.only_scores and done.finish_reason == "cancelled"
            has_room = len(done.prompt_ids) + len(done.token_ids) < request.max_length
            if has_room or (is_unscored and not len(done.token_ids)):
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

    def _carried_params(self, done: Completion) -> SamplingParams:
        """Returns a completion's options under the keywords. An older release's has none."""
        has_top_logprobs = done.top_logprobs is not None
        key = id(done.sampling), has_top_logprobs
        if key not in self._carried:
            params = done.sampling or SamplingParams()
            # A user who edits a completion may set its logprobs to None.
            ranks = params.logprobs if has_top_logprobs else None
            fields = {"max_new_tokens": None, "logprobs": ranks, **self._fields}
            self._carried[key] = self._inputs.with_defaults(params, fields)
        return self._carried[key]

    def _request(self, place: int, done: Completion, params: SamplingParams) -> Request:
        inputs = self._inputs
        inputs.check_vocabulary("token id", done.token_ids)
        settings = self._settings_for(done, params)
        request = inputs.request(place, done.prompt_ids, settings, shared_seed=False)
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
        ranks = _ranks("logprobs", params.logprobs, done.logprobs, done.top_logprobs)
        prompt_ranks = _ranks(
            "prompt_logprobs",
            params.prompt_logprobs,
            done.prompt_logprobs,
            done.prompt_top_logprobs,
        )
        has_the_same = done.logprobs is not None and bool(ranks) == (done.top_logprobs is not None)
        if done.token_ids and ranks is not None and not has_the_same:
            raise ValueError(f"logprobs is {ranks}, but its tokens so far were made with another")
        has_routes = params.return_routed_experts or done.routed_experts is not None
        key = id(params), ranks, prompt_ranks, has_routes
        if key not in self._settings:
            kept = {"logprobs": ranks, "prompt_logprobs": prompt_ranks}
            own = dataclasses.replace(params, n=1, return_routed_experts=has_routes, **kept)  # type: ignore[arg-type]
            self._settings[key] = self._inputs.settings(own)
        return self._settings[key]


def _ranks(name: str, given: int | None, chosen: Any, best: Any) -> int | None:
    """The value of an option for logprobs. A completion does not say how many it ranked."""
    if given is None and best is not None:
        raise ValueError(f"it has top logprobs; pass {name} again")
    return 0 if given is None and chosen is not None else given


def _checked(done: Completion) -> Completion:
    """With plain lists of ids. Its user may have edited it, and its fields have to agree."""
    lists: dict[str, Any] = {
        name: list(checks.several(checks.integer(0))(name, getattr(done, name)))
        for name in ("prompt_ids", "token_ids", "weight_versions", "version_starts")
    }
    routes = None if done.routed_experts is None else np.asarray(done.routed_experts, np.int16)
    key = (
        None
        if done.draw_key is None
        else checks.integer(-(2**63), 2**63 - 1)("draw_key", done.draw_key)
    )
    done = dataclasses.replace(done, **lists, routed_experts=routes, draw_key=key)
    prompt, output = len(done.prompt_ids), len(done.token_ids)
    due = {"logprobs": output, "top_logprobs": output, "version_starts": len(done.weight_versions)}
    if output:  # Otherwise it starts afresh.
        due |= dict.fromkeys(["prompt_logprobs", "prompt_top_logprobs"], prompt)
        due["routed_experts"] = prompt + output - 1
    for name, length in due.items():
        if (found := getattr(done, name)) is not None and len(found) != length:
            raise ValueError(f"its {name} has {len(found)} entries, where {length} are due")
    if max(done.version_starts, default=0) > output:
        raise ValueError(f"its version_starts go past its {output} tokens")
    return done
