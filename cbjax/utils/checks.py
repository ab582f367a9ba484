"""Declares and checks options. A check returns a plain Python value, or raises `ValueError`."""

import dataclasses
import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

T = TypeVar("T")
Check = Callable[[str, Any], Any]


def option(check: Check, help: str, default: Any = None) -> Any:
    """A field of a dataclass of options. Its flag and its documentation follow from this too."""
    return dataclasses.field(default=default, metadata={"check": check, "help": help})


def check_of(cls: Any, name: str) -> Check:
    return next(x.metadata["check"] for x in dataclasses.fields(cls) if x.name == name)


def documented(cls: type[T]) -> type[T]:
    """Adds each option's help to the class's docstring, for `help` to show."""
    fields = dataclasses.fields(cast(Any, cls))
    lines = "".join(f"\n    {field.name}: {field.metadata['help']}" for field in fields)
    cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n\nAttributes:{lines}"
    return cls


def check_keywords(cls: Any, given: Iterable[str], advice: Mapping[str, str]) -> None:
    """Raises `TypeError` for a keyword that is not a field of the dataclass `cls`."""
    known = [field.name for field in dataclasses.fields(cls)]
    for name in given:
        if name in known:
            continue
        if name in advice:
            hint = f"use {advice[name]}"
        elif close := difflib.get_close_matches(name, known, n=1, cutoff=0.8):
            hint = f"did you mean {close[0]}?"
        else:
            hint = f"the fields of {cls.__name__} are {', '.join(known)}"
        raise TypeError(f"unknown keyword {name!r}: {hint}")


def check_fields(options: Any) -> None:
    """Checks and normalizes the fields of a frozen dataclass. None stands for the default."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        value = field.default if value is None else field.metadata["check"](field.name, value)
        object.__setattr__(options, field.name, value)


def plain(value: Any) -> Any:
    """An array, or one of NumPy's scalars, as Python's lists and numbers."""
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def integer(low: float = -math.inf, high: float = math.inf) -> Check:
    def check(name: str, value: Any) -> int:
        number = plain(value)
        if not isinstance(number, int) or isinstance(number, bool):
            raise ValueError(f"{name} must be an integer, not {value!r}")
        if not low <= number <= high:
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ValueError(f"{name} must be {allowed}, not {number}")
        return number

    return check


def real(allowed: str, accept: Callable[[float], bool]) -> Check:
    def check(name: str, value: Any) -> float:
        number = plain(value)
        fits = isinstance(number, float) or (type(number) is int and number.bit_length() < 1024)
        if not fits or not accept(number):
            raise ValueError(f"{name} must be {allowed}, not {value!r:.60}")
        return float(number)

    return check


def one_of(*choices: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
        return choices[choices.index(value)]

    return check


def several(each: Check) -> Check:
    """A tuple of values, or a lone one."""

    def check(name: str, value: Any) -> tuple[Any, ...]:
        value = plain(value)
        lone = isinstance(value, str | bytes) or not isinstance(value, Iterable)
        return tuple(each(f"each of {name}", item) for item in ([value] if lone else value))

    return check


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {value!r:.60}")
    return value


def mapping(name: str, value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict, not {value!r}")
    return dict(value)


flag = one_of(True, False)
fraction = real("above 0 and at most 1", lambda x: 0 < x <= 1)
