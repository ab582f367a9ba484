"""GRPO in one process, with one set of weights. The toy task is to go on with digits."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import cbjax

PROMPTS = ["My favourite is", "The answer:", "She wrote down", "Next comes"]
SAMPLES, NEW_TOKENS = 8, 6
CLIP = 0.2


def reward(completion: cbjax.Completion) -> float:
    return sum(map(str.isdigit, completion.text)) / max(len(completion.text), NEW_TOKENS)


def as_batch(rollouts: list[cbjax.Completion], rewards: np.ndarray) -> dict[str, np.ndarray]:
    """Padded on the right, to a length that does not change between steps."""
    shape = len(rollouts), max(len(x.prompt_ids) for x in rollouts) + NEW_TOKENS
    ids, logprobs, is_output = np.zeros(shape, np.int32), np.zeros(shape), np.zeros(shape, bool)
    for row, x in enumerate(rollouts):
        start, end = len(x.prompt_ids), len(x.prompt_ids) + len(x.token_ids)
        ids[row, :end] = x.prompt_ids + x.token_ids
        logprobs[row, start:end], is_output[row, start:end] = x.logprobs, True
    groups = rewards.reshape(-1, SAMPLES)  # Rollouts come by prompt, then by sample.
    advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-4)
    return {
        "ids": ids,
        "logprobs": logprobs[:, 1:],
        "is_output": is_output[:, 1:],
        "advantages": advantages.reshape(-1, 1),
    }


def loss(model: nnx.Module, batch: dict[str, jax.Array]) -> jax.Array:
    logits = cbjax.dense_logits(model, batch["ids"][:, :-1])
    logprobs = -optax.softmax_cross_entropy_with_integer_labels(logits, batch["ids"][:, 1:])
    ratio, advantages = jnp.exp(logprobs - batch["logprobs"]), batch["advantages"]
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    return -jnp.mean(gain, where=batch["is_output"])


@functools.partial(nnx.jit, donate_argnums=(0, 1))
def train(model: nnx.Module, optimizer: nnx.Optimizer, batch: dict[str, jax.Array]) -> None:
    optimizer.update(model, nnx.grad(loss)(model, batch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    arguments = parser.parse_args()

    model = cbjax.load_model(arguments.model, dtype="float32")
    # Before the engine, which sizes its pool by the memory that is left.
    optimizer = nnx.Optimizer(model, optax.adam(arguments.learning_rate), wrt=nnx.Param)
    sampling = {"n": SAMPLES, "temperature": 1.0, "max_new_tokens": NEW_TOKENS, "logprobs": 0}
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    with cbjax.Engine(model, dtype=dtype, max_model_len=64, token_buckets=[32]) as engine:
        for step in range(arguments.steps):
            rollouts = engine.generate(PROMPTS, **sampling, seed=step, progress=False)
            rewards = np.array([reward(x) for x in rollouts])
            print(f"step {step}: reward {rewards.mean():.3f}, such as {rollouts[0].text!r}")

            engine.sleep()
            train(model, optimizer, as_batch(rollouts, rewards))
            engine.update_weights(model)
            engine.wake()


if __name__ == "__main__":
    main()
