"""Adds LoRA adapters to a decoder by Hugging Face's names for its projections, and merges them."""

import dataclasses
import enum
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from cbjax.checkpoints.names import TOWER_ROOT, Names
from cbjax.checkpoints.narrow import is_narrow
from cbjax.models.decoder import Decoder
from cbjax.models.layers import Frozen, Linear
from cbjax.models.lora import Adapter, Parts, TableAdapter, pieces
from cbjax.models.packing import replace_weight
from cbjax.parallel.meshes import outside_any_mesh, put, replicated
from cbjax.utils import checks
from cbjax_kernels.packed import expand, is_packed

ALL_LINEAR = "all-linear"  # PEFT's word for every projection but the head.
HEAD = "lm_head"
GATE_AND_UP = {"gate_proj", "up_proj"}
# Modules whose weights are not among the `projections`. The head is added by itself.
NOT_PROJECTIONS = {HEAD, "score", "conv1d", "mtp", "pos_embed"}


class Kind(enum.StrEnum):
    """The kinds of weight that take adapters."""

    PROJECTION = enum.auto()
    HEAD = enum.auto()
    TABLE = enum.auto()
    ROUTER = enum.auto()
    EXPERTS = enum.auto()
    TOWER = enum.auto()  # A projection of the vision tower.


class Factors(NamedTuple):
    """One projection's adapter on the host, in float32. `name` is for messages."""

    name: str
    path: str
    key: str
    a: np.ndarray
    b: np.ndarray
    alpha: float

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        return *self.b.shape[:-1], self.a.shape[-1]

    @property
    def is_on_tower(self) -> bool:
        return self.path.startswith(TOWER_ROOT)


class Projection(NamedTuple):
    """One of Hugging Face's linear layers, which is some `parts` of one of ours.

    A projection of the routed experts is that of them all, as transformers fuses them.

    Attributes:
        name: Its module's in a checkpoint.
        path: That of `linear` in the decoder.
        matrix_shape: (outputs, inputs), and ahead of those the number of any experts.
        layers: For experts, the names of their single linear layers, in an older checkpoint.
    """

    name: str
    path: str
    kind: Kind
    linear: Linear
    parts: Parts
    matrix_shape: tuple[int, ...]
    layers: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """Its name among the adapters of `linear`."""
        is_renamed = self.kind in (Kind.TABLE, Kind.ROUTER, Kind.EXPERTS)
        return (self.path if is_renamed else self.name).rpartition(".")[2]

    @property
    def adapter(self) -> Adapter | None:
        return self.linear.adapters.get(self.key)

    def factors(self, a: ArrayLike, b: ArrayLike, alpha: float) -> Factors:
        """Copies a pair of arrays for this projection."""
        wide_a = np.array(a, np.float32, order="C")
        wide_b = np.array(b, np.float32, order="C")
        return Factors(self.name, self.path, self.key, wide_a, wide_b, alpha)

    def attach(self, factors: Factors) -> None:
        """Adapters are float32, whatever the base is, and every device has all of them."""
        like = jax.tree.leaves(self.linear.matrix)[0]

        def placed(array: np.ndarray) -> Any:
            if isinstance(like, jax.ShapeDtypeStruct):
                return jax.ShapeDtypeStruct(array.shape, array.dtype)
            return put(array, replicated(like.sharding))

        kind = TableAdapter if self.kind == Kind.TABLE else Adapter
        adapter = kind(placed(factors.a), placed(factors.b), factors.alpha, self.parts)
        self.linear.lora = nnx.Dict({**self.linear.adapters, self.key: adapter})

    def matches(self, target: str) -> bool:
        names = [self.name, self.path]
        if self.kind == Kind.EXPERTS:
            experts = self.path.rpartition(".")[0]
            halves = GATE_AND_UP if self.key == "gate_up_proj" else ()
            names += [experts, *(f"{experts}.{half}" for half in halves)]
        return any(f".{name}".endswith(f".{target}") for name in names)


def projections(model: Decoder, names: Names | None = None) -> list[Projection]:
    """Lists those that can have an adapter. A tied head is the embedding, used as a linear map."""
    names = names or Names.find(model.config, ())
    found = []
    for path, linear in nnx.iter_graph(model):
        modules = list(map(str, path))
        if isinstance(linear, Linear) and NOT_PROJECTIONS.isdisjoint(modules):
            found += _projections_of(linear, modules, names)
    if not model.config.generates:
        return found
    head = model.lm_head or model.embed_tokens
    name = names.head.removesuffix(".weight")
    return [*found, Projection(name, HEAD, Kind.HEAD, head, ((),), head.weight.shape)]


