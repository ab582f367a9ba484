"""The vision tower of Qwen3-VL and Qwen3.5. Attributes are named as in their checkpoints."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from cbjax.images import PromptImage
from cbjax.models.layers import WHOLE, LayerNorm, Linear, activate
from cbjax.models.rotary import Phases, Rotary
from cbjax.models.vision_config import VisionConfig

NDArray = np.ndarray | Array
PatchStates = Float[Array, "patches hidden"]

CHANNELS = 3
SCORES_AT_ONCE = 2**23
FEWEST_QUERIES = 64


class ImageTokens(NamedTuple):
    """The tower's input: the tokens of some images end to end, and then padding.

    Attributes:
        cells: A token's row and column in its image.
        grids: The rows and columns of its image.
        owners: The number of its image, or -1 in padding.
    """

    squares: UInt8[NDArray, "*rows tokens side side 3"]
    cells: Int[NDArray, "*rows tokens 2"]
    grids: Int[NDArray, "*rows tokens 2"]
    owners: Int[NDArray, "*rows tokens"]

    @classmethod
    def of(cls, images: Sequence[PromptImage], tokens: int, side: int) -> Self:
        """Lays images out in NumPy arrays of `tokens` entries."""
        squares = np.zeros((tokens, side, side, CHANNELS), np.uint8)
        cells = np.zeros((tokens, 2), np.int32)
        grids = np.ones((tokens, 2), np.int32)
        owners = np.full(tokens, -1, np.int32)
        start = 0
        for number, image in enumerate(images):
            span = slice(start, start + image.tokens)
            squares[span] = image.squares.reshape(-1, side, side, CHANNELS)
            cells[span] = image.cells()
            grids[span] = image.grid
            owners[span] = number
            start = span.stop
        return cls(squares, cells, grids, owners)


class PatchEmbedding(nnx.Module):
    """A linear map of each patch's pixels. Checkpoints store it as a convolution."""

    def __init__(self, config: VisionConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        inputs = CHANNELS * config.frames * config.patch_size**2
        self.config = config
        self.proj = Linear((config.hidden_size, inputs), WHOLE, dtype, rngs, bias=True)

    def __call__(self, squares: Array, dtype: DTypeLike) -> PatchStates:
        config = self.config
        merge = config.merge_size
        size = config.patch_size
        patches = squares.reshape(-1, merge, size, merge, size, CHANNELS)
        patches = patches.transpose(0, 1, 3, 5, 2, 4).reshape(-1, CHANNELS, 1, size * size)
        scale = np.array(config.preprocessing.scale, np.float32)[:, None, None]
        offset = np.array(config.preprocessing.offset, np.float32)[:, None, None]
        frames = jnp.repeat((patches * scale + offset).astype(dtype), config.frames, axis=2)
        return self.proj(frames.reshape(len(frames), -1))


class VisionAttention(nnx.Module):
    """Attention in which a patch sees all the patches of its image."""

    def __init__(self, config: VisionConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        hidden = config.hidden_size
        self.heads = config.heads
        self.qkv = Linear((3 * hidden, hidden), WHOLE, dtype, rngs, bias=True)
        self.proj = Linear((hidden, hidden), WHOLE, dtype, rngs, bias=True)

    def __call__(self, x: PatchStates, phases: Phases, owners: Array) -> PatchStates:
        patches = len(x)
        q, k, v = jnp.unstack(self.qkv(x).reshape(patches, 3, self.heads, -1), axis=1)
        keys = phases.rotate(k).swapaxes(0, 1)
        values = v.swapaxes(0, 1)
        product = functools.partial(
            jnp.einsum, precision="highest", preferred_element_type=jnp.float32
        )

        @jax.checkpoint  # So that a gradient keeps no scores.
        def attend(block: tuple[Array, Array]) -> Array:
            queries, query_owners = block
            scores = product("qhd,hkd->hqk", queries, keys) * q.shape[-1] ** -0.5
            scores = jnp.where(query_owners[:, None] == owners, scores, -jnp.inf)
            weights = jax.nn.softmax(scores).astype(x.dtype)
            return product("hqk,hkd->hqd", weights, values).swapaxes(0, 1).astype(x.dtype)

        size = queries_at_once(self.heads, patches)

        def in_blocks(array: Array) -> Array:
            padding = [(0, -patches % size)] + [(0, 0)] * (array.ndim - 1)
            return jnp.pad(array, padding, "edge").reshape(-1, size, *array.shape[1:])

        attended = jax.lax.map(attend, (in_blocks(phases.rotate(q)), in_blocks(owners)))
        return self.proj(attended.reshape(-1, x.shape[1])[:patches])


def queries_at_once(heads: int, patches: int) -> int:
    """Returns the size of attention's blocks of queries, which keep its memory linear."""
    fitting = max(SCORES_AT_ONCE // (heads * patches), FEWEST_QUERIES)
    return min(2 ** (fitting.bit_length() - 1), patches)


class VisionMLP(nnx.Module):
    """A block's feed-forward part."""

    def __init__(self, config: VisionConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        shape = config.mlp_size, config.hidden_size
        self.activation = config.activation
        self.linear_fc1 = Linear(shape, WHOLE, dtype, rngs, bias=True)
        self.linear_fc2 = Linear(shape[::-1], WHOLE, dtype, rngs, bias=True)

    def __call__(self, x: PatchStates) -> PatchStates:
        return self.linear_fc2(activate(self.activation, self.linear_fc1(x)).astype(x.dtype))


class VisionBlock(nnx.Module):
    """One layer of the tower."""

    def __init__(self, config: VisionConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.norm1 = LayerNorm(config, config.hidden_size, dtype)
        self.attn = VisionAttention(config, dtype, rngs)
        self.norm2 = LayerNorm(config, config.hidden_size, dtype)
        self.mlp = VisionMLP(config, dtype, rngs)

    def __call__(self, x: PatchStates, phases: Phases, owners: Array) -> PatchStates:
        x += self.attn(self.norm1(x), phases, owners)
        return x + self.mlp(self.norm2(x))


class Merger(nnx.Module):
    """Maps a token's patches to the decoder's width. Its norm spans one patch, or all of them."""

    def __init__(
        self, config: VisionConfig, dtype: DTypeLike, rngs: nnx.Rngs, norms_each_patch: bool
    ) -> None:
        width = config.hidden_size * config.merge_size**2
        self.width = width
        self.norm = LayerNorm(config, config.hidden_size if norms_each_patch else width, dtype)
        self.linear_fc1 = Linear((width, width), WHOLE, dtype, rngs, bias=True)
        self.linear_fc2 = Linear((config.output_size, width), WHOLE, dtype, rngs, bias=True)

    def __call__(self, x: PatchStates) -> Float[Array, "tokens output"]:
        normed = self.norm(x.reshape(-1, self.norm.weight.shape[0]))
        inner = self.linear_fc1(normed.reshape(-1, self.width)).astype(jnp.float32)
        return self.linear_fc2(jax.nn.gelu(inner, approximate=False).astype(x.dtype))


class VisionTower(nnx.Module):
    """The encoder that turns an image's pixels into the vectors of its tokens."""

    def __init__(self, config: VisionConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        merger = functools.partial(Merger, config, dtype, rngs)
        self.config = config
        self.patch_embed = PatchEmbedding(config, dtype, rngs)
        self.pos_embed = Linear((config.table_side**2, config.hidden_size), WHOLE, dtype, rngs)
        self.blocks = nnx.List([VisionBlock(config, dtype, rngs) for _ in range(config.depth)])
        self.merger = merger(norms_each_patch=True)
        self.deepstack_merger_list = nnx.List(
            [merger(norms_each_patch=False) for _ in config.deepstack]
        )

    def __call__(self, images: ImageTokens) -> Float[Array, "tokens levels output"]:
        """Returns each token's embedding, and then its vectors for the decoder's first layers."""
        config = self.config
        squares, cells, grids, owners = map(jnp.asarray, images)
        merge = config.merge_size
        within_token = np.indices((merge, merge)).reshape(2, -1).T
        patch_cells = (cells[:, None] * merge + within_token).reshape(-1, 2)
        patch_grids = jnp.repeat(grids * merge, merge**2, axis=0)
        patch_owners = jnp.repeat(owners, merge**2)

        x = self.patch_embed(squares, self.merger.norm.weight.dtype)
        x += self._learned_positions(patch_cells, patch_grids).astype(x.dtype)
        phases = self._phases(patch_cells)
        # The blocks are traced once, and a gradient computes each again. The partial is a new
        # function, so that JAX's cache of traces hides no edit.
        run_block = jax.jit(jax.checkpoint(functools.partial(VisionBlock.__call__)))
        deepstack = []
        for index, block in enumerate(self.blocks):
            x = run_block(block, x, phases, patch_owners)
            if index in config.deepstack:
                deepstack.append(self.deepstack_merger_list[config.deepstack.index(index)](x))
        return jnp.stack([self.merger(x), *deepstack], axis=1)

    def _learned_positions(self, cells: Array, grids: Array) -> PatchStates:
        """Stretches the table over each image, bilinearly and with aligned corners."""
        side = self.config.table_side
        points = cells * (side - 1) / jnp.maximum(grids - 1, 1)
        total = jnp.zeros((), jnp.float32)
        for corner in np.ndindex(2, 2):
            neighbours = jnp.floor(points) + np.array(corner)
            weights = (1 - jnp.abs(points - neighbours)).prod(axis=1, keepdims=True)
            row, column = neighbours.astype(jnp.int32).clip(max=side - 1).T
            total += weights * self.pos_embed.rows(row * side + column)
        return total

    def _phases(self, cells: Array) -> Phases:
        """Gives half of a head's frequencies to a patch's row, and half to its column."""
        head_dim = self.config.hidden_size // self.config.heads
        rope = {"rope_type": "default", "rope_theta": self.config.rope_theta}
        frequencies = Rotary.from_parameters(rope, head_dim // 2).frequencies
        positions = jnp.repeat(cells, len(frequencies), axis=1)
        return Rotary(2 * frequencies, amplitude=1).phases(positions)
