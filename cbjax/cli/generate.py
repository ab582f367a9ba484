"""`cbjax generate`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from cbjax.checkpoints.loading import open_model
from cbjax.cli.flags import (
    Revision,
    from_flags,
    json_object,
    log_to_stderr,
    named_adapters,
    parse_flag,
    with_flags,
)
from cbjax.config import EngineConfig
from cbjax.engine import engine, startup
from cbjax.jobs.entries import ChatText, Columns, parse_chat_columns, parse_sampling_columns
from cbjax.jobs.job import Job
from cbjax.jobs.rules import LastAssistant
from cbjax.jobs.spool import OnTooLong
from cbjax.outputs import as_record
from cbjax.sampling import SamplingParams
from cbjax.text.prompts import as_user_message

SEPARATOR = "\n" + "-" * 40 + "\n"


def _for_jobs(description: str) -> Any:
    return typer.Option(help=description, rich_help_panel="Batch jobs")


@with_flags(SamplingParams, EngineConfig)
def generate(
    model: Annotated[
        str, typer.Argument(help="A Hub id, or a Hugging Face, PEFT or converted folder.")
    ],
    prompt: Annotated[
        list[str] | None,
        typer.Option(help="A user's message, if the model has a chat template. Repeatable."),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Leave the chat template out.")] = False,
    revision: Revision = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(
            help="A LoRA adapter, as NAME=PATH, for a job's adapter column. Repeatable. "
            "NAME alone chooses the one for prompts that name none."
        ),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Explain the engine's choices.")
    ] = False,
    input: Annotated[
        Path | None,
        _for_jobs(
            "Prompts, in a .jsonl, .json, .parquet, .arrow, .csv, .tsv or .txt file, "
            "perhaps with .gz; a data set's folder, or a pattern such as 'data/train-*'."
        ),
    ] = None,
    output: Annotated[
        Path | None, _for_jobs("The .jsonl file for their results. A job resumes from it.")
    ] = None,
    encoding: Annotated[str, _for_jobs("The input file's text encoding.")] = "utf-8",
    prompt_column: Annotated[
        str | None,
        _for_jobs("The input's column with the prompt, if not prompt, messages or prompt_ids."),
    ] = None,
    sampling_columns: Annotated[
        str | None,
        _for_jobs("The input's columns that are sampling fields, such as n,seed; or none."),
    ] = None,
    chat_columns: Annotated[
        str, _for_jobs("Which of the default's columns go into the chat; or none.")
    ] = "system,tools,image,images",
    chat_text: Annotated[
        ChatText | None,
        _for_jobs("Whether to parse or keep a prompt's text that spells out a conversation."),
    ] = None,
    last_assistant: Annotated[
        LastAssistant | None,
        _for_jobs("Whether to drop or continue an assistant's message that ends a conversation."),
    ] = None,
    on_too_long: Annotated[
        OnTooLong, _for_jobs("Whether a prompt that is too long stops the job or is left out.")
    ] = OnTooLong.ERROR,
    **flags: Any,
) -> None:
    """Print a model's answer to a prompt, or run a file of prompts.

    --json-schema takes a file too, as in --json-schema @schema.json.
    """
    sampling, config = _sampling(flags), from_flags(EngineConfig, flags)
    adapters, chosen = _adapters(adapter or [])
    sampling = dataclasses.replace(sampling, adapter=chosen)
    log_to_stderr(verbose)
    if prompt and not input and not output:
        if adapters and chosen is None:
            raise ValueError("choose the prompts' adapter with --adapter NAME, or give it as MODEL")
        setup = startup.prepare_with_adapters(open_model(model, revision), config, adapters)
        _answer(setup, prompt, sampling, raw)
    elif input and output and not prompt:
        columns = _columns(prompt_column, sampling_columns, chat_columns, chat_text)
        job = Job(
            model=model,
            revision=revision,
            input=input.expanduser(),
            output=output.expanduser(),
            sampling=sampling,
            config=config,
            adapters=adapters,
            columns=dataclasses.replace(columns, has_adapters=bool(adapters)),
            last_assistant=last_assistant,
            on_too_long=on_too_long,
            raw=raw,
            encoding=encoding,
        )
        _run(job)
    else:
        raise ValueError("give either --prompt TEXT, or --input FILE with --output FILE.jsonl")


def _adapters(values: list[str]) -> tuple[dict[str, str], str | None]:
    """Returns the adapters' sources by name, and the name that is given alone, if one is."""
    sources = named_adapters([value for value in values if "=" in value])
    chosen = [value for value in values if "=" not in value]
    if len(chosen) > 1:
        raise ValueError(f"--adapter chooses both {chosen[0]!r} and {chosen[1]!r}; keep one")
    if chosen and chosen[0] not in sources:
        raise ValueError(f"--adapter {chosen[0]!r}: no --adapter NAME=PATH has that name")
    return sources, chosen[0] if chosen else None


def _sampling(flags: dict[str, Any]) -> SamplingParams:
    if not (flags["json_schema"] or "").startswith("@"):
        return from_flags(SamplingParams, flags)
    schema = parse_flag("json_schema", flags["json_schema"], _read_schema)
    others = from_flags(SamplingParams, flags | {"json_schema": None})
    return dataclasses.replace(others, json_schema=schema)


def _read_schema(value: str) -> dict[str, Any]:
    try:
        return json_object(Path(value.removeprefix("@")).expanduser().read_text("utf-8-sig"))
    except OSError as error:
        raise ValueError(f"the file could not be read ({error.strerror})") from error


def _columns(
    prompt: str | None, sampling: str | None, chat: str, chat_text: ChatText | None
) -> Columns:
    columns = Columns(
        prompt, chat=parse_flag("chat_columns", chat, parse_chat_columns), chat_text=chat_text
    )
    if sampling is None:
        return columns
    names = parse_flag("sampling_columns", sampling, parse_sampling_columns)
    return dataclasses.replace(columns, sampling=names)


def _answer(setup: startup.Setup, texts: list[str], sampling: SamplingParams, raw: bool) -> None:
    prompts = [text if raw else as_user_message(text, setup.tokenizer) for text in texts]
    completions = engine.complete_once(setup, prompts, sampling, {})
    if any(x.logprobs is not None or x.prompt_logprobs is not None for x in completions):
        print(*(json.dumps(as_record(x)) for x in completions), sep="\n")
    else:
        # Under a constraint, a program that reads this expects no reasoning.
        print(SEPARATOR.join(x.answer or x.text for x in completions))
    for completion in completions:
        if completion.error:
            raise ValueError(f"prompt {completion.prompt_index}: {completion.error}")


def _run(job: Job) -> None:
    total, new, failures, skipped = job.run()
    report = f"{job.output} is complete: {total:,} results, {new:,} of them new"
    if skipped:
        report += f"; prompts skipped as too long: {skipped:,}"
    print(report, file=sys.stderr)
    if failures:
        raise ValueError(
            f"{failures:,} of them failed; their `error` says why. To retry, delete their lines"
        )
