"""An architecture of your own in the engine: attention and the MLP side by side, as in GPT-J.

cbjax needs three things of the module: `spec`, `__call__` and `logits`.
"""

import jax.numpy as jnp
from flax import nnx

import cbjax

HEADS, KV_HEADS, HEAD_DIM = 4, 2, 16
WIDTH = HEADS * HEAD_DIM


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.LinearGeneral(WIDTH, (HEADS + 2 * KV_HEADS, HEAD_DIM), rngs=rngs)
        self.out = nnx.LinearGeneral((HEADS, HEAD_DIM), WIDTH, axis=(-2, -1), rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)


class ParallelTransformer(nnx.Module):
    def __init__(self, vocab_size: int, rngs: nnx.Rngs) -> None:
        self.spec = cbjax.ModelSpec(
            vocab_size=vocab_size,
            hidden_size=WIDTH,
            max_positions=128,
            layers=[
                cbjax.AttentionSpec(KV_HEADS, HEADS // KV_HEADS, HEAD_DIM, HEAD_DIM**-0.5, window)
                for window in (8, None)
            ],
        )
        self.tokens = nnx.Embed(vocab_size, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(self.spec.max_positions, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in self.spec.layers])
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, vocab_size, rngs=rngs)

    def __call__(self, token_ids, positions, attend):
        x = self.tokens(token_ids) + self.positions(positions)
        for layer, block in enumerate(self.blocks):
            y = block.norm(x)
            q, k, v = jnp.split(block.qkv(y), [HEADS, HEADS + KV_HEADS], axis=1)
            x += block.out(attend(layer, q, k, v)) + block.down(nnx.gelu(block.up(y)))
        return x

    def logits(self, hidden):
        return self.head(self.norm(hidden))


def main() -> None:
    model = ParallelTransformer(vocab_size=100, rngs=nnx.Rngs(0))
    with cbjax.Engine(model) as engine:
        (sample,) = engine.generate([1, 2, 3], max_new_tokens=20, temperature=1.0, logprobs=0)
    print("tokens:", sample.token_ids)

    # The same module, as a trainer would call it.
    ids = jnp.array(sample.prompt_ids + sample.token_ids)
    logprobs = nnx.log_softmax(nnx.jit(cbjax.dense_logits)(model, ids[:-1]))
    dense = logprobs[jnp.arange(len(ids) - 1), ids[1:]][-len(sample.token_ids) :]
    print(f"largest gap to the dense pass: {abs(dense - jnp.array(sample.logprobs)).max():.1e}")


if __name__ == "__main__":
    main()
