"""A flag for each field of `SamplingParams` and `EngineConfig`: its name, with dashes."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

from cbjax.config import EngineConfig
from cbjax.sampling import SamplingParams

T = TypeVar("T")


class Flag(NamedTuple):
    kind: Any
    help: str
    parse: Callable[[Any], Any] = lambda value: value


def _json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object")
    return value


def _logit_bias(text: str) -> dict[int, float]:
    return {int(token): bias for token, bias in _json_object(text).items()}


FLAGS = {
    "max_new_tokens": Flag(int, "Without it, output runs to its EOS or to --max-model-len."),
    "min_new_tokens": Flag(int, "Nothing stops the output before this many tokens."),
    "temperature": Flag(float, "0 is greedy."),
    "top_k": Flag(int, "Keep the k likeliest tokens; 0 and -1 are off."),
    "top_p": Flag(float, "Keep the fewest likeliest tokens whose probability adds up to this."),
    "min_p": Flag(float, "Drop tokens below this share of the likeliest one's probability."),
    "repetition_penalty": Flag(float, "For tokens in the prompt or the output; 1 is off."),
    "presence_penalty": Flag(float, "For tokens in the output; 0 is off."),
    "frequency_penalty": Flag(float, "For each occurrence in the output; 0 is off."),
    "logit_bias": Flag(str, "JSON from token id to bias, such as '{\"42\": -5}'.", _logit_bias),
    "n": Flag(int, "Samples per prompt."),
    "seed": Flag(int, "Without it, each run differs."),
    "stop": Flag(list[str], "A string that ends the output. Repeatable."),
    "stop_token_ids": Flag(list[int], "A token that ends the output. Repeatable."),
    "ignore_eos": Flag(bool, "Go on past the checkpoint's EOS ids."),
    "include_stop_in_text": Flag(bool, "Print the stop string or token too."),
    "skip_special_tokens": Flag(bool, "Leave special tokens out of the text, as by default."),
    "chat_template_kwargs": Flag(
        str, "JSON, such as '{\"enable_thinking\": false}'.", _json_object
    ),
    "dtype": Flag(str, "bfloat16 (the default on a GPU), float16 or float32 (on a CPU)."),
    "page_size": Flag(int, "Tokens per page of the KV pool."),
    "max_model_len": Flag(int, "The longest prompt plus output."),
    "max_batch_tokens": Flag(int, "Tokens per step."),
    "max_batch_requests": Flag(int, "Samples that run at once."),
    "max_memory_percent": Flag(float, "The share of free memory to take; 0.9 by default."),
    "kv_cache_bytes": Flag(int, "The size of the KV pool."),
    "attention": Flag(str, "auto, mosaic or xla."),
    "decode_fast_path": Flag(bool, "Give batches of decodes their own program, as by default."),
    "token_buckets": Flag(list[int], "A token count that steps are padded to. Repeatable."),
    "compiler_options": Flag(str, "XLA options, as JSON.", _json_object),
    "mixed_batches": Flag(bool, "Let prompt chunks and decodes share a step, as by default."),
    "async_batching": Flag(bool, "Overlap host and device, as by default on a GPU."),
    "scheduler": Flag(str, "fifo or prefill_first."),
}


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the flags in place of the command's `**flags`."""
    *parameters, _ = inspect.signature(command).parameters.values()
    for panel, options in ("Sampling", SamplingParams), ("Engine", EngineConfig):
        for field in dataclasses.fields(options):
            flag = FLAGS[field.name]
            option = typer.Option(help=flag.help, rich_help_panel=panel, show_default=False)
            annotation = Annotated[flag.kind | None, option]  # type: ignore[name-defined]
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(
                inspect.Parameter(field.name, kind, default=None, annotation=annotation)
            )
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def from_flags(options: type[T], flags: Mapping[str, Any]) -> T:
    """Builds `SamplingParams` or `EngineConfig` from those of its flags that were given."""
    given = {}
    for name in FLAGS.keys() & inspect.get_annotations(options).keys():
        try:
            given[name] = None if flags[name] is None else FLAGS[name].parse(flags[name])
        except ValueError as error:
            raise ValueError(f"--{name.replace('_', '-')} {flags[name]!r}: {error}") from error
    return options(**given)
