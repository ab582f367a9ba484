"""Adds LoRA adapters to a decoder by Hugging Face's names for its projections, and merges them."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from cbjax.checkpoints.names import Names
from cbjax.checkpoints.narrow import is_narrow
from cbjax.checkpoints.sources import Part
from cbjax.models.decoder import Decoder
from cbjax.models.layers import Frozen, Linear
from cbjax.models.lora import Adapter
from cbjax.models.packing import replace_weight
from cbjax.parallel.meshes import outside_any_mesh, put, replicated
from cbjax.utils import checks
from cbjax_kernels.packed import expand, is_packed

ALL_LINEAR = "all-linear"  # PEFT's word for every projection but the head.
HEAD = "lm_head"
# What transformers does not have as linear layers.
NOT_PROJECTIONS = "embed_", "conv1d", "experts", "router", "mtp", "visual"


class Projection(NamedTuple):
    """One of Hugging Face's linear layers, which is some `parts` of one of ours.

    Attributes:
        name: Its module's in a checkpoint.
        path: That of `linear` in the decoder.
    """

    name: str
    path: str
    linear: Linear
    parts: tuple[Part, ...]
    outputs: int

    @property
    def key(self) -> str:
        """Its name among the adapters of `linear`."""
        return self.name.rpartition(".")[2]

    @property
    def inputs(self) -> int:
        return self.linear.weight.shape[-1]

    @property
    def adapter(self) -> Adapter | None:
        return self.linear.adapters.get(self.key)

    def attach(self, a: np.ndarray, b: np.ndarray, alpha: float) -> None:
        """Adapters are float32, whatever the base is, and every device has all of them."""
        sharding = replicated(jax.tree.leaves(self.linear.matrix)[0].sharding)
        own_a, own_b = (put(np.array(x, np.float32), sharding) for x in (a, b))
        adapters = {**self.linear.adapters, self.key: Adapter(own_a, own_b, alpha, self.parts)}
        self.linear.lora = nnx.Dict(adapters)

    def matches(self, target: str) -> bool:
        if target == ALL_LINEAR:
            return self.key != HEAD
        return any(f".{name}".endswith(f".{target}") for name in (self.name, self.path))


def projections(model: Decoder, names: Names | None = None) -> list[Projection]:
    """Those that can have an adapter. A tied head is the embedding, used as a linear map."""
    names, found = names or Names.find(model.config, ()), []
    for path, linear in nnx.iter_graph(model):
        modules = list(map(str, path))
        if not isinstance(linear, Linear) or modules[-1] in (HEAD, "gate", "score"):
            continue
        if not any(module.startswith(NOT_PROJECTIONS) for module in modules):
            for x in names.sources(".".join([*modules, "weight"]), linear.weight.shape):
                name, outputs = x.name.removesuffix(".weight"), math.prod(x.shape)
                outputs //= linear.weight.shape[-1]
                found.append(Projection(name, ".".join(modules), linear, x.parts, outputs))
    if not model.config.generates:
        return found
    name, head = names.head.removesuffix(".weight"), model.lm_head or model.embed_tokens
    return [*found, Projection(name, HEAD, head, ((),), model.config.vocab_size)]


@outside_any_mesh
def add_lora(
    model: Decoder, targets: str | Iterable[str], *, rank: int, alpha: float, seed: int = 0
) -> None:
    """Gives projections of a loaded model LoRA adapters, in place. At first they change nothing.

    They are `nnx.LoRAParam`s, so `wrt=nnx.LoRAParam` trains them alone.

    Args:
        targets: Hugging Face's names, or their ends, such as `q_proj`, `lm_head` or
            `layers.3.mlp.up_proj`. `all-linear` is every projection but the head.
        alpha: An adapter's product is multiplied by `alpha / rank`.
    """
    check_decoder("add_lora", model)
    rank = checks.integer(1)("rank", rank)
    alpha = checks.real("finite and above 0", lambda x: 0 < x < math.inf)("alpha", alpha)
    random = np.random.default_rng(checks.integer(0)("seed", seed))
    targets, available = checks.several(checks.text)("targets", targets), projections(model)
    for target in targets or [""]:
        if not any(x.matches(target) for x in available):
            known = ", ".join(sorted({x.key for x in available}))
            limit = "; routed experts take no adapters" * bool(model.config.mixtures)
            raise ValueError(f"the model has no projection {target!r}, only {known}{limit}")
    chosen = [x for x in available if any(map(x.matches, targets))]
    for x in chosen:
        if x.adapter:
            raise ValueError(f"{x.name} has an adapter already; call merge_lora first")
    for x in chosen:  # They start as PEFT's do.
        a = random.uniform(-1, 1, (rank, x.inputs)) * x.inputs**-0.5
        x.attach(a, np.zeros((x.outputs, rank)), alpha)


@outside_any_mesh
def merge_lora(model: Decoder) -> None:
    """Adds the adapters to their weights and removes them, in place.

    A tied head that has an adapter becomes a weight of its own, and a packed weight floats. A
    model in 16 bits becomes float32, since 16 bits would round most of a small adapter away.
    """
    check_decoder("merge_lora", model)
    adapted = [x for _, x in nnx.iter_graph(model) if isinstance(x, Linear) and x.adapters]
    if not adapted:
        raise ValueError("the model has no adapters to merge")
    _widen(model)
    if model.embed_tokens.adapters:
        adapted.remove(model.embed_tokens)
        adapted.append(untie_head(model))
    for linear in adapted:
        old = jax.tree.leaves(linear.matrix)[0]
        if is_packed(linear.matrix):  # Packing it again would round the adapters' change away.
            replace_weight(linear, put(merged_weight(linear), old.sharding))
        else:
            linear.weight.set_value(put(merged_weight(linear), old.sharding))
        del linear.lora


def _widen(model: Decoder) -> None:
    """Casts a model's 16-bit weights to float32, one at a time."""

    def widen(array: jax.Array) -> jax.Array:
        return array.astype(jnp.float32) if is_narrow(array) else array

    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param | Frozen):
            node.set_value(jax.tree.map(widen, node.get_value()))


def untie_head(model: Decoder) -> Linear:
    """Makes the head a module of its own, which takes the embedding's array and its adapter."""
    head = jax.tree.map(lambda x: x, model.embed_tokens)
    del model.embed_tokens.lora
    model.lm_head = nnx.data(head)
    model.config = dataclasses.replace(model.config, tied_head=False)
    for layer in [*model.layers, *(model.mtp.layers if model.config.draft_layer else ())]:
        layer.config = model.config
    return head


def merged_weight(linear: Linear) -> np.ndarray:
    """Its weight with its adapters added, on the host. If it has any or is packed, in float32."""
    matrix = linear.matrix
    weight = on_host(expand(matrix, jnp.float32) if is_packed(matrix) else matrix)
    weight = weight.astype(np.float32) if linear.adapters else weight
    for adapter in linear.adapters.values():
        a, b = (on_host(x[...]).astype(np.float32) for x in (adapter.a, adapter.b))
        for ranges, piece in adapter.pieces(adapter.scale * b.T, weight.shape[:-1]):
            weight[tuple(slice(x.start, x.stop) for x in ranges)] += np.tensordot(piece, a, (0, 0))
    return weight


def on_host(array: Any) -> np.ndarray:
    # By way of a copy, since JAX keeps an array's host value for as long as the array lives.
    return np.asarray(jnp.copy(array))


def check_decoder(function: str, model: Any) -> None:
    if not isinstance(model, Decoder):
        raise TypeError(f"{function} takes what load_model returns, not {type(model).__name__}")
