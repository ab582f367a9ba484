"""A logits processor of your own: no pair of tokens may occur twice.

Usage: python examples/logits_processor.py [MODEL]
"""

import sys

import jax.numpy as jnp

import cbjax


def no_repeated_pairs(logits, token_ids, lengths):
    """Bans whatever has followed a row's last token before. It runs under jit, on all rows."""
    rows = jnp.arange(len(logits))[:, None]
    last = token_ids[rows, lengths[:, None] - 1]
    is_known = jnp.arange(1, token_ids.shape[1]) < lengths[:, None]
    follows_last = is_known & (token_ids[:, :-1] == last)
    return logits.at[rows, token_ids[:, 1:]].add(jnp.where(follows_last, -jnp.inf, 0))


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    config = cbjax.EngineConfig(logits_processors=[no_repeated_pairs])
    prompt = "one two one two one two one"
    (completion,) = cbjax.generate(model, prompt, config=config, max_new_tokens=30, temperature=0)
    print(prompt + completion.text)


if __name__ == "__main__":
    main(*sys.argv[1:])