def _projections_of(linear: Linear, modules: list[str], names: Names) -> list[Projection]:
    path = ".".join(modules)
    shape = linear.weight.shape
    inputs = shape[-1]
    sources = names.sources(f"{path}.weight", shape)
    stored = [source.name.removesuffix(".weight") for source in sources]
    if "experts" in modules:
        fused, *_ = dataclasses.replace(names, stored=()).sources(f"{path}.weight", shape)
        matrices = shape[0], math.prod(shape[1:-1]), inputs
        layers = () if stored == [fused.name] else tuple(stored)
        return [Projection(fused.name, path, Kind.EXPERTS, linear, ((),), matrices, layers)]
    kind = Kind.PROJECTION
    if path.startswith(TOWER_ROOT):
        kind = Kind.TOWER
    elif modules[-1].startswith("embed_"):
        kind = Kind.TABLE
    elif modules[-1] == "gate" or "router" in modules:
        kind = Kind.ROUTER
    return [
        Projection(name, path, kind, linear, x.parts, (math.prod(x.shape) // inputs, inputs))
        for name, x in zip(stored, sources, strict=True)
    ]


def choose(available: list[Projection], targets: Sequence[str]) -> list[Projection]:
    """Returns the projections that some targets name, and refuses a target that names none.

    A target reaches tables, routers, routed experts and the tower only if it names nothing else.
    """
    usual = [x for x in available if x.kind in (Kind.PROJECTION, Kind.HEAD)]
    chosen: set[str] = set()
    for target in targets or [""]:
        if target == ALL_LINEAR:
            found = [x for x in usual if x.kind == Kind.PROJECTION]
        else:
            found = [x for x in usual if x.matches(target)]
            found = found or [x for x in available if x.matches(target)]
        if not found:
            keys = sorted({x.key for x in usual})
            others = {"experts" if x.kind == Kind.EXPERTS else x.key for x in available}
            known = ", ".join([*keys, *sorted(others.difference(keys))])
            raise ValueError(f"the model has no projection {target!r}, only {known}")
        parent, dot, last = target.rpartition(".")
        lacks_half = last in GATE_AND_UP and any(
            parent + dot + x not in targets for x in GATE_AND_UP
        )
        if lacks_half and found[0].kind == Kind.EXPERTS:
            raise ValueError("the experts' gate_proj and up_proj share an adapter, so name both")
        chosen.update(x.name for x in found)
    return [x for x in available if x.name in chosen]


def linear_at(model: Decoder, path: str) -> Linear:
    """Returns the linear map that a projection's `path` names."""
    if path == HEAD:
        return model.lm_head or model.embed_tokens
    node: object = model
    for step in path.split("."):
        node = node[int(step)] if isinstance(node, nnx.List) else getattr(node, step, None)
    if not isinstance(node, Linear):
        raise ValueError(f"the model has no linear map at {path}")
    return node


def attach(model: Decoder, adapters: Sequence[Factors]) -> None:
    """Gives a decoder, or its shapes, these adapters."""
    adapters = for_loaded_parts(model, adapters)
    if adapters:
        for projection, factors in zip(places_of(model, adapters), adapters, strict=True):
            projection.attach(factors)


def for_loaded_parts(model: Decoder, adapters: Iterable[Factors]) -> list[Factors]:
    """Leaves out the vision tower's adapters if the model has no tower, and so takes no images."""
    return [x for x in adapters if model.config.vision or not x.is_on_tower]


def places_of(model: Decoder, adapters: Iterable[Factors]) -> list[Projection]:
    """Returns each adapter's projection, and refuses an adapter that does not fit."""
    available = {(x.path, x.key): x for x in projections(model)}
    places = []
    for factors in adapters:
        place = available.get((factors.path, factors.key))
        if place is None or place.matrix_shape != factors.matrix_shape:
            found = f"one of {place.matrix_shape}" if place else "no such projection"
            raise ValueError(
                f"the adapter on {factors.name} is for a weight of {factors.matrix_shape}, "
                f"and the model has {found}"
            )
        places.append(place)
    return places


def factors_of(model: Decoder, names: Names | None = None) -> list[Factors]:
    """Copies a decoder's adapters to the host."""
    return [
        x.factors(adapter.a.get_value(), adapter.b.get_value(), adapter.alpha)
        for x in projections(model, names)
        if (adapter := x.adapter)
    ]


def digest_of(adapters: Iterable[Factors]) -> str:
    """Returns a hash of all that some adapters compute."""
    hasher = hashlib.sha256()
    for x in sorted(adapters, key=lambda x: (x.path, x.key)):
        hasher.update(repr((x.path, x.key, x.a.shape, x.b.shape, float(x.alpha))).encode())
        hasher.update(x.a.data)
        hasher.update(x.b.data)
    return hasher.hexdigest()


@outside_any_mesh
def add_lora(
    model: Decoder, targets: str | Iterable[str], *, rank: int, alpha: float, seed: int = 0
) -> None:
    """Gives projections of a loaded model LoRA adapters, in place. At first they change nothing.

    They are `nnx.LoRAParam`s, so `wrt=nnx.LoRAParam` trains them alone.

    Args:
        targets: Hugging Face's names, or their ends, such as `q_proj`, `lm_head` or
            `layers.3.mlp.up_proj`. `all-linear` is every projection but the head, the routers
            and the routed experts, which `lm_head`, `gate` and `experts` name. It leaves the
            vision tower alone.
        alpha: An adapter's product is multiplied by `alpha / rank`.
    """
    check_decoder("add_lora", model)
    rank = checks.integer(1)("rank", rank)
    alpha = checks.real("finite and above 0", lambda x: 0 < x < math.inf)("alpha", alpha)
    random = np.random.default_rng(checks.integer(0)("seed", seed))
    chosen = choose(projections(model), checks.several(checks.text)("targets", targets))
    for x in chosen:
        if x.adapter:
            raise ValueError(f"{x.name} has an adapter already; call merge_lora first")
    for x in chosen:  # They start as PEFT's do.
        *experts, outputs, inputs = x.matrix_shape
        if x.kind == Kind.TABLE:
            a = random.normal(size=(rank, inputs))
        else:
            a = random.uniform(-1, 1, (*experts, rank, inputs)) * inputs**-0.5
        x.attach(x.factors(a, np.zeros((*experts, outputs, rank)), alpha))


@outside_any_mesh
def merge_lora(model: Decoder) -> None:
    """Adds the adapters to their weights and removes them, in place.

    A tied head becomes a weight of its own if it or the embedding has an adapter, and a packed
    weight becomes floats. A model in 16 bits becomes float32, since 16 bits would round most of a
    small adapter away.
    """
    check_decoder("merge_lora", model)
    if not nnx.state(model, nnx.LoRAParam):
        raise ValueError("the model has no adapters to merge")
    _widen(model)
    if model.config.tied_head and model.embed_tokens.adapters:
        untie_head(model)
    adapted = [x for _, x in nnx.iter_graph(model) if isinstance(x, Linear) and x.adapters]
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
    """Makes the head a module of its own, which takes the embedding's array and its own adapter."""
    head = jax.tree.map(lambda x: x, model.embed_tokens)
    for linear, is_head in (head, True), (model.embed_tokens, False):
        kept = {key: x for key, x in linear.adapters.items() if (key == HEAD) == is_head}
        del linear.lora
        if kept:
            linear.lora = nnx.Dict(kept)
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
        weight += weight_change(weight.shape, adapter.parts, a, adapter.scale * b)
    return weight


def weight_change(shape: tuple[int, ...], parts: Parts, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns `b @ a` in its parts of a weight of this shape, with zeros elsewhere."""
    has_experts = a.ndim == 3
    if has_experts:
        return (b @ a).reshape(shape)
    change = np.zeros(shape, np.float32)
    for ranges, piece in pieces(parts, b.T, shape[:-1]):
        change[tuple(slice(x.start, x.stop) for x in ranges)] = np.tensordot(piece, a, (0, 0))
    return change


def on_host(array: Any) -> np.ndarray:
    # By way of a copy, since JAX keeps an array's host value for as long as the array lives.
    return np.asarray(jnp.copy(array))


def check_decoder(function: str, model: Any) -> None:
    if not isinstance(model, Decoder):
        raise TypeError(f"{function} takes what load_model returns, not {type(model).__name__}")
