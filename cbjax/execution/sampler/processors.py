"""Calls users' logits processors, and checks them before any step does."""

import functools
import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from cbjax.config import EngineConfig, LogitsProcessor


class ProcessorRows(NamedTuple):
    """What a logits processor can know of each row's request."""

    prompt_lengths: Int[Array, "rows"]
    args: dict[str, Float[Array, "rows"]]


def call_processor(
    process: LogitsProcessor, logits: Array, token_ids: Array, lengths: Array, rows: ProcessorRows
) -> Array:
    """A fourth parameter with a default gets `rows` only under that name. It may be a setting."""
    parameters = list(inspect.signature(process).parameters.values())
    fourth = parameters[3] if len(parameters) > 3 else None
    if fourth is None or fourth.kind not in (fourth.POSITIONAL_ONLY, fourth.POSITIONAL_OR_KEYWORD):
        return process(logits, token_ids, lengths)
    takes_rows = fourth.name == "rows" or fourth.default is fourth.empty
    return process(logits, token_ids, lengths, *[rows] * takes_rows)


def check_processors(config: EngineConfig, vocab_size: int) -> None:
    """One that failed in a step would take the engine with it."""
    logits = jax.ShapeDtypeStruct((8, vocab_size), jnp.float32)
    token_ids = jax.ShapeDtypeStruct((8, config.max_model_len or 256), jnp.int32)
    lengths, number = (jax.ShapeDtypeStruct((8,), x) for x in (jnp.int32, jnp.float32))
    rows = ProcessorRows(lengths, dict.fromkeys(config.processor_args or (), number))  # type: ignore[arg-type]
    for index, process in enumerate(config.logits_processors):
        try:
            call = functools.partial(call_processor, process)
            result = jax.eval_shape(call, logits, token_ids, lengths, rows)
        except Exception as error:
            hint = "; is that in processor_args?" * isinstance(error, KeyError)
            raise ValueError(
                f"logits_processors[{index}] fails under jit: {error}{hint}"
            ) from error
        if jax.tree.map(lambda x: (x.shape, x.dtype), result) != (logits.shape, logits.dtype):
            raise ValueError(f"logits_processors[{index}] must return {logits}, not {result}")
