"""Checks that an update leaves an engine's hooks computing what the trainer's do."""

import os

from flax import nnx

from cbjax.config import EngineConfig
from cbjax.models.hook_traces import HookTracer
from cbjax.models.hooks import Hook, hooks_of
from cbjax.models.protocol import M, Module, named_weights, without_dropout


class HookChecker:
    """Compares the hooks of an update with those that an engine had at its start.

    Args:
        model: The engine's, with shapes in place of weights.
    """

    def __init__(self, model: Module, config: EngineConfig) -> None:
        self._tracer = HookTracer(_comparable(model), config)
        self._digests = [self._tracer.digest(hook, like=hook) for hook in self._tracer.hooks]

    def check(self, source: object) -> None:
        """Refuses other hooks. A source that is only arrays has the engine's, as they are now."""
        old_hooks = self._tracer.hooks
        new_hooks = hooks_of(_comparable(source)) if isinstance(source, nnx.Module) else old_hooks
        if len(new_hooks) != len(old_hooks):
            raise ValueError(
                f"the new model's hooks are {_names(new_hooks)}, and the engine's are "
                f"{_names(old_hooks)}; an engine keeps those that it was built with, "
                "so call add_hook before building it"
            )
        for old, new, digest in zip(old_hooks, new_hooks, self._digests, strict=True):
            weights = named_weights(old).keys()
            if weights and isinstance(source, str | os.PathLike):
                raise ValueError(
                    f"the hook {old.name} has weights, which a checkpoint lacks; "
                    "load the model, call add_hook, and update from that module"
                )
            has_same_weights = named_weights(new).keys() == weights
            if not has_same_weights or self._tracer.digest(new, old) != digest:
                raise ValueError(
                    f"the hook {new.name} differs from the one that the engine was built with, in "
                    "its code or in a value that it reads; keep what changes in an nnx.Param of a "
                    "hook that is a module, or build a new engine"
                )


def _comparable(model: M) -> M:
    """Returns a copy with dropout off, and without what its hooks have sown."""
    copy = without_dropout(model)
    for hook in hooks_of(copy):
        nnx.pop(hook, nnx.Intermediate)
    return copy


def _names(hooks: list[Hook]) -> list[str]:
    return [hook.name for hook in hooks]
