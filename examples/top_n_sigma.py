"""A new sampler option, top-n-sigma: only tokens within n standard deviations of the best remain.

The method is from Tang et al., "Top-nσ: Not All Logits Are You Need" (2024).

Usage: python examples/top_n_sigma.py [MODEL]
"""  # noqa: RUF002

import math
import sys

import jax.numpy as jnp

import cbjax

OFF = math.inf


def top_n_sigma(logits, token_ids, lengths, rows):
    """Bans the tokens whose logits lie more than a row's `n_sigma` deviations below its best."""
    deviation = logits.std(axis=1, where=jnp.isfinite(logits))
    lowest = logits.max(axis=1) - rows.args["n_sigma"] * deviation
    return jnp.where(logits < lowest[:, None], -jnp.inf, logits)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    widths = [1.0, OFF]
    sampling = [cbjax.SamplingParams(processor_args={"n_sigma": n}) for n in widths]
    config = cbjax.EngineConfig(logits_processors=[top_n_sigma], processor_args={"n_sigma": OFF})
    prompts = ["The tide comes in because"] * len(widths)
    completions = cbjax.generate(
        model, prompts, sampling, config=config, temperature=3.0, seed=0, max_new_tokens=20
    )
    for n, completion in zip(widths, completions, strict=True):
        print(f"n_sigma={n}: {completion.text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
