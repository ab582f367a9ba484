"""GRPO in one process, with one module that trains and samples. The toy task is to write digits.

By default it trains LoRA adapters, and the base is the reference policy. With `--rank 0` it trains
all the weights, and keeps a copy for that.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import cbjax

PROMPTS = ["My favourite is", "The answer:", "She wrote down", "Next comes"]
SAMPLES, NEW_TOKENS = 8, 6
CLIP, KL_WEIGHT = 0.2, 0.01
DTYPE = "float32" if jax.default_backend() == "cpu" else "bfloat16"  # To compute in.

Batch = dict[str, jax.Array | np.ndarray]


def reward(completion: cbjax.Completion) -> float:
    return sum(map(str.isdigit, completion.text)) / max(len(completion.text), NEW_TOKENS)


def as_batch(rollouts: list[cbjax.Completion], rewards: np.ndarray) -> Batch:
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
        "sampled": logprobs[:, 1:],
        "is_output": is_output[:, 1:],
        "advantages": advantages.reshape(-1, 1),
    }


@nnx.jit
def reference_logprobs(reference: nnx.Module, ids: np.ndarray) -> jax.Array:
    return cbjax.token_logprobs(reference, ids, dtype=DTYPE, adapters=False)


def loss(model: nnx.Module, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """The clipped objective with a KL term, and that term."""
    logprobs, is_output = cbjax.token_logprobs(model, batch["ids"], dtype=DTYPE), batch["is_output"]
    ratio = jnp.exp(jnp.where(is_output, logprobs - batch["sampled"], 0))
    advantages = batch["advantages"]
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    gap = jnp.where(is_output, batch["reference"] - logprobs, 0)
    kl = jnp.mean(jnp.exp(gap) - gap - 1, where=is_output)
    return KL_WEIGHT * kl - jnp.mean(gain, where=is_output), kl


@functools.partial(nnx.jit, donate_argnums=1)
def train(model: nnx.Module, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    gradient, kl = nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt), has_aux=True)(
        model, batch
    )
    optimizer.update(model, gradient)
    return kl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, help="By default 1e-3, or 3e-5 at rank 0.")
    parser.add_argument("--output", type=Path, default="grpo-model", help="The folder to make.")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists; choose another --output")

    model = cbjax.load_model(arguments.model, dtype="float32")
    if arguments.rank:
        cbjax.add_lora(model, "all-linear", rank=arguments.rank, alpha=2 * arguments.rank)
        trained, reference, rate = nnx.LoRAParam, model, 1e-3
    else:
        trained, reference, rate = nnx.Param, cbjax.load_model(arguments.model, dtype=DTYPE), 3e-5
    # Before the engine, which sizes its pool by the memory that is left.
    optimizer = nnx.Optimizer(model, optax.adam(arguments.learning_rate or rate), wrt=trained)
    sampling = {"n": SAMPLES, "temperature": 1.0, "max_new_tokens": NEW_TOKENS, "logprobs": 0}
    with cbjax.Engine(model, dtype=DTYPE, max_model_len=64, token_buckets=[32]) as engine:
        for step in range(arguments.steps):
            rollouts = engine.generate(PROMPTS, **sampling, seed=step, progress=False)
            rewards = np.array([reward(x) for x in rollouts])
            engine.sleep()
            batch = as_batch(rollouts, rewards)
            batch["reference"] = reference_logprobs(reference, batch["ids"])
            kl = train(model, optimizer, batch)
            engine.update_weights(nnx.state(model, trained))
            engine.wake()
            print(f"step {step}: reward {rewards.mean():.3f}, KL {kl:.3f}, {rollouts[0].text!r}")
    cbjax.save_model(model, arguments.output, format="peft" if arguments.rank else "hf")
    print(f"Saved {arguments.output}")


if __name__ == "__main__":
    main()
