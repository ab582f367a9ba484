"""A router, and the experts that it sends each token to."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from cbjax.models.config import DecoderConfig, GroupedRouting, LayerConfig
from cbjax.models.layers import MLP, WHOLE, Hidden, Linear, WeightAxes, normalize, param
from cbjax_kernels import (
    ExpertLora,
    ExpertSpec,
    ExpertWeights,
    Routes,
    mix_adapted_experts,
    mix_experts,
    rowwise,
)
from cbjax_kernels.experts.xla import XlaExperts
from cbjax_kernels.indexing import take

Mix = Callable[..., Hidden]  # (spec, x, routes, weights), and the `ExpertLora` of adapted experts.
# Experts that replace a router's choice, except for tokens whose first entry is negative.
Forced = Int[Array, "tokens chosen"] | None


def mix_in_xla(
    spec: ExpertSpec,
    x: Hidden,
    routes: Routes,
    weights: ExpertWeights,
    lora: ExpertLora | None = None,
) -> Hidden:
    """Runs the experts with XLA, for a model that is called outside an engine."""
    backend = XlaExperts(jax.default_backend())
    if lora is None:
        return mix_experts(backend, spec, x, routes, weights)
    return mix_adapted_experts(backend, spec, x, routes, weights, lora)


def route(
    logits: Float[Array, "tokens experts"], chosen: int, normalized: bool, forced: Forced = None
) -> Routes:
    """Chooses each token's top experts. With `normalized`, a token's shares add up to one."""
    best, experts = jax.lax.top_k(logits, chosen)
    if forced is not None:
        experts = jnp.where(forced[:, :1] < 0, experts, forced)
        best = jnp.take_along_axis(logits, experts, axis=1)
    if normalized:
        return Routes(experts, rowwise().softmax(best))
    return Routes(experts, jnp.exp(best - rowwise().logsumexp(logits)))


def route_in_groups(
    scores: Float[Array, "tokens experts"], routing: GroupedRouting, chosen: int
) -> Int[Array, "tokens chosen"]:
    """Returns the best experts of the best groups."""
    by_group = scores.reshape(len(scores), routing.groups, -1)
    best, _ = jax.lax.top_k(by_group, routing.counted)
    _, groups = jax.lax.top_k(best.sum(axis=2), routing.chosen_groups)
    is_chosen = (groups[:, :, None] == jnp.arange(routing.groups)).any(axis=1)
    allowed = jnp.where(is_chosen[:, :, None], by_group, -jnp.inf)
    _, experts = jax.lax.top_k(allowed.reshape(scores.shape), chosen)
    return experts


class Experts(nnx.Module):
    """The MLPs of a mixture of experts, stacked on their first axis."""

    def __init__(
        self, config: DecoderConfig, spec: ExpertSpec, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        hidden = config.hidden_size
        bias = config.mlp_bias
        axes: WeightAxes = "experts", None, "expert_mlp"
        self.gate_up_proj = Linear((spec.count, 2, spec.inner, hidden), axes, dtype, rngs, bias)
        self.down_proj = Linear((spec.count, hidden, spec.inner), axes, dtype, rngs, bias)
        if bias:  # Added after the all-reduce, so each device needs every expert's bias.
            self.down_proj.bias = param(jnp.zeros((spec.count, hidden), dtype), WHOLE)
        self.spec = spec

    def __call__(self, x: Hidden, routes: Routes, mix: Mix) -> Hidden:
        gate_up = self.gate_up_proj
        down = self.down_proj
        bias = None if gate_up.bias is None else gate_up.bias[...]
        weights = ExpertWeights(gate_up.matrix, down.matrix, bias)
        if gate_up.adapters or down.adapters:
            y = mix(self.spec, x, routes, weights, ExpertLora(gate_up.changes(x), down.changes(x)))
        else:
            y = mix(self.spec, x, routes, weights)
        if down.bias is None:
            return y
        # Outside `mix`, where devices that divide an expert's width would each add the bias.
        total = y
        for expert, share in zip(routes.experts.T, routes.shares.T, strict=True):
            total = total + rowwise().rounded(take(down.bias[...], expert) * share[:, None])
        return total.astype(y.dtype)


class SparseMLP(nnx.Module):
    """A mixture of experts in the MLP's place. With an `mlp_size`, it has a shared expert too."""

    def __init__(
        self, config: DecoderConfig, layer: LayerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        assert layer.experts
        hidden = config.hidden_size
        self.gate = Linear((layer.experts.count, hidden), WHOLE, dtype, rngs, config.mlp_bias)
        self.experts = Experts(config, layer.experts, dtype, rngs)
        self.normalized = config.normalized_shares
        self.has_shared = bool(layer.mlp_size)
        if self.has_shared:
            self.shared_expert = MLP(config, layer.mlp_size, dtype, rngs)
        self.grouped = config.grouped_routing
        if self.grouped and self.grouped.scoring == "sigmoid":
            bias = param(jnp.zeros(layer.experts.count, jnp.float32), WHOLE)
            self.gate.e_score_correction_bias = bias
        if self.has_shared and not self.grouped:
            self.shared_expert_gate = Linear((1, hidden), WHOLE, dtype, rngs)

    def __call__(self, x: Hidden, mix: Mix, forced: Forced = None) -> Hidden:
        routes = self._route(self.gate(x, jnp.float32), forced)
        y = self.experts(x, routes, mix)
        if not self.has_shared:
            return y
        share = 1 if self.grouped else jax.nn.sigmoid(self.shared_expert_gate(x, jnp.float32))
        return (y + share * self.shared_expert(x)).astype(y.dtype)

    def _route(self, logits: Float[Array, "tokens experts"], forced: Forced) -> Routes:
        chosen = self.experts.spec.chosen
        if self.grouped is None:
            return route(logits, chosen, self.normalized, forced)
        if self.grouped.scoring == "sigmoid":
            scores = jax.nn.sigmoid(logits)
            ranked = scores + self.gate.e_score_correction_bias[...]
        else:
            scores = rowwise().softmax(logits)
            ranked = scores
        experts = route_in_groups(ranked, self.grouped, chosen)
        if forced is not None:
            experts = jnp.where(forced[:, :1] < 0, experts, forced)
        shares = jnp.take_along_axis(scores, experts, axis=1)
        if self.normalized:
            shares /= rowwise().total(shares) + 1e-20
        return Routes(experts, shares * self.grouped.scale)


class ScaledRouter(nnx.Module):
    """The router for experts beside the MLP, with a separate norm and a gain for each expert."""

    def __init__(
        self, config: DecoderConfig, spec: ExpertSpec, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.proj = Linear((spec.count, config.hidden_size), WHOLE, dtype, rngs)
        self.scale = param(jnp.ones(config.hidden_size, dtype), WHOLE)
        self.per_expert_scale = param(jnp.ones(spec.count, dtype), WHOLE)
        self.chosen = spec.chosen
        self.eps = config.norm_eps

    def __call__(self, x: Hidden, forced: Forced = None) -> Routes:
        scaled = normalize(x, self.eps) * self.scale[...] * x.shape[1] ** -0.5
        logits = self.proj(scaled.astype(x.dtype), jnp.float32)
        experts, shares = route(logits, self.chosen, normalized=True, forced=forced)
        return Routes(experts, shares * take(self.per_expert_scale[...], experts))
