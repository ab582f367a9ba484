"""What an engine needs of a model, so that a user's own NNX module runs like a `Decoder`."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from cbjax.models.config import DecoderConfig, LayerConfig
from cbjax.models.decoder import Attend, Decoder
from cbjax.models.layers import Hidden
from cbjax.utils import checks
from cbjax_kernels import AttentionSpec, Packed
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
        special_checks = {
            "layers": checks.several(_attention_spec),
            "eos_token_ids": checks.several(checks.integer(0)),
        }
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            check = special_checks.get(field.name, checks.integer(1))
            is_unset = value is None and field.default is not dataclasses.MISSING
            value = field.default if is_unset else check(field.name, value)
            object.__setattr__(self, field.name, value)
        if not self.layers:
            raise ValueError("layers must have an AttentionSpec for each attention layer")


class Module(Protocol):
    """An `nnx.Module` with these two methods. A user's own also has a `spec: ModelSpec`."""

    def __call__(
        self, token_ids: Int[Array, "tokens"], positions: Int[Array, "tokens"], attend: Attend, /
    ) -> Hidden:
        """Returns the tokens' last hidden states.

        Many sequences lie end to end, so only `attend` may mix tokens. A module that has a
        parameter named `context` gets a `Context` too.
        """

    def logits(self, hidden: Hidden, /) -> Float[Array, "tokens vocab"]: ...


def config_of(model: object) -> DecoderConfig:
    """Returns a model's config. For a user's module, only the config's sizes mean anything."""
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


def named_weights(tree: object) -> dict[str, Any]:
    """Returns the arrays and `Packed` weights, by the names that a module and its state share."""
    nodes, _ = jax.tree.flatten_with_path(
        tree, lambda node: isinstance(node, nnx.Variable | Packed)
    )
    return {
        jax.tree_util.keystr((*path, *inner[1:]), simple=True, separator="."): leaf
        for path, node in nodes
        for inner, leaf in jax.tree.flatten_with_path(node, is_packed)[0]
    }


def with_weights(model: M, weights: Iterable[Any]) -> M:
    """Returns a copy of a model with these weights in place of its `named_weights`."""
    return jax.tree.unflatten(jax.tree.structure(model, is_packed), weights)


def without_dropout(model: M) -> M:
    """Returns a copy with dropout off. An engine keeps no state, so it would repeat one mask."""
    copy = jax.tree.map(lambda weight: weight, model)
    for _, node in nnx.iter_graph(copy):
        if isinstance(node, nnx.Dropout):
            node.deterministic = True
    return copy


def main_dtype(model: Module) -> jnp.dtype:
    """Returns the dtype of most of a model's floats. An engine casts only weights of this dtype."""
    sizes: Counter[jnp.dtype] = Counter()
    for name, weight in named_weights(model).items():
        if is_packed(weight):
            continue
        if not hasattr(weight, "dtype"):
            raise TypeError(f"the leaves of a model must be arrays, and {name!r} is {weight!r:.60}")
        if jnp.issubdtype(weight.dtype, jnp.floating):
            sizes[weight.dtype] += weight.size
    return max(sizes, key=sizes.__getitem__, default=jnp.dtype("float32"))


def _attention_spec(name: str, value: object) -> AttentionSpec:
    if not isinstance(value, AttentionSpec):
        raise ValueError(f"{name} must be a cbjax.AttentionSpec, not {value!r}")
    for size in "kv_heads", "group", "head_dim":
        checks.integer(1)(size, getattr(value, size))
    if value.window is not None:
        checks.integer(1)("window", value.window)
    if value.latent is not None and checks.integer(1)("latent", value.latent) > value.head_dim:
        raise ValueError(f"latent is {value.latent}, more than head_dim, {value.head_dim}")
    return value
