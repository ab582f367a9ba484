"""Hooks: users' functions that change the hidden states after each layer of a decoder."""

from collections.abc import Callable

from flax import nnx

from cbjax.models.context import Context
from cbjax.models.layers import Hidden

HookFunction = Callable[[Hidden, Context], Hidden]


class Hook(nnx.Module):
    """One hook. If its function is an NNX module, that module's weights join the model's."""

    def __init__(self, function: HookFunction) -> None:
        self.function = function

    def __call__(self, hidden: Hidden, context: Context) -> Hidden:
        result = self.function(hidden, context)
        found = getattr(result, "shape", type(result).__name__)
        if found != hidden.shape:
            raise ValueError(f"a hook must return an array of shape {hidden.shape}, not {found}")
        return result.astype(hidden.dtype)


def hooks_of(model: object) -> list[Hook]:
    """Returns a model's hooks. The attribute is absent until one is added, as in saved states."""
    return list(getattr(model, "layer_hooks", ()))
