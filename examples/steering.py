"""Activation steering, with a vector for each request. All the requests share one batch.

Usage: python examples/steering.py [MODEL]
"""

import sys

import jax.numpy as jnp
import numpy as np
import transformers

import cbjax


def steer(hidden, context):
    """Adds each token's vector to the hidden states, after its request's layer."""
    is_due = context.args["layer"] == context.layer
    return hidden + jnp.where(is_due[:, None], context.args["vector"], 0)


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = cbjax.load_model(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    layer = len(model.layers) // 2

    def last_hidden(text):
        (hidden,) = cbjax.dense_hidden(model, tokenizer.encode(text), layers=[layer])
        return np.asarray(hidden[-1], np.float32)

    direction = last_hidden("I feel happy") - last_hidden("I feel sad")

    cbjax.add_hook(model, steer)
    defaults = {"vector": np.zeros_like(direction), "layer": layer}
    strengths = [-1.0, 0.0, 1.0]
    sampling = [cbjax.SamplingParams(model_args={"vector": x * direction}) for x in strengths]
    with cbjax.Engine(model, model_args=defaults) as engine:
        prompts = ["Today I feel"] * len(strengths)
        completions = engine.generate(prompts, sampling, max_new_tokens=20, temperature=0)
    for strength, completion in zip(strengths, completions, strict=True):
        print(f"{strength:+.0f}: {completion.text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
