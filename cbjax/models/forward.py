"""The one way in which engines and the training pass call a model."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, get_opaque_trace_state
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from cbjax.model_args import DECLARE_IT
from cbjax.models.context import Context, MissingArgError, TokenArgs
from cbjax.models.decoder import Attend, Decoder, Recur, RunLayer
from cbjax.models.experts import Mix, mix_in_xla
from cbjax.models.hooks import RunHook, hooks_of
from cbjax.models.layers import Hidden
from cbjax.models.protocol import Module, config_of
from cbjax_kernels import AttentionSpec, Filters, Heads, Signals, Sinks, Values, dense_recurrence

CHECKED_TOKENS = 8


class Ops(NamedTuple):
    """What a caller hands a model, to mix its tokens.

    Attributes:
        run_layer: Runs a whole layer. With it a caller can trace each kind of layer only once.
        run_hook: Runs a hook. It comes only with `run_layer`.
    """

    attend: Attend
    recur: Recur
    mix: Mix = mix_in_xla
    run_layer: RunLayer | None = None
    run_hook: RunHook | None = None


def forward(
    model: Module,
    token_ids: Int[Array, "tokens"],
    context: Context,
    ops: Ops,
    dtype: DTypeLike | None = None,
) -> Hidden:
    """Calls a model with those of the `ops` that it takes, and holds it to its description.

    With a `dtype`, attention's inputs and the result are cast to it.
    """
    config = config_of(model)
    keywords: dict[str, Any] = {"context": context} if _takes_context(model) else {}
    if context.images:
        check_takes_images(model)
    if ops.run_layer and has_layers(model):
        if hooks_of(model):
            keywords["run_hook"] = ops.run_hook
        inputs = token_ids, context.positions, ops.attend, ops.recur, ops.mix
        hidden = model(*inputs, run_layer=ops.run_layer, **keywords)  # type: ignore[call-arg]
    else:
        attend = _CheckedAttend(ops.attend, config.attentions, len(token_ids), dtype)
        # A user's module is handed attention alone, unless it is a decoder that needs more.
        more = (ops.recur, ops.mix) if config.recurrences or config.mixtures else ()
        hidden = model(token_ids, context.positions, attend, *more, **keywords)
        attend.check_finished()
    _check_shape("the module", hidden, (len(token_ids), config.hidden_size))
    return hidden.astype(dtype or hidden.dtype)


def has_layers(model: Module) -> bool:
    """Says whether a model lets its caller run its layers. A subclass's `__call__` may not."""
    needed = {"run_layer", "run_hook"} if hooks_of(model) else {"run_layer"}
    return isinstance(model, Decoder) and needed <= inspect.signature(model).parameters.keys()


def check_takes_images(model: Module) -> None:
    if not _takes_context(model):
        raise ValueError(f"for images, {type(model).__name__}.__call__ has to pass `context` on")


def logits_of(model: Module, hidden: Hidden) -> Float[Array, "tokens vocab"]:
    logits = model.logits(hidden)
    _check_shape("logits", logits, (len(hidden), config_of(model).vocab_size))
    return logits.astype(jnp.float32)


def check_module(model: Module, dtype: DTypeLike, model_args: Mapping[str, np.ndarray]) -> None:
    """Traces a step's use of a module, since a failure in a real step would end the engine."""

    def step(args: TokenArgs, model: Module, token_ids: Array) -> Array:
        trace = get_opaque_trace_state()

        def attend(layer: int, q: Heads, *rest: object) -> Heads:
            if get_opaque_trace_state() != trace:  # A step's pool could not get out of there.
                raise ValueError("it must not call attend inside jit, remat or scan")
            return q

        def recur(layer: int, signals: Signals, filters: Filters) -> Values:
            return dense_recurrence(config_of(model).recurrences[layer], signals, filters)

        context = Context(positions=token_ids, args=args)
        hidden = forward(model, token_ids, context, Ops(attend, recur), dtype)
        return logits_of(model, hidden) if config_of(model).generates else hidden

    token_ids = jax.ShapeDtypeStruct((CHECKED_TOKENS,), jnp.int32)
    args = TokenArgs.shaped(CHECKED_TOKENS, model_args)
    with blaming(type(model).__name__):
        traced = jax.make_jaxpr(step)(args, model, token_ids)
    _refuse_unread_args(sorted(args), traced.jaxpr)


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turns an error from the trace of a user's code into one that names that code."""
    try:
        yield
    except Exception as error:
        cause = f"{error.args[0]}; {DECLARE_IT}" if isinstance(error, MissingArgError) else error
        raise ValueError(f"{culprit} cannot run in an engine: {cause}") from error


def _refuse_unread_args(names: list[str], jaxpr: Jaxpr) -> None:
    """Refuses `model_args` that would have no effect. They are the first inputs of the jaxpr."""
    read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    for name, variable in zip(names, jaxpr.invars, strict=False):
        if id(variable) not in read:
            raise ValueError(
                f"model_args has {name!r}, which no layer or hook reads; "
                "call add_hook before building the engine, or leave that name out"
            )


class _CheckedAttend:
    """An `Attend` that checks the order and the shapes of its calls, and groups the heads."""

    def __init__(
        self,
        attend: Attend,
        specs: Mapping[int, AttentionSpec],
        tokens: int,
        dtype: DTypeLike | None,
    ) -> None:
        self._attend = attend
        self._specs = specs
        self._tokens = tokens
        self._dtype = dtype
        self._pending = iter(specs)
        self._rule = f"attend must be called once for each of the {len(specs)} layers, in order"

    def __call__(self, layer: int, q: Array, k: Array, v: Array, sinks: Sinks = None) -> Array:
        if isinstance(layer, jax.Array) or layer != next(self._pending, None):
            raise ValueError(f"{self._rule}, and was called for {layer}")
        spec = self._specs[layer]
        keys = self._tokens, spec.kv_heads, spec.head_dim
        grouped = self._tokens, spec.kv_heads, spec.group, spec.head_dim
        flat = self._tokens, spec.kv_heads * spec.group, spec.head_dim
        if q.shape not in (flat, grouped) or k.shape != keys or v.shape != keys:
            raise ValueError(
                f"layer {layer} must attend with q of {flat}, and k and v of {keys}, "
                f"not {q.shape}, {k.shape} and {v.shape}"
            )
        if spec.latent is not None and v is not k:
            raise ValueError(f"layer {layer} has a latent, so it must attend with k itself as v")
        qkv = [x.astype(self._dtype or x.dtype) for x in (q.reshape(grouped), k, v)]
        if sinks is not None:
            sinks = sinks.reshape(spec.kv_heads, spec.group)
        heads = self._attend(layer, *qkv, sinks)
        return heads.reshape(q.shape).astype(q.dtype)

    def check_finished(self) -> None:
        skipped = next(self._pending, None)
        if skipped is not None:
            raise ValueError(f"{self._rule}, and was not for {skipped}")


def _takes_context(model: Module) -> bool:
    parameters = inspect.signature(model).parameters
    passes_keywords_on = any(x.kind == x.VAR_KEYWORD for x in parameters.values())
    return "context" in parameters or (isinstance(model, Decoder) and passes_keywords_on)


def _check_shape(what: str, result: object, shape: tuple[int, int]) -> None:
    found = getattr(result, "shape", type(result).__name__)
    if found != shape:
        raise ValueError(f"{what} must return an array of shape {shape}, not {found}")
