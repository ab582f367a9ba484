"""`Engine.resume`: from unfinished completions to the requests that go on with them."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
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
        for place, done in enumerate(self._given):
            if not isinstance(done, Completion):
                raise TypeError(f"resume takes completions, and item {place} is {done!r:.60}")
        self._inputs = inputs
        self._fields = fields
        # The completions of one call share their options, which are so checked only once.
        self._carried: dict[Hashable, SamplingParams] = {}
        self._settings: dict[Hashable, Settings] = {}
        if sampling is None:
            all_params = [self._carried_params(done) for done in self._given]
        else:
            all_params = inputs.each_with_defaults(sampling, fields, len(self._given))

        self.requests: list[Request] = []
        for place, (done, params) in enumerate(zip(self._given, all_params, strict=True)):
            if done.finish_reason not in UNFINISHED:
                continue
            with naming(f"completion {place}"):
                request = self._request(place, _checked(done), params)
            if _has_work_left(done, request):
                self.requests.append(request)
            else:
                self._given[place] = dataclasses.replace(done, finish_reason="length")

    def results(self, completions: list[Completion]) -> list[Completion]:
        """Returns all that were given, in order, with the new completions in their places."""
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
            if isinstance(params, Mapping):  # The completion was stored through `asdict`.
                params = SamplingParams(**params)
            # A user who edits a completion may set its logprobs to None.
            logprobs = params.logprobs if has_top_logprobs else None
            fields = {"max_new_tokens": None, "logprobs": logprobs, **self._fields}
            self._carried[key] = self._inputs.with_defaults(params, fields)
        return self._carried[key]

    def _request(self, place: int, done: Completion, params: SamplingParams) -> Request:
        inputs = self._inputs
        inputs.check_vocabulary("token id", done.token_ids)
        settings = self._settings_for(done, params)
        images = tuple(done.images)
        inputs.image_prompts.check_placed(done.prompt_ids, images)
        request = inputs.request(place, done.prompt_ids, settings, shared_seed=False, images=images)
        routes = done.routed_experts
        if routes is not None and routes.shape[1:] != request.routes_shape:
            raise ValueError("its routed_experts are those of another model")
        key = done.draw_key
        if key is None:  # An earlier release made it.
            seed = inputs.seeds.getrandbits(64) if params.seed is None else int(params.seed)
            key = sample_key(seed, done.prompt_index, done.sample_index)
        return dataclasses.replace(request, keys={done.sample_index: key}, resumed=done)

    def _settings_for(self, done: Completion, params: SamplingParams) -> Settings:
        """Returns a sample's settings. Its logprobs and routed experts go on, even unasked."""
        logprobs = _logprobs_option("logprobs", params.logprobs, done.logprobs, done.top_logprobs)
        prompt_logprobs = _logprobs_option(
            "prompt_logprobs",
            params.prompt_logprobs,
            done.prompt_logprobs,
            done.prompt_top_logprobs,
        )
        has_top_logprobs = done.top_logprobs is not None
        has_the_same = done.logprobs is not None and bool(logprobs) == has_top_logprobs
        if done.token_ids and logprobs is not None and not has_the_same:
            raise ValueError(
                f"logprobs is {logprobs}, but its tokens so far were made with another"
            )
        has_routes = params.return_routed_experts or done.routed_experts is not None
        key = id(params), logprobs, prompt_logprobs, has_routes
        if key not in self._settings:
            for_one_sample = dataclasses.replace(
                params,
                n=1,
                logprobs=logprobs,
                prompt_logprobs=prompt_logprobs,
                return_routed_experts=has_routes,
            )
            self._settings[key] = self._inputs.settings(for_one_sample)
        return self._settings[key]


def _has_work_left(done: Completion, request: Request) -> bool:
    has_room = len(done.prompt_ids) + len(done.token_ids) < request.max_length
    is_unscored = request.only_scores and done.finish_reason == "cancelled"
    return has_room or (is_unscored and len(done.token_ids) == 0)


def _logprobs_option(name: str, given: int | None, chosen: object, best: object) -> int | None:
    """Returns the value of an option for logprobs. Top logprobs do not say how many were asked."""
    if given is not None:
        return given
    if best is not None:
        raise ValueError(f"it has top logprobs; pass {name} again")
    return None if chosen is None else 0


def _checked(done: Completion) -> Completion:
    """Checks a completion, which a user may have edited, and returns it with plain lists."""
    plain: dict[str, Any] = {
        name: list(checks.several(checks.integer(0))(name, getattr(done, name)))
        for name in ("prompt_ids", "token_ids", "weight_versions", "version_starts")
    }
    if done.routed_experts is not None:
        plain["routed_experts"] = np.asarray(done.routed_experts, np.int16)
    if done.draw_key is not None:
        plain["draw_key"] = checks.integer(-(2**63), 2**63 - 1)("draw_key", done.draw_key)
    done = dataclasses.replace(done, **plain)

    prompt = len(done.prompt_ids)
    output = len(done.token_ids)
    due = {"logprobs": output, "top_logprobs": output, "version_starts": len(done.weight_versions)}
    if output:  # Otherwise it starts afresh.
        due["prompt_logprobs"] = prompt
        due["prompt_top_logprobs"] = prompt
        due["routed_experts"] = prompt + output - 1
    for name, length in due.items():
        found = getattr(done, name)
        if found is not None and len(found) != length:
            raise ValueError(f"its {name} has {len(found)} entries, where {length} are due")
    if max(done.version_starts, default=0) > output:
        raise ValueError(f"its version_starts go past its {output} tokens")
    return done
