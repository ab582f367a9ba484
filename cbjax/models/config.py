"""The description of a decoder, from which its weights' shapes and its KV layout follow."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from cbjax.models.rotary import Rotary
from cbjax.models.vision_config import VisionConfig
from cbjax_kernels import AttentionSpec, ExpertSpec, RecurrenceSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

FULL = "full_attention"
SLIDING = "sliding_attention"
ACTIVATIONS = {  # From transformers' names to those of `jax.nn`.
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "relu": "relu",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Storage:
    """How a family's checkpoints name and shape their tensors. The defaults are Llama's.

    Attributes:
        roots: What the decoder's tensors may start with. The first that is found applies.
        renames: Pairs of a module's name here and in the checkpoint.
        older_names: More such pairs, which only some checkpoints have.
        stacked_qkv: One tensor holds Q, K and V, one after the other.
        stacked_gate_up: One tensor holds an MLP's gate and up projections.
        in_proj_by_head: A recurrent layer's projections are two tensors, in order of key head.
        transposed: A layer's matrices are `[inputs, outputs]`.
        interleaved_experts: Fused experts are transposed, and gate and up outputs alternate.
        may_transpose_experts: Fused experts are transposed if their shape says so.
        idle: A pattern for tensors that are stored but never used.
    """

    roots: tuple[str, ...] = ("model.language_model.", "language_model.model.", "model.")
    renames: tuple[tuple[str, str], ...] = ()
    older_names: tuple[tuple[str, str], ...] = ()
    stacked_qkv: bool = False
    stacked_gate_up: bool = False
    in_proj_by_head: bool = False
    transposed: bool = False
    interleaved_experts: bool = False
    may_transpose_experts: bool = False
    idle: str = "inv_freq"

    @property
    def spellings(self) -> list[dict[str, str]]:
        """The distinct renamings to try: without the older names, then with them."""
        spellings = dict.fromkeys([self.renames, self.renames + self.older_names])
        return [dict(pairs) for pairs in spellings]


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """One layer's shape, and where its K and V come from.

    Attributes:
        mlp_size: The width of the MLP that all tokens pass through. May be 0 with `experts`.
        kv_from: The earlier layer whose K and V this layer reuses, if any.
        k_projects_v: One projection gives K and V, which differ once normalized and rotated.
    """

    attention: AttentionSpec | RecurrenceSpec
    rotary: Rotary | None
    mlp_size: int
    kv_from: int | None = None
    k_projects_v: bool = False
    experts: ExpertSpec | None = None

    @property
    def projections(self) -> tuple[str, ...]:
        """The projections that are fused into `qkv_proj`, in order."""
        if self.kv_from is not None:
            return ("q_proj",)
        return ("q_proj", "k_proj") if self.k_projects_v else ("q_proj", "k_proj", "v_proj")


@dataclasses.dataclass(frozen=True)
class GroupedRouting:
    """DeepSeek's way to route: within the best groups of experts.

    The shares are the scores times `scale`. A shared expert then has no gate.

    Attributes:
        scoring: With V3's sigmoids, the choice adds a bias, and a group counts its two best
            experts. With V2's softmax there is no bias, and a group counts its best.
    """

    groups: int
    chosen_groups: int
    scale: float
    scoring: Literal["sigmoid", "softmax"] = "sigmoid"

    @property
    def counted(self) -> int:
        """The experts whose scores add up to their group's."""
        return 2 if self.scoring == "sigmoid" else 1

    def check(self, experts: int) -> None:
        """Raises `ValueError` unless so many experts can form the groups."""
        can_choose = 0 < (self.chosen_groups or 0) <= (self.groups or 0)
        if not can_choose or experts % self.groups or experts // self.groups < self.counted:
            raise ValueError(
                f"{experts} experts cannot form {self.groups} groups, "
                f"to choose {self.chosen_groups}"
            )


@dataclasses.dataclass(frozen=True)
class LatentHeads:
    """The heads of latent attention, beyond what its `AttentionSpec` says.

    Attributes:
        query_rank: The width that the queries' projection passes through, if any.
        key_dim, value_dim: What a latent expands to in each head. The rotated key is not counted.
        interleaved: Rotary pairs are neighbours, and not half a head apart.
    """

    query_rank: int | None
    key_dim: int
    value_dim: int
    interleaved: bool


@dataclasses.dataclass(frozen=True)
class LongContext:
    """The rotary embedding that a model has from its usual length limit to `max_positions`."""

    rotary: Rotary
    max_positions: int


