"""A change to attention with no change to a kernel: ALiBi, folded into the queries and the keys.

ALiBi adds `slope * (key position - query position)` to each score. The query's part is the same for
all its keys, so softmax drops it. The rest is a product of something of the head's and something of
the key's, so it fits in a few more columns of q and k.
"""

import jax.numpy as jnp
from flax import nnx

import cbjax

HEADS = 4
HEAD_DIM = 56
EXTRA = 8  # With these, a head has 64 columns, as the GPU's kernels need.
WIDTH = 64
SCALE = 1 / 8  # A power of two, like the slopes, so that 16-bit floats hold their ratio exactly.
BASE = 256  # bfloat16 holds the integers up to this, so a position is written in two such digits.


def attend_with_alibi(attend, layer, q, k, v, positions):
    """Attends with a bias of `slope * key position`. q, k and v are `[tokens, heads, head_dim]`."""
    slopes = 2.0 ** (-8 * jnp.arange(1, HEADS + 1) / HEADS)
    place_values = jnp.array([BASE, 1])
    digits = jnp.stack([positions // BASE, positions % BASE], axis=1)

    def widened(x, columns):
        extra = jnp.zeros((*x.shape[:2], EXTRA), x.dtype).at[:, :, :2].set(columns.astype(x.dtype))
        return jnp.concatenate([x, extra], axis=2)

    q = widened(q, slopes[:, None] * place_values / SCALE)
    k = widened(k, digits[:, None, :])
    v = widened(v, jnp.zeros(2))
    return attend(layer, q, k, v)[:, :, :HEAD_DIM]


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, HEAD_DIM), rngs=rngs)
        self.out = nnx.LinearGeneral((HEADS, HEAD_DIM), WIDTH, axis=(-2, -1), rngs=rngs)


class AlibiTransformer(nnx.Module):
    """A model of attention alone, which knows positions only through ALiBi."""

    def __init__(self, vocab_size: int, rngs: nnx.Rngs) -> None:
        attention = cbjax.AttentionSpec(HEADS, 1, HEAD_DIM + EXTRA, SCALE)
        self.spec = cbjax.ModelSpec(
            vocab_size=vocab_size, hidden_size=WIDTH, max_positions=1024, layers=[attention] * 2
        )
        self.tokens = nnx.Embed(vocab_size, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in self.spec.layers])

    def __call__(self, token_ids, positions, attend):
        x = self.tokens(token_ids)
        for layer, block in enumerate(self.blocks):
            q, k, v = jnp.unstack(block.qkv(block.norm(x)), axis=1)
            x += block.out(attend_with_alibi(attend, layer, q, k, v, positions))
        return x

    def logits(self, hidden):
        return self.tokens.attend(hidden)


def main() -> None:
    with cbjax.Engine(AlibiTransformer(vocab_size=100, rngs=nnx.Rngs(0))) as engine:
        (sample,) = engine.generate([1, 2, 3], max_new_tokens=20, temperature=1.0)
    print("tokens:", sample.token_ids)


if __name__ == "__main__":
    main()
