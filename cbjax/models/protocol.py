"""What an engine needs of a model, so that a user's own NNX module runs like a `Decoder`."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.decoder import Attend, Decoder, Recur
from cbjax.models.experts import Mix, mix_in_xla
from cbjax.models.layers import Hidden
from cbjax.utils import checks
from cbjax_kernels import AttentionSpec, Packed, Signals, Sinks, dense_recurrence
from cbjax_kernels.packed import is_packed

M = TypeVar("M")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The description of a module of your own.

    Attributes:
        hidden_size: The width of what the module returns, and its `logits` takes.
        layers: What each call of `attend` computes.
        max_positions: The longest prompt plus output.
        mlp_size: A token's widest activation, for the memory plan. Unset, 4 * `hidden_size`.
        eos_token_ids: Tokens that end an output.
    """

    vocab_size: int
    hidden_size: int
    layers: Sequence[AttentionSpec]
    max_positions: int
    mlp_size: int | None = None
    eos_token_ids: Sequence[int] = ()

    def __post_init__(self) -> None:
        own_checks = {
            "layers": checks.several(_attention_spec),
            "eos_token_ids": checks.several(checks.integer(0)),
        }
        for field in dataclasses.fields(self):
            value, check = getattr(self, field.name), own_checks.get(field.name, checks.integer(1))
            is_unset = value is None and field.default is not dataclasses.MISSING
            object.__setattr__(
                self, field.name, field.default if is_unset else check(field.name, value)
            )
        if not self.layers:
            raise ValueError("layers must have an AttentionSpec for each attention layer")


class Module(Protocol):
    """An `nnx.Module` with these two methods. A user's own also has a `spec: ModelSpec`."""

    def __call__(
        self, token_ids: Int[Array, "tokens"], positions: Int[Array, "tokens"], attend: Attend, /
    ) -> Hidden:
        """Many sequences lie end to end, so only `attend` may mix tokens."""

    def logits(self, hidden: Hidden, /) -> Float[Array, "tokens vocab"]: ...


def config_of(model: Any) -> DecoderConfig:
    """For a user's module, only the sizes in it mean anything."""
    if isinstance(model, Decoder):
        return model.config
    spec = getattr(model, "spec", None)
    if not isinstance(spec, ModelSpec) or not hasattr(model, "logits"):
        raise TypeError(f"{type(model).__name__} needs a cbjax.ModelSpec as `spec`, and `logits`")
    mlp_size = spec.mlp_size or 4 * spec.hidden_size
    return DecoderConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        layers=tuple(LayerConfig(attention, None, mlp_size) for attention in spec.layers),
        max_positions=spec.max_positions,
        norm_eps=0,
        tied_head=False,
    )


def named_weights(tree: Any) -> dict[str, Any]:
    """The arrays and `Packed` weights in order, by names that a module and its state share."""
    nodes, _ = jax.tree.flatten_with_path(
        tree, lambda node: isinstance(node, nnx.Variable | Packed)
    )
    return {
        jax.tree_util.keystr((*path, *inner[1:]), simple=True, separator="."): leaf
        for path, node in nodes
        for inner, leaf in jax.tree.flatten_with_path(node, is_packed)[0]
    }


def with_weights(model: M, weights: Iterable[Any]) -> M:
    """A copy of a model with others in place of its `named_weights`."""
    return jax.tree.unflatten(jax.tree.structure(model, is_packed), weights)


def without_dropout(model: M) -> M:
    """A copy for an engine, whose steps keep no state, and so would all have one mask."""
    copy = jax.tree.map(lambda weight: weight, model)
    for _, node in nnx.iter_graph(copy):
        if isinstance(node, nnx.Dropout):
            node.deterministic = True
    return copy


def main_dtype(model: Module) -> jnp.dtype:
    """That of most of its float weights. Any others stay as they are when an engine casts it."""
    sizes: Counter[jnp.dtype] = Counter()
    for name, weight in named_weights(model).items():
        if is_packed(weight):
            continue
        if not hasattr(weight, "dtype"):
            raise TypeError(f"the leaves of a model must be arrays, and {name!r} is {weight!r:.60}")
        if jnp.issubdtype(weight.dtype, jnp.floating):
            sizes[weight.dtype] += weight.size
    return max(sizes, key=sizes.__getitem__, default=jnp.dtype("float32"))


