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
    """Calls a processor, and passes `rows` if the processor has a fourth parameter for that.

    A fourth parameter with a default may be a setting, so it gets `rows` only under that name.
    """
    if _takes_rows(process):
        return process(logits, token_ids, lengths, rows)
    return process(logits, token_ids, lengths)


def _takes_rows(process: LogitsProcessor) -> bool:
    parameters = list(inspect.signature(process).parameters.values())
    if len(parameters) < 4:
        return False
    fourth = parameters[3]
    is_positional = fourth.kind in (fourth.POSITIONAL_ONLY, fourth.POSITIONAL_OR_KEYWORD)
    is_required = fourth.default is fourth.empty
    return is_positional and (is_required or fourth.name == "rows")


def check_processors(config: EngineConfig, vocab_size: int) -> None:
    """Traces each processor, since one that failed in a step would take the engine down."""
    logits = jax.ShapeDtypeStruct((8, vocab_size), jnp.float32)
    token_ids = jax.ShapeDtypeStruct((8, config.max_model_len or 256), jnp.int32)
    lengths = jax.ShapeDtypeStruct((8,), jnp.int32)
    number = jax.ShapeDtypeStruct((8,), jnp.float32)
    rows = ProcessorRows(lengths, dict.fromkeys(config.processor_args or (), number))  # type: ignore[arg-type]
    for index, process in enumerate(config.logits_processors):
        try:
            call = functools.partial(call_processor, process)
            result = jax.eval_shape(call, logits, token_ids, lengths, rows)
        except Exception as error:
            hint = "; is that in processor_args?" if isinstance(error, KeyError) else ""
            raise ValueError(
                f"logits_processors[{index}] fails under jit: {error}{hint}"
            ) from error
        returned = jax.tree.map(lambda x: (x.shape, x.dtype), result)
        if returned != (logits.shape, logits.dtype):
            raise ValueError(f"logits_processors[{index}] must return {logits}, not {result}")
