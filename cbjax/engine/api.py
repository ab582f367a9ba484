"""`generate`: from a model's name to completions, in one call."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from cbjax.config import EngineConfig
from cbjax.engine import startup
from cbjax.engine.engine import run_once
from cbjax.engine.input_processor import Sampling
from cbjax.outputs import Completion
from cbjax.planning.plan import WorkloadBounds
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
    """Builds an engine sized for these prompts, runs them, and frees the device again.

    For several calls keep an `Engine`, which loads and compiles only once.
    """
    # A bad prompt or option should not cost the user a download and a load.
    setup = startup.prepare(model, config)
    requests = setup.input_processor().requests(split_prompts(prompts), sampling, sampling_fields)
    if not requests:
        return []
    each = list(map(WorkloadBounds.of, requests))
    setup = dataclasses.replace(setup, workload=sum(each[1:], each[0]))
    setup.input_processor(setup.forecast()).fitted(requests)
    return run_once(setup, requests, progress)
