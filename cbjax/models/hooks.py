"""Hooks: users' functions that change the hidden states after each layer of a decoder."""

import contextlib
import dis
import functools
import types
from collections.abc import Callable, Iterator

from flax import nnx

from cbjax.models.context import Context
from cbjax.models.layers import Hidden

HookFunction = Callable[[Hidden, Context], Hidden]
RunHook = Callable[["Hook", Hidden, Context], Hidden]


class Hook(nnx.Module):
    """One hook. If its function is an NNX module, that module's weights join the model's."""

    def __init__(self, function: HookFunction) -> None:
        is_module = isinstance(function, nnx.Module)
        if not is_module:
            _refuse_hidden_weights(function)
        self.function = function if is_module else _Static(function)

    @property
    def name(self) -> str:
        function = getattr(self.function, "__wrapped__", self.function)
        return str(getattr(function, "__name__", type(function).__name__))

    def __call__(self, hidden: Hidden, context: Context) -> Hidden:
        result = self.function(hidden, context)
        found = getattr(result, "shape", type(result).__name__)
        if found != hidden.shape:
            raise ValueError(f"a hook must return an array of shape {hidden.shape}, not {found}")
        return result.astype(hidden.dtype)


def hooks_of(model: object) -> list[Hook]:
    """Returns a model's hooks. The attribute is absent until one is added, as in saved states."""
    return list(getattr(model, "layer_hooks", ()))


class _Static:
    """A function that is compared by identity, so that Flax and JAX leave its arrays alone."""

    def __init__(self, function: HookFunction) -> None:
        self.__wrapped__ = function

    def __call__(self, hidden: Hidden, context: Context) -> Hidden:
        return self.__wrapped__(hidden, context)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and other.__wrapped__ is self.__wrapped__

    def __hash__(self) -> int:
        return id(self.__wrapped__)


def _refuse_hidden_weights(function: HookFunction) -> None:
    for value in _held_by(function, seen=set()):
        if isinstance(value, nnx.Module | nnx.Variable):
            raise TypeError(
                f"the hook reaches a {type(value).__name__} whose weights would be neither trained "
                "nor updated; pass the module itself, with a `__call__(hidden, context)`"
            )


def _held_by(value: object, seen: set[int]) -> Iterator[object]:
    """Yields a value and, if it is callable, what it holds or names as a global."""
    yield value
    if not callable(value) or isinstance(value, type) or id(value) in seen:
        return
    seen.add(id(value))
    parts = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, functools.partial):
        parts += [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.MethodType):
        parts += [value.__self__, value.__func__]
    elif isinstance(value, types.FunctionType):
        parts += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable is not yet assigned.
                parts.append(cell.cell_contents)
        for instruction in dis.get_instructions(value):
            if instruction.opname == "LOAD_GLOBAL":
                yield value.__globals__.get(instruction.argval)
    for part in parts:
        yield from _held_by(part, seen)
