"""Traces of hooks, with which an engine runs each hook as it was when the engine was built.

An engine traces a program when it first needs one. By then a global that a hook reads may have
changed, and the tokens would depend on when each bucket was compiled.
"""

import copy
import functools
import hashlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

from cbjax.config import EngineConfig
from cbjax.models.attributes import ADDRESS
from cbjax.models.context import Context, TokenArgs
from cbjax.models.forward import CHECKED_TOKENS, blaming
from cbjax.models.hooks import Hook, hooks_of
from cbjax.models.layers import Hidden
from cbjax.models.protocol import Module, config_of

Constant = jax.typing.ArrayLike

KEEPS_ARRAYS = "keeps a traced array, which has no values; to read hidden states, use dense_hidden"


class FrozenHook(nnx.Module):
    """A hook's trace for each number of tokens. Only the hook's weights can still change."""

    def __init__(self, hook: Hook, traces: Mapping[int, ClosedJaxpr], names: list[str]) -> None:
        self.weights = nnx.data(jax.tree.leaves(hook))
        self.for_tokens = lambda tokens: jaxpr_as_fun(traces[tokens])
        self.arg_names = tuple(names)

    def __call__(self, hidden: Hidden, context: Context) -> Hidden:
        args = TokenArgs({name: context.args[name] for name in self.arg_names})
        inputs = jax.tree.leaves((self.weights, hidden, context._replace(args=args)))
        (result,) = self.for_tokens(len(hidden))(*inputs)
        return result


class HookTracer:
    """Traces hooks with the inputs that they get in one engine.

    Args:
        model: The engine's, with shapes in place of weights, and with dropout off.
    """

    def __init__(self, model: Module, config: EngineConfig) -> None:
        self.hooks = hooks_of(model)
        self._width = config_of(model).hidden_size
        self._dtype = config.dtype
        self._defaults = config.model_args or {}

    def check(self) -> None:
        """Refuses a hook that cannot run, before any weights are placed."""
        for hook in self.hooks:
            self._trace(hook, CHECKED_TOKENS)
            try:
                with jax.checking_leaks():
                    self._trace(hook, CHECKED_TOKENS)
            except ValueError as error:
                raise ValueError(f"the hook {hook.name} {KEEPS_ARRAYS}") from error

    def frozen(self, token_counts: Collection[int]) -> nnx.List:
        """Returns hooks that have copies of their constants, such as the globals that they read."""
        copies: dict[bytes, Constant] = {}  # The traces share them, since a table may be large.

        def copied(constant: Constant) -> Constant:
            digest = _digest(constant)
            if digest not in copies:
                copies[digest] = copy.deepcopy(constant)
            return copies[digest]

        frozen = []
        for hook in self.hooks:
            traces = {n: _map_constants(copied, self._trace(hook, n)) for n in token_counts}
            frozen.append(FrozenHook(hook, traces, list(self._defaults)))
        return nnx.List(frozen)

    def digest(self, hook: Hook, like: Hook) -> bytes:
        """Returns a hash of what a hook computes now, with weights like those of another."""
        hook = jax.tree.unflatten(jax.tree.structure(hook), jax.tree.leaves(like))
        trace = self._trace(hook, CHECKED_TOKENS)
        hasher = hashlib.sha256(ADDRESS.sub("", str(trace)).encode())

        def hashed(constant: Constant) -> Constant:
            hasher.update(_digest(constant))
            return constant

        _map_constants(hashed, trace)
        return hasher.digest()

    def _trace(self, hook: Hook, tokens: int) -> ClosedJaxpr:
        weights = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), hook)
        hidden = jax.ShapeDtypeStruct((tokens, self._width), self._dtype)
        context = Context(
            positions=jax.ShapeDtypeStruct((tokens,), jnp.int32),  # type: ignore[arg-type]
            args=TokenArgs.shaped(tokens, self._defaults),
            layer=np.int32(0),
        )
        with blaming(f"the hook {hook.name}"):
            # JAX caches traces by function, and a new partial is a new function.
            return jax.make_jaxpr(functools.partial(Hook.__call__))(weights, hidden, context)


def _digest(constant: Constant) -> bytes:
    kind = jax.typeof(constant)
    if jax.dtypes.issubdtype(kind.dtype, jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    hasher = hashlib.sha256(repr((kind.shape, kind.dtype, kind.weak_type)).encode())
    hasher.update(np.asarray(constant).tobytes())
    return hasher.digest()


def _map_constants(function: Callable[[Constant], Constant], trace: ClosedJaxpr) -> ClosedJaxpr:
    """Replaces each constant and literal of a trace, also within the functions that it calls."""

    def in_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
        equations = []
        for equation in jaxpr.eqns:
            inputs = [in_part(x) for x in equation.invars]
            params = {name: in_part(x) for name, x in equation.params.items()}
            equations.append(equation.replace(invars=inputs, params=params))
        return jaxpr.replace(eqns=equations, outvars=[in_part(x) for x in jaxpr.outvars])

    def in_part(part: Any) -> Any:
        if isinstance(part, ClosedJaxpr):
            return ClosedJaxpr(in_jaxpr(part.jaxpr), [function(x) for x in part.consts])
        if isinstance(part, Jaxpr):
            return in_jaxpr(part)
        if isinstance(part, Literal):
            return Literal(function(part.val), part.aval)
        if type(part) is tuple:  # Such as the branches of a `cond`.
            return tuple(map(in_part, part))
        return part

    return cast(ClosedJaxpr, in_part(trace))
