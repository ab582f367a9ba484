"""`generate`: from a model's name to completions, in one call."""

from collections.abc import Iterable
from typing import Any

from cbjax import startup
from cbjax.config import EngineConfig
from cbjax.engine import Engine
from cbjax.intake import Intake, Sampling
from cbjax.models.decoder import Decoder
from cbjax.outputs import Completion
from cbjax.resolve import MODEL_LENGTH_LIMIT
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
    checkpoint = startup.describe(model)
    # A bad prompt or option should not cost the user a download and a load.
    intake = Intake(
        checkpoint, checkpoint.tokenizer, checkpoint.config.max_positions, MODEL_LENGTH_LIMIT
    )
    requests = intake.requests(split_prompts(prompts), sampling, sampling_fields)
    source = model if isinstance(model, Decoder) else checkpoint
    with Engine(source, config) as engine:
        prompt_ids = [request.prompt_ids for request in requests]
        return engine.generate(prompt_ids, sampling, progress=progress, **sampling_fields)
