"""A module's static attributes: all that decides what it computes, besides its arrays."""

import dataclasses
import enum
import functools
import inspect
import logging
import re
import types
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from cbjax.models.config import DecoderConfig

Attributes = dict[str, str]  # Each attribute's value as text, by dotted path.

# These say where weights came from, how they started, or how far they may be used.
IRRELEVANT = {"checkpoint", "storage", "param_dtype", "max_positions"}
IRRELEVANT |= {"layer_hooks"}  # Hooks are compared by their traces.
NNX_BOOKKEEPING = "_pytree__", "_object__"
CONTAINERS = nnx.Module, Mapping, list, tuple
ABSENT = "absent"
ADDRESS = re.compile(" at 0x[0-9a-f]+")


def static_attributes(root: object) -> Attributes:
    """Returns a snapshot of the attributes, which a later change in place does not affect."""
    attributes: Attributes = {}
    configs: dict[DecoderConfig, str] = {}  # Every layer has the model's, which lists every layer.

    weights = set(map(id, jax.tree.leaves(root))) if isinstance(root, nnx.Module) else set()

    def record(path: str, value: object, ancestors: frozenset[int]) -> None:
        if isinstance(value, nnx.Variable) or id(value) in weights:
            return
        if isinstance(value, DecoderConfig):
            first_path = configs.setdefault(value, path)
            if first_path != path:
                attributes[path] = f"the same as {first_path}"
                return
        parts = _parts(value)
        if parts is None or isinstance(value, nnx.Module | types.FunctionType):
            attributes[path or "class"] = _text(value)
        if parts is None:
            return
        for name, part in parts.items():
            is_relevant = name not in IRRELEVANT and not str(name).startswith(NNX_BOOKKEEPING)
            # A closure may hold the module itself, of which the engine's is a copy.
            is_inside = not isinstance(part, nnx.Module) or isinstance(value, CONTAINERS)
            if is_relevant and is_inside and id(part) not in ancestors:
                record(f"{path}.{name}".lstrip("."), part, ancestors | {id(value)})

    record("", root, frozenset())
    return attributes


def first_difference(
    old: Attributes, new: Attributes, owner: str = "the engine's model"
) -> str | None:
    """Describes the first attribute that differs, or returns None if none does."""
    for path in old | new:
        before = old.get(path, ABSENT)
        after = new.get(path, ABSENT)
        if before != after:
            return f"{path} is {after:.100}, where {owner} has {before:.100}"
    return None


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """Returns a value's components by name, or None if the value's text describes it fully."""
    if isinstance(value, type | enum.Enum | types.ModuleType | jax.sharding.Mesh | logging.Logger):
        return None
    if isinstance(value, nnx.Module):
        return {name: vars(value)[name] for name in sorted(vars(value), key=str)}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, types.FunctionType):  # Each call of a constructor makes its lambdas anew.
        return {**inspect.getclosurevars(value).nonlocals, "defaults": value.__defaults__}
    if isinstance(value, types.MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if hasattr(value, "__wrapped__"):  # As by `jax.jit`.
        return {"wrapped": value.__wrapped__}
    is_opaque = _is_named(value) or isinstance(value, jax.Array | np.ndarray)
    return None if is_opaque else getattr(value, "__dict__", None)


def _text(value: Any) -> str:
    """Describes a value in a way that does not depend on its address."""
    if isinstance(value, nnx.Module):
        return type(value).__name__
    if isinstance(value, types.FunctionType):
        code = value.__code__
        return f"{value.__name__} with code {hash((code.co_code, code.co_consts, code.co_names)):x}"
    is_array = isinstance(value, jax.Array | np.ndarray)
    if is_array and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return f"an array with checksum {zlib.crc32(np.asarray(value).tobytes()):x}"
    return value.__name__ if _is_named(value) else ADDRESS.sub("", repr(value))


def _is_named(value: object) -> bool:
    """Returns whether a value is a class or a built-in function."""
    return callable(value) and hasattr(value, "__name__")
