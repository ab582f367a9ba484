"""`cbjax generate`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.cli.flags import from_flags, log_to_stderr, parse_flag, with_flags
from cbjax.config import EngineConfig
from cbjax.engine import engine
from cbjax.jobs.entries import parse_sampling_columns
from cbjax.jobs.job import Job
from cbjax.outputs import as_record
from cbjax.sampling import SamplingParams
from cbjax.text.prompts import as_user_message

SEPARATOR = "\n" + "-" * 40 + "\n"


def _for_jobs(description: str) -> Any:
    return typer.Option(help=description, rich_help_panel="Batch jobs")


@with_flags(SamplingParams, EngineConfig)
def generate(
    model: Annotated[
        str, typer.Argument(help="A Hub id, a Hugging Face folder or a converted one.")
    ],
    prompt: Annotated[
        list[str] | None,
        typer.Option(help="A user's message, if the model has a chat template. Repeatable."),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Leave the chat template out.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Explain the engine's choices.")
    ] = False,
    input: Annotated[Path | None, _for_jobs("Prompts, in a .jsonl, .json or .txt file.")] = None,
    output: Annotated[
        Path | None, _for_jobs("The .jsonl file for their results. A job resumes from it.")
    ] = None,
    encoding: Annotated[str, _for_jobs("The input file's text encoding.")] = "utf-8",
    sampling_columns: Annotated[
        str | None,
        _for_jobs("The input's columns that are sampling fields, such as n,seed; or none."),
    ] = None,
    **flags: Any,
) -> None:
    """Print a model's answer to a prompt, or run a file of prompts."""
    sampling, config = from_flags(SamplingParams, flags), from_flags(EngineConfig, flags)
    log_to_stderr(verbose)
    if prompt and not input and not output:
        _answer(Checkpoint.open(model), prompt, sampling, config, raw)
    elif input and output and not prompt:
        columns = None
        if sampling_columns is not None:
            columns = parse_flag("sampling_columns", sampling_columns, parse_sampling_columns)
        files = input.expanduser(), output.expanduser()
        _run(Job(model, *files, sampling, config, columns, raw, encoding))
    else:
        raise ValueError("give either --prompt TEXT, or --input FILE with --output FILE.jsonl")


def _answer(
    model: Checkpoint, texts: list[str], sampling: SamplingParams, config: EngineConfig, raw: bool
) -> None:
    prompts = [text if raw else as_user_message(text, model.tokenizer) for text in texts]
    completions = engine.generate(model, prompts, sampling, config=config)
    if any(x.logprobs is not None or x.prompt_logprobs is not None for x in completions):
        print(*(json.dumps(as_record(x)) for x in completions), sep="\n")
    else:
        print(SEPARATOR.join(completion.text for completion in completions))
    for completion in completions:
        if completion.error:
            raise ValueError(f"prompt {completion.prompt_index}: {completion.error}")


def _run(job: Job) -> None:
    total, new, failures = job.run()
    print(f"{job.output} is complete: {total:,} results, {new:,} of them new", file=sys.stderr)
    if failures:
        raise ValueError(
            f"{failures:,} of them failed; their `error` says why. To retry, delete their lines"
        )