@dataclasses.dataclass(frozen=True)
class Classifier:
    """The head of a `...ForSequenceClassification`. It reads the last token that is not padding."""

    labels: int
    pad_token_id: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A decoder's shape, and the features in which its family departs from Llama.

    Attributes:
        mlp_gate: The MLP's activation gates a second projection.
        normalized_shares: A token's shares of its experts add up to one.
        parallel_experts: Experts run beside the MLP, with separate norms, and do not replace it.
        latent_heads: Set if the layers have latent attention.
        sinks: Each head of attention has a learned score for attending to nothing.
        attention_gate: Each head of Q has a paired head, which gates the head's result.
        layer_norm: Norms subtract the mean, and have a bias.
        norm_offset: A constant that is added to the weights of every norm.
        qk_norm: What Q and K are normalized over: each head, or the whole projection.
        norm_places: Whether attention and the MLP have a norm before them, after them, or both.
        layer_scalar: Each layer's result is multiplied by a stored number.
        learned_positions: An embedding of each position is added to its token's.
        per_layer_table: The (vocabulary, width) of a further embedding that each layer gets.
        draft_layer: The layer for multi-token prediction, if loaded. Equal to one of `layers`.
        vision: The vision tower, if loaded.
        logit_cap: Logits become `logit_cap * tanh(logits / logit_cap)`.
        generates: The model has a head over the vocabulary. A classifier or a backbone has none.
    """

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    max_positions: int
    norm_eps: float
    tied_head: bool
    activation: str = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    mlp_gate: bool = True
    normalized_shares: bool = True
    grouped_routing: GroupedRouting | None = None
    parallel_experts: bool = False
    latent_heads: LatentHeads | None = None
    sinks: bool = False
    attention_gate: bool = False
    layer_norm: bool = False
    qk_norm: Literal["head", "projection"] | None = None
    v_norm: bool = False
    norm_offset: float = 0
    norm_places: Literal["before", "after", "around"] = "before"
    layer_scalar: bool = False
    embedding_scale: float = 1
    learned_positions: bool = False
    per_layer_table: tuple[int, int] | None = None
    long_context: LongContext | None = None
    draft_layer: LayerConfig | None = None
    vision: VisionConfig | None = None
    logit_cap: float | None = None
    generates: bool = True
    classifier: Classifier | None = None
    storage: Storage = dataclasses.field(default_factory=Storage)

    @property
    def attentions(self) -> dict[int, AttentionSpec]:
        """The attention layers' specs by index. Every other layer is in `recurrences`."""
        specs = (layer.attention for layer in self.layers)
        return {i: spec for i, spec in enumerate(specs) if isinstance(spec, AttentionSpec)}

    @property
    def recurrences(self) -> dict[int, RecurrenceSpec]:
        """The recurrent layers' specs by index."""
        specs = (layer.attention for layer in self.layers)
        return {i: spec for i, spec in enumerate(specs) if isinstance(spec, RecurrenceSpec)}

    @property
    def rotaries(self) -> list[Rotary | None]:
        """The layers' distinct rotary embeddings, in order."""
        return list(dict.fromkeys(layer.rotary for layer in self.layers))

    @property
    def mixtures(self) -> set[ExpertSpec]:
        """The shapes of the layers' experts."""
        return {layer.experts for layer in self.layers if layer.experts}

    @property
    def expert_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.experts]

    def check_generates(self) -> None:
        """Raises `ValueError` for a model that has no logits over the vocabulary."""
        if self.generates:
            return
        kind = "a sequence classifier" if self.classifier else "a bare backbone"
        call = "classify" if self.classifier else "embed"
        raise ValueError(
            f"the model is {kind}, so it has no logits and does not generate text; "
            f"use engine.{call} or cbjax.dense_hidden, or a ...ForCausalLM checkpoint"
        )

    def for_length(self, max_model_len: int | None) -> Self:
        """Returns the config for a length limit, with `long_context` applied if necessary."""
        long = self.long_context
        if long is None or (max_model_len or 0) <= self.max_positions:
            return self
        extended = self.with_layers(lambda _, layer: dataclasses.replace(layer, rotary=long.rotary))
        return dataclasses.replace(extended, max_positions=long.max_positions, long_context=None)

    def with_draft_layer(self) -> Self:
        """Adds the draft layer of Qwen3.5 or Qwen3-Next, shaped like a full-attention layer."""
        if not self.recurrences:
            raise ValueError("only Qwen3.5 and Qwen3-Next have mtp; use speculation='ngram'")
        return dataclasses.replace(self, draft_layer=self.layers[min(self.attentions)])

    def with_layers(self, change: Callable[[int, LayerConfig], LayerConfig]) -> Self:
        """Returns a copy in which each layer is replaced by `change(index, layer)`."""
        layers = itertools.starmap(change, enumerate(self.layers))
        return dataclasses.replace(self, layers=tuple(layers))

    def with_experts(
        self, count: int, chosen: int, inner: int, mlp_size: int | None = 0, **gate: Any
    ) -> Self:
        """Gives every layer `count` experts of width `inner`, and each token `chosen` of them.

        Args:
            mlp_size: The width of the MLP beside the experts. None keeps each layer's width.
            gate: Further fields of `ExpertSpec`.
        """
        is_valid = count and chosen and inner and 0 < chosen <= count
        if not is_valid:
            raise ValueError(f"a token cannot choose {chosen} of {count} experts of width {inner}")
        experts = dataclasses.replace(ExpertSpec(count, chosen, inner, self.activation), **gate)

        def sparse(index: int, layer: LayerConfig) -> LayerConfig:
            size = layer.mlp_size if mlp_size is None else mlp_size
            return dataclasses.replace(layer, experts=experts, mlp_size=size)

        return self.with_layers(sparse)

    @classmethod
    def from_transformers(
        cls,
        config: PreTrainedConfig,
        layer_types: Sequence[str] | None = None,
        *,
        scale: float | None = None,
        soft_cap: float | None = None,
        partial_rotary: bool = False,
        **features: Any,
    ) -> Self:
        """Reads the fields that families spell alike. `scale` and `soft_cap` are attention's.

        With `partial_rotary`, only the first `partial_rotary_factor` of a head is rotated.
        """
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        kinds = layer_types or [FULL] * config.num_hidden_layers
        if unknown := set(kinds) - {FULL, SLIDING}:
            raise ValueError(f"layer type {min(unknown)!r} is not supported")
        ropes = {kind: _rope_parameters(config, kind) for kind in kinds}

        def layer(layer_config: PreTrainedConfig, kind: str) -> LayerConfig:
            heads = layer_config.num_attention_heads
            kv_heads = layer_config.num_key_value_heads
            if heads % kv_heads:
                raise ValueError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
            size = getattr(layer_config, "head_dim", None) or layer_config.hidden_size // heads
            window = layer_config.sliding_window if kind == SLIDING else None
            group = heads // kv_heads
            spec = AttentionSpec(kv_heads, group, size, scale or size**-0.5, window, soft_cap)
            rope = dict(ropes[kind])
            rotated = size
            if partial_rotary:
                rotated = int(size * rope.pop("partial_rotary_factor", 1))
            # Some models have only experts.
            mlp_size = getattr(layer_config, "intermediate_size", 0)
            return LayerConfig(spec, Rotary.from_parameters(rope, rotated), mlp_size)

        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            layers=tuple(layer(config.per_layer_config[i], kind) for i, kind in enumerate(kinds)),
            max_positions=min(_max_positions(config, rope) for rope in ropes.values()),
            norm_eps=config.rms_norm_eps,
            tied_head=getattr(config, "tie_word_embeddings", False),
            activation=activation_named(activation),
            **features,
        )


def activation_named(name: str) -> str:
    """Returns the name in `jax.nn` of one of transformers' activations."""
    if name not in ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported, only {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _rope_parameters(config: PreTrainedConfig, layer_type: str) -> dict[str, Any]:
    rope = dict(config.rope_parameters.get(layer_type, config.rope_parameters))
    if rope["rope_type"] in ("yarn", "longrope") and rope.get("factor") is None:
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope


def _max_positions(config: PreTrainedConfig, rope: dict[str, Any]) -> int:
    """Returns the length limit. Qwen's YaRN recipe leaves `max_position_embeddings` unscaled."""
    if rope["rope_type"] == "longrope":  # The limit for the short factors.
        return min(config.max_position_embeddings, rope["original_max_position_embeddings"])
    if rope["rope_type"] != "yarn":
        return config.max_position_embeddings
    extended = int(rope["factor"] * rope["original_max_position_embeddings"])
    return max(config.max_position_embeddings, extended)
