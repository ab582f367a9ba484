"""`generate`: from a model's name to completions, in one call."""

from collections.abc import Iterable
from typing import Any

from cbjax import startup
from cbjax.config import EngineConfig
from cbjax.engine import Engine
from cbjax.intake import Sampling
from cbjax.outputs import Completion
from cbjax.text.prompts import Prompt, split_prompts


def generate(
    model: startup.Model,
    prompts: Prompt | Iterable[Prompt],
    sampling: Sampling = None,
    *,
    config: EngineConfig | None = None,
    progress: bool | None = None,
    **sampling_fields: Any,
) -> list[Completion]:
    """Loads a model, runs `Engine.generate`, and frees the device again.

    For several calls keep an `Engine`, which loads and compiles only once.
    """
    # A bad prompt or option should not cost the user a download and a load.
    setup = startup.prepare(model, config)
    requests = setup.intake.requests(split_prompts(prompts), sampling, sampling_fields)
    with Engine(setup.loaded or setup.checkpoint, config) as engine:
        prompt_ids = [request.prompt_ids for request in requests]
        return engine.generate(prompt_ids, sampling, progress=progress, **sampling_fields)