def forward(
    model: Module,
    token_ids: Array,
    positions: Array,
    attend: Attend,
    dtype: DTypeLike | None,
    recur: Recur | None = None,
    mix: Mix = mix_in_xla,
) -> Hidden:
    """Holds the model to its description. `attend` gets grouped heads, in `dtype` if given."""
    config, tokens = config_of(model), len(token_ids)
    specs = config.attentions
    pending = iter(specs)
    in_order = f"attend must be called once for each of the {len(specs)} layers, in order"

    def checked(layer: int, q: Array, k: Array, v: Array, sinks: Sinks = None) -> Array:
        if isinstance(layer, jax.Array) or layer != next(pending, None):
            raise ValueError(f"{in_order}, and was called for {layer}")
        spec = specs[layer]
        keys = tokens, spec.kv_heads, spec.head_dim
        grouped = tokens, spec.kv_heads, spec.group, spec.head_dim
        flat = tokens, spec.kv_heads * spec.group, spec.head_dim
        if q.shape not in (flat, grouped) or not k.shape == v.shape == keys:
            raise ValueError(
                f"layer {layer} must attend with q of {flat}, and k and v of {keys}, "
                f"not {q.shape}, {k.shape} and {v.shape}"
            )
        qkv = (x.astype(dtype or x.dtype) for x in (q.reshape(grouped), k, v))
        heads = attend(layer, *qkv, None if sinks is None else sinks.reshape(grouped[1:3]))
        return heads.reshape(q.shape).astype(q.dtype)

    # A user's module is handed attention alone, unless it is a decoder that needs more.
    needs_more = config.recurrences or config.mixtures
    hidden = model(token_ids, positions, checked, *(recur, mix) if needs_more else ())
    if (skipped := next(pending, None)) is not None:
        raise ValueError(f"{in_order}, and was not for {skipped}")
    _check_shape("the module", hidden, (tokens, config.hidden_size))
    return hidden.astype(dtype or hidden.dtype)


def logits_of(model: Module, hidden: Hidden) -> Float[Array, "tokens vocab"]:
    logits = model.logits(hidden)
    _check_shape("logits", logits, (len(hidden), config_of(model).vocab_size))
    return logits.astype(jnp.float32)


def check_module(model: Module, dtype: DTypeLike) -> None:
    """Traces a step's use of it. One that failed in a real step would take the engine with it."""

    def step(model: Module, token_ids: Array) -> Array:
        trace = get_opaque_trace_state()

        def attend(layer: int, q: Array, *rest: Any) -> Array:
            if get_opaque_trace_state() != trace:  # A step's pool could not get out of there.
                raise ValueError("it must not call attend inside jit, remat or scan")
            return q

        def recur(layer: int, signals: Signals, filters: Array) -> Array:
            return dense_recurrence(config_of(model).recurrences[layer], signals, filters)

        return logits_of(model, forward(model, token_ids, token_ids, attend, dtype, recur))

    try:
        jax.eval_shape(step, model, jax.ShapeDtypeStruct((8,), jnp.int32))
    except Exception as error:
        raise ValueError(f"{type(model).__name__} cannot run in an engine: {error}") from error


def _check_shape(what: str, result: Any, shape: tuple[int, int]) -> None:
    if (found := getattr(result, "shape", type(result).__name__)) != shape:
        raise ValueError(f"{what} must return an array of shape {shape}, not {found}")


def _attention_spec(name: str, value: Any) -> AttentionSpec:
    if not isinstance(value, AttentionSpec):
        raise ValueError(f"{name} must be a cbjax.AttentionSpec, not {value!r}")
    for size in "kv_heads", "group", "head_dim", *["window"] * (value.window is not None):
        checks.integer(1)(size, getattr(value, size))
    return value
