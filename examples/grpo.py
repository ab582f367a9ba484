"""GRPO in one process, with one module that trains and samples. The toy task is to write digits.

By default it trains LoRA adapters, and the base is the reference policy. With `--rank 0` it trains
all the weights, and keeps a copy for that. Every step is checkpointed, so the same command goes on
with a run that was killed, and gives the rewards that the unbroken run would.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import cbjax

PROMPTS = ["My favourite is", "The answer:", "She wrote down", "Next comes"]
SAMPLES = 8
NEW_TOKENS = 6
ROWS = 4  # Of a training step.
LENGTH = 64
CLIP = 0.2
KL_WEIGHT = 0.01
DTYPE = "float32" if jax.default_backend() == "cpu" else "bfloat16"  # To compute in.
# An importance ratio needs the logprobs of the distribution that was sampled from, which "raw"
# gives only at a temperature of 1.
ENGINE = {"dtype": DTYPE, "logprobs_mode": "processed", "max_model_len": 64, "token_buckets": [32]}


def reward(completion: cbjax.Completion) -> float:
    return sum(map(str.isdigit, completion.text)) / max(len(completion.text), NEW_TOKENS)


@nnx.jit
def reference_logprobs(model: nnx.Module, batch: cbjax.RolloutBatch, temperature: float):
    return cbjax.token_logprobs(model, batch, temperature=temperature, dtype=DTYPE, adapters=False)


def loss(model, batch, advantages, reference, temperature):
    """The clipped objective with a KL term, and figures to report."""
    logprobs = cbjax.token_logprobs(model, batch, temperature=temperature, dtype=DTYPE)
    ratio = jnp.exp(jnp.where(batch.is_output, logprobs - batch.logprobs, 0))
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    gap = jnp.where(batch.is_output, reference - logprobs, 0)
    kl = jnp.mean(jnp.exp(gap) - gap - 1, where=batch.is_output)
    figures = {"KL": kl, "off-policy": jnp.mean(jnp.abs(ratio - 1), where=batch.is_output)}
    return KL_WEIGHT * kl - jnp.mean(gain, where=batch.is_output), figures


@functools.partial(nnx.jit, donate_argnums=1)
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, *inputs) -> dict[str, jax.Array]:
    differentiated = nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt), has_aux=True)
    gradient, figures = differentiated(model, *inputs)
    optimizer.update(model, gradient)
    return figures


class Trainer:
    """A policy with its optimizer. Build it before the engine, which takes the free memory."""

    def __init__(self, model: nnx.Module, arguments: argparse.Namespace) -> None:
        self.model = model
        self.seed = arguments.seed
        self.temperature = arguments.temperature
        if arguments.rank:
            alpha = 2 * arguments.rank
            cbjax.add_lora(model, "all-linear", rank=arguments.rank, alpha=alpha, seed=self.seed)
            self.reference = model
        else:
            self.reference = cbjax.load_model(arguments.model, dtype=DTYPE)
        trained = nnx.LoRAParam if arguments.rank else nnx.Param
        rate = arguments.learning_rate or (1e-3 if arguments.rank else 3e-5)
        self.optimizer = nnx.Optimizer(model, optax.adam(rate), wrt=trained)

    def weights(self) -> nnx.State:
        """Those that are trained."""
        return nnx.state(self.model, self.optimizer.wrt)

    def sampling(self, draw: int) -> cbjax.SamplingParams:
        """The options of the run's nth draw. Its seed follows from that, so no key is stored."""
        return cbjax.SamplingParams(
            n=SAMPLES,
            temperature=self.temperature,
            max_new_tokens=NEW_TOKENS,
            logprobs=0,
            seed=int(np.random.default_rng([self.seed, draw]).integers(2**31)),
        )

    def learn_from(self, rollouts: list[cbjax.Completion]) -> str:
        """Trains on rollouts that come by prompt and then by sample, and returns a report."""
        rewards = np.array([reward(x) for x in rollouts], np.float32).reshape(-1, SAMPLES)
        spread = rewards.std(axis=1, keepdims=True) + 1e-4
        advantages = ((rewards - rewards.mean(axis=1, keepdims=True)) / spread).ravel()
        can_share = not self.model.config.recurrences
        packed = cbjax.pack(rollouts, length=LENGTH, rows=ROWS, share_prompts=can_share)
        # The number of rows varies, and the shape of these slices does not.
        for start in range(0, len(packed.token_ids), ROWS):
            batch = jax.tree.map(lambda x, start=start: x[start : start + ROWS], packed)
            reference = reference_logprobs(self.reference, batch, self.temperature)
            inputs = batch, advantages[batch.index], reference, self.temperature
            figures = train_step(self.model, self.optimizer, *inputs)
        figures = {"reward": rewards.mean(), **figures}
        return ", ".join(f"{name} {value:.4f}" for name, value in figures.items())

    def save(self, checkpoints: ocp.CheckpointManager, steps_done: int) -> None:
        checkpoints.save(steps_done, args=ocp.args.StandardSave(self._state()))

    def restore(self, checkpoints: ocp.CheckpointManager) -> int:
        """Loads the latest checkpoint, if there is one, and returns the steps that are done."""
        steps_done = checkpoints.latest_step() or 0
        if steps_done:
            state = checkpoints.restore(steps_done, args=ocp.args.StandardRestore(self._state()))
            # Orbax commits arrays to a device, and a mix with others makes `jit` compile twice.
            state = jax.device_put(jax.device_get(state))
            nnx.update(self.model, state["weights"])
            nnx.update(self.optimizer, state["optimizer"])
        return steps_done

    def _state(self) -> dict[str, nnx.State]:
        return {"weights": self.weights(), "optimizer": nnx.state(self.optimizer)}


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, help="By default 1e-3, or 3e-5 at rank 0.")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--output", type=Path, default="grpo-model", help="The folder to make.")
    parser.add_argument("--checkpoints", type=Path, help="By default OUTPUT-checkpoints.")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists; choose another --output")
    folder = arguments.checkpoints or Path(f"{arguments.output}-checkpoints")

    model = cbjax.load_model(arguments.model, dtype="float32")
    trainer = Trainer(model, arguments)
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(folder.absolute(), options=options) as checkpoints:
        first_step = trainer.restore(checkpoints)
        if first_step:
            print(f"Resuming from {folder}, at step {first_step}")
        with cbjax.Engine(model, weight_version=first_step, **ENGINE) as engine:
            engine.warmup()  # Or a batch of a new size would compile in some later round.
            for step in range(first_step, arguments.steps):
                rollouts = engine.generate(PROMPTS, trainer.sampling(step), progress=False)
                engine.sleep()
                report = trainer.learn_from(rollouts)
                engine.update_weights(trainer.weights(), version=step + 1)
                engine.wake()
                print(f"step {step}: {report}, {rollouts[0].text!r}", flush=True)
                trainer.save(checkpoints, step + 1)
    cbjax.save_model(model, arguments.output, format="peft" if arguments.rank else "hf")
    print(f"Saved {arguments.output}")


if __name__ == "__main__":
    main()
