"""Times a forward and backward pass on a CPU, beside transformers with gradient checkpointing."""

import argparse
import timeit

import jax
import numpy as np
import torch
import transformers

import cbjax

BATCH = 8
LENGTH = 256
RUNS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().model
    model = cbjax.load_model(source, dtype="float32")
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=(BATCH, LENGTH))
    step = jax.jit(jax.value_and_grad(lambda x, ids: -cbjax.token_logprobs(x, ids).mean()))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
    theirs.gradient_checkpointing_enable()

    def in_cbjax() -> float:
        loss, _ = jax.block_until_ready(step(model, ids))
        return float(loss)

    def in_transformers() -> float:
        theirs.zero_grad()
        loss = theirs(torch.tensor(ids), labels=torch.tensor(ids), use_cache=False).loss
        loss.backward()
        return loss.item()

    print(f"losses: {in_cbjax():.5f} and {in_transformers():.5f}")
    # In turn, since the machine's speed drifts.
    runs = [[timeit.timeit(x, number=1) for x in (in_cbjax, in_transformers)] for _ in range(RUNS)]
    ours, reference = np.median(runs, axis=0)
    print(
        f"cbjax {ours:.1f} s, transformers {reference:.1f} s: {reference / ours:.2f} times as fast"
    )


if __name__ == "__main__":
    main()
