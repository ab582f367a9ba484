"""A module's static attributes: all that decides what it computes, besides its arrays."""

import dataclasses
import enum
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

Attributes = dict[str, str]  # Each one's value as text, by its dotted path.

# These say where weights came from, how they started, or how far they may be used.
IRRELEVANT = {"checkpoint", "storage", "param_dtype", "max_positions"}
NNX_BOOKKEEPING = "_pytree__", "_object__"
ABSENT = "absent"


def static_attributes(root: Any) -> Attributes:
    """A snapshot, so that it shows a list that is later changed in place too."""
    return dict(_walk("", root, set()))


def first_difference(old: Attributes, new: Attributes) -> str | None:
    for path in old | new:
        before, after = old.get(path, ABSENT), new.get(path, ABSENT)
        if before != after:
            return f"{path} is {after:.100}, where the engine's model has {before:.100}"
    return None


def _walk(path: str, value: Any, around: set[int]) -> Iterator[tuple[str, str]]:
    if isinstance(value, nnx.Variable | jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return
    parts = None if id(value) in around else _parts(value)
    if parts is None or isinstance(value, nnx.Module | types.FunctionType):
        yield path or "its class", _text(value, is_whole=parts is None and id(value) not in around)
    for name, part in (parts or {}).items():
        if name not in IRRELEVANT and not str(name).startswith(NNX_BOOKKEEPING):
            yield from _walk(f"{path}.{name}".lstrip("."), part, around | {id(value)})


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """None for a value whose text says all about it."""
    if isinstance(value, type | enum.Enum | types.ModuleType | jax.sharding.Mesh):
        return None
    if isinstance(value, nnx.Module):
        return vars(value)
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, types.FunctionType):  # Each call of a constructor makes its lambdas anew.
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {name: cell.cell_contents for name, cell in cells} | {"defaults": value.__defaults__}
    return (
        None if callable(value) and hasattr(value, "__name__") else getattr(value, "__dict__", None)
    )


def _text(value: Any, is_whole: bool) -> str:
    if isinstance(value, types.FunctionType):
        return f"{value.__qualname__} of line {value.__code__.co_firstlineno}"
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    return repr(value) if is_whole else type(value).__name__
