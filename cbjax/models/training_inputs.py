"""Checks the arguments of the training pass, and makes a batch of sequences of them."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from cbjax.models.context import TokenArgs
from cbjax.models.dense_pass import Sequences
from cbjax.models.forward import has_layers
from cbjax.models.protocol import Module, config_of
from cbjax.models.rollout_batch import RolloutBatch
from cbjax.models.rollout_images import RolloutImages
from cbjax.utils import checks


class TrainingInputs(NamedTuple):
    """A call's arrays, checked. All start with the batch axes of `token_ids`, which may be none."""

    token_ids: Array
    segment_ids: Array | None
    experts: Array | None
    model_args: dict[str, Array]

    @classmethod
    def checked(
        cls,
        model: Module,
        token_ids: ArrayLike,
        segment_ids: ArrayLike | None = None,
        routed_experts: ArrayLike | None = None,
        model_args: Mapping[str, ArrayLike] | None = None,
    ) -> Self:
        ids = _checked_ids(token_ids)
        segments = None if segment_ids is None else _checked_segments(ids, segment_ids)
        _check_length(model, ids, segments)
        experts = None if routed_experts is None else _checked_experts(model, ids, routed_experts)
        args = {} if model_args is None else _checked_args(ids, model_args)
        return cls(ids, segments, experts, args)

    def sequences(self) -> Sequences:
        """Returns the inputs with one batch axis."""
        *batch_shape, length = self.token_ids.shape
        rows = self.token_ids.reshape(-1, length)
        if self.segment_ids is None:
            positions = jnp.broadcast_to(jnp.arange(length), rows.shape)
        else:
            positions = _positions(self.segment_ids.reshape(rows.shape))

        experts = self.experts
        if experts is not None:  # A completion has none for its last token.
            experts = experts.reshape(len(rows), *experts.shape[-3:])
            lacking = length - experts.shape[1]
            experts = jnp.pad(experts, [(0, 0), (0, lacking), (0, 0), (0, 0)], constant_values=-1)

        args = TokenArgs()
        for name, values in self.model_args.items():
            by_row = values.reshape(len(rows), *values.shape[len(batch_shape) :])
            args[name] = jnp.repeat(by_row, length, axis=0)
        return Sequences(rows, positions, args, experts)

    def before_each(self, x: Array) -> Array:
        """Gives each token the entry of `x` of the token that it is predicted from."""
        return jnp.roll(x, 1, axis=1)


class PackedInputs(NamedTuple):
    """What the training pass reads of a `RolloutBatch`, checked against a model."""

    token_ids: Array
    positions: Array
    previous: Array
    seen_until: Array
    segments: Array
    experts: Array | None
    model_args: dict[str, Array]
    images: RolloutImages | None

    @classmethod
    def checked(cls, model: Module, batch: RolloutBatch) -> Self:
        if batch.shares_prompts and config_of(model).recurrences:
            raise ValueError(
                "a model with recurrent layers cannot share prompts; pack with share_prompts=False"
            )
        ids = _checked_ids(batch.token_ids)
        if ids.ndim != 2:
            raise ValueError(
                f"a batch's token_ids must be [rows, length], not {ids.shape}; "
                "take one row as the slice [i : i + 1]"
            )
        if isinstance(batch.positions, np.ndarray):
            _check_limit(model, batch.positions.max() + 1)
        if batch.images:
            batch.images.check(config_of(model))
        routed = batch.routed_experts
        return cls(
            token_ids=ids,
            positions=jnp.asarray(batch.positions),
            previous=jnp.asarray(batch.previous),
            seen_until=jnp.asarray(batch.seen_until),
            segments=jnp.asarray(batch.segments),
            experts=None if routed is None else _checked_experts(model, ids, routed),
            model_args=_checked_args(ids, batch.model_args),
            images=jax.tree.map(jnp.asarray, batch.images),
        )

    def sequences(self) -> Sequences:
        args = TokenArgs()
        for name, by_segment in self.model_args.items():
            args[name] = jax.lax.collapse(_take_in_rows(by_segment, self.segments), 0, 2)
        return Sequences(
            self.token_ids, self.positions, args, self.experts, self.seen_until, self.images
        )

    def before_each(self, x: Array) -> Array:
        """Gives each token the entry of `x` of the token that it is predicted from."""
        return _take_in_rows(x, self.previous)


