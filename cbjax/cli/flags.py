"""Flags for the fields of `SamplingParams` and `EngineConfig`: their names, with dashes."""

import inspect
import json
import logging
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

from cbjax.config import EngineConfig
from cbjax.sampling import SamplingParams, with_integer_keys
from cbjax.utils.units import parse_bytes

T = TypeVar("T")
Command = Callable[..., None]

PANELS: dict[type, str] = {SamplingParams: "Sampling", EngineConfig: "Engine"}


class Flag(NamedTuple):
    kind: Any
    help: str
    parse: Callable[[Any], Any] = lambda value: value


def json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object")
    return value


def _logit_bias(text: str) -> dict[int, float]:
    return with_integer_keys(json_object(text))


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
    "chat_template_kwargs": Flag(str, "JSON, such as '{\"enable_thinking\": false}'.", json_object),
    "logprobs": Flag(int, "Report each token's logprob, and those of this many likeliest ones."),
    "prompt_logprobs": Flag(int, "The same for the prompt's tokens."),
    "json_schema": Flag(str, "A JSON schema that the output has to follow.", json_object),
    "regex": Flag(str, "A pattern that the whole output has to match."),
    "choices": Flag(list[str], "One of the outputs that are allowed. Repeatable."),
    "dtype": Flag(
        str, "bfloat16 (the default on a GPU), float16 (before Ampere) or float32 (CPU)."
    ),
    "page_size": Flag(int, "Tokens per page of the KV pool."),
    "max_model_len": Flag(int, "The longest prompt plus output."),
    "max_batch_tokens": Flag(int, "Tokens per step."),
    "max_batch_requests": Flag(int, "Samples that run at once."),
    "max_memory_percent": Flag(float, "The share of free memory to take; 0.9 by default."),
    "kv_cache_bytes": Flag(str, "The size of the KV pool, such as 20GiB.", parse_bytes),
    "host_cache_bytes": Flag(str, "Host memory for preempted requests' KV.", parse_bytes),
    "attention": Flag(str, "auto, mosaic or xla."),
    "experts": Flag(str, "The same choice for a mixture of experts."),
    "decode_fast_path": Flag(bool, "Give batches of decodes their own program, as by default."),
    "token_buckets": Flag(list[int], "A token count that steps are padded to. Repeatable."),
    "max_cached_programs": Flag(int, "The most programs to compile; buckets are thinned to fit."),
    "cuda_graphs": Flag(bool, "Launch programs as CUDA graphs, as by default on a GPU."),
    "compiler_options": Flag(str, "XLA options, as JSON.", json_object),
    "prefix_cache": Flag(bool, "Let requests reuse each other's pages, as by default if they can."),
    "mixed_batches": Flag(bool, "Let prompt chunks and decodes share a step, as by default."),
    "async_batching": Flag(bool, "Overlap host and device, as by default on a GPU."),
    "scheduler": Flag(str, "fifo or prefill_first."),
    "logprobs_mode": Flag(str, "raw, or processed: after temperature and filters."),
    "tensor_parallel": Flag(int, "The devices to shard the model over."),
}


def with_flags(*classes: type) -> Callable[[Command], Command]:
    """Shows typer the flags of these classes in place of a command's `**flags`."""

    def decorate(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        parameters += (_parameter(name, PANELS[x]) for x in classes for name in _flagged(x))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def from_flags(options: type[T], flags: Mapping[str, Any]) -> T:
    """Builds `SamplingParams` or `EngineConfig` from those of its flags that were given."""
    given = (name for name in _flagged(options) if flags[name] is not None)
    return options(**{name: parse_flag(name, flags[name], FLAGS[name].parse) for name in given})


def parse_flag(name: str, value: Any, parse: Callable[[Any], T]) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"--{name.replace('_', '-')} {value!r}: {error}") from error


def log_to_stderr(verbose: bool) -> None:
    logger = logging.getLogger("cbjax")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO if verbose else logging.WARNING)


def _flagged(options: type) -> list[str]:
    return [name for name in inspect.get_annotations(options) if name in FLAGS]


def _parameter(name: str, panel: str) -> inspect.Parameter:
    flag, kind = FLAGS[name], inspect.Parameter.KEYWORD_ONLY
    option = typer.Option(help=flag.help, rich_help_panel=panel, show_default=False)
    annotation = Annotated[flag.kind | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(name, kind, default=None, annotation=annotation)
