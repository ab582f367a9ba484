"""Flags for the fields of `SamplingParams` and `EngineConfig`: their names, with dashes."""

import dataclasses
import inspect
import json
import logging
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

from cbjax.config import EngineConfig
from cbjax.sampling import PYTHON_ONLY, SamplingParams, with_integer_keys
from cbjax.utils.units import parse_bytes

T = TypeVar("T")
Command = Callable[..., None]

Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a Hub model.")]

PANELS: dict[type, str] = {SamplingParams: "Sampling", EngineConfig: "Engine"}


class Flag(NamedTuple):
    """An option as typer takes it. `parse` makes the option's value of the flag's."""

    kind: Any
    help: str
    parse: Callable[[Any], Any] | None = None


def json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object")
    return value


def _by_integer(text: str) -> dict[int, float]:
    return with_integer_keys(json_object(text))


def with_flags(*classes: type) -> Callable[[Command], Command]:
    """Shows typer the flags of these classes in place of a command's `**flags`."""

    def decorate(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        for options in classes:
            parameters += (_parameter(*x, PANELS[options]) for x in flags_of(options).items())
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def from_flags(options: type[T], values: Mapping[str, Any]) -> T:
    """Builds `SamplingParams` or `EngineConfig` from those of its flags that were given."""
    given = {}
    for name, flag in flags_of(options).items():
        if (value := values[name]) is not None:
            given[name] = parse_flag(name, value, flag.parse) if flag.parse else value
    return options(**given)


def flags_of(options: Any) -> dict[str, Flag]:
    flags = {field.name: _flag(field) for field in dataclasses.fields(options)}
    return {name: flag for name, flag in flags.items() if flag and name not in PYTHON_ONLY}


def _flag(field: dataclasses.Field[Any]) -> Flag | None:
    """The flag that a field's type calls for. Functions have none."""
    help = field.metadata["help"]
    is_union = typing.get_origin(field.type) in (types.UnionType, typing.Union)
    kinds = typing.get_args(field.type) if is_union else (field.type,)
    containers = {typing.get_origin(kind): typing.get_args(kind) for kind in kinds}
    if Mapping in containers:
        has_integer_keys = containers[Mapping][0] is int
        return Flag(
            str, f"{help} Give it as JSON.", _by_integer if has_integer_keys else json_object
        )
    if Sequence in containers:
        item: Any = containers[Sequence][0]
        return Flag(list[item], f"{help} Repeat it for each.") if item in (int, str) else None
    if field.name.endswith("_bytes"):
        return Flag(str, f"{help} It may have a unit, as in 20GiB.", parse_bytes)
    if field.default is True:
        help += " It is on by default."
    return Flag(kinds[0] if kinds[0] in (bool, int, float) else str, help)


def named_adapters(values: Sequence[str]) -> dict[str, str]:
    """Reads the values of `--adapter NAME=PATH`."""
    sources: dict[str, str] = {}
    for value in values:
        name, _, source = value.partition("=")
        if not (name and source):
            raise ValueError(f"--adapter {value!r}: give NAME=PATH, with a PEFT folder or Hub id")
        if name in sources:
            raise ValueError(f"--adapter names {name!r} twice")
        sources[name] = source
    return sources


def parse_flag(name: str, value: Any, parse: Callable[[Any], T]) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"--{name.replace('_', '-')} {value!r}: {error}") from error


def log_to_stderr(verbose: bool) -> None:
    logger = logging.getLogger("cbjax")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO if verbose else logging.WARNING)


def _parameter(name: str, flag: Flag, panel: str) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    option = typer.Option(help=flag.help, rich_help_panel=panel, show_default=False)
    annotation = Annotated[flag.kind | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(name, kind, default=None, annotation=annotation)