def checked_candidates(candidates: ArrayLike, result_shape: tuple[int, ...]) -> Array:
    ids = jnp.asarray(candidates)
    if ids.shape[:-1] != result_shape or not jnp.issubdtype(ids.dtype, jnp.integer):
        expected = ", ".join(map(str, result_shape))
        raise ValueError(
            f"candidates must be integers of shape ({expected}, k), like the logprobs, "
            f"not {jax.typeof(ids)}"
        )
    return ids.astype(jnp.int32)  # A narrower type may not hold the size of the vocabulary.


def check_temperature(temperature: ArrayLike) -> None:
    if jnp.ndim(temperature):
        raise ValueError(f"temperature must be one number, not of shape {jnp.shape(temperature)}")
    if not isinstance(temperature, jax.core.Tracer):
        checks.real("finite and above 0", lambda x: 0 < x < math.inf)("temperature", temperature)


def _take_in_rows(x: Array, columns: Array) -> Array:
    return jax.vmap(lambda row, indices: row[indices])(x, columns)


def _positions(segments: Array) -> Array:
    """Returns each token's position within its segment."""
    index = jnp.arange(segments.shape[-1])
    starts = jnp.where(segments != jnp.roll(segments, 1, axis=-1), index, 0)
    return index - jax.lax.cummax(starts, axis=segments.ndim - 1)


def _checked_ids(token_ids: ArrayLike) -> Array:
    if isinstance(token_ids, RolloutBatch):
        raise TypeError("only token_logprobs takes a RolloutBatch")
    ids = jnp.asarray(token_ids)
    if not ids.ndim or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"token_ids must be integers of shape [..., length], not {jax.typeof(ids)}"
        )
    return ids.astype(jnp.int32)


def _checked_segments(ids: Array, segment_ids: ArrayLike) -> Array:
    segments = jnp.asarray(segment_ids)
    if segments.shape != ids.shape or jnp.issubdtype(segments.dtype, jnp.inexact):
        raise ValueError(
            f"segment_ids must be integers of shape {ids.shape}, not {jax.typeof(segments)}"
        )
    return segments


def _check_length(model: Module, ids: Array, segments: Array | None) -> None:
    """Holds each sequence to the model's positions, as far as its length is known."""
    limit = config_of(model).max_positions
    length = ids.shape[-1]
    if length > limit and segments is not None:
        longest = _positions(segments).max() + 1
        if isinstance(longest, jax.core.Tracer):
            return
        length = int(longest)
    _check_limit(model, length)


def _check_limit(model: Module, length: int) -> None:
    limit = config_of(model).max_positions
    if length > limit:
        raise ValueError(f"{length} tokens exceed the model's {limit} positions")


def _checked_experts(model: Module, ids: Array, routed_experts: ArrayLike) -> Array:
    config = config_of(model)
    if not (config.mixtures and has_layers(model)):
        raise ValueError("routed_experts needs a loaded model that has experts")
    experts = jnp.asarray(routed_experts)
    (spec,) = config.mixtures
    *batch, length = ids.shape
    shapes = [(*batch, n, len(config.expert_layers), spec.chosen) for n in (length - 1, length)]
    if experts.shape not in shapes or not jnp.issubdtype(experts.dtype, jnp.integer):
        raise ValueError(
            f"routed_experts must be integers of shape {shapes[0]}, not {jax.typeof(experts)}"
        )
    if isinstance(routed_experts, np.ndarray) and routed_experts.max(initial=0) >= spec.count:
        raise ValueError(f"routed_experts has {routed_experts.max()}, of {spec.count} experts")
    return experts.astype(jnp.int32)


def _checked_args(ids: Array, model_args: Mapping[str, ArrayLike]) -> dict[str, Array]:
    batch_shape = ids.shape[:-1]
    args = {}
    for name, value in checks.mapping("model_args", model_args).items():
        args[name] = jnp.asarray(value)
        if args[name].shape[: len(batch_shape)] != batch_shape:
            raise ValueError(
                f"model_args[{name!r}] must have a value for each row, so its shape must start "
                f"with {batch_shape}, not be {args[name].shape}"
            )
    return args
