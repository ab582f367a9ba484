"""Times a forward and backward pass on a CPU, beside transformers with gradient checkpointing.

transformers gets a row for each sample, and runs its head on the outputs alone.
"""

import argparse
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx

import cbjax

# Prompts, their tokens, each one's samples, and those samples' tokens.
WORKLOADS = {
    "shared": (4, 384, 8, 64),
    "unshared": (8, 384, 1, 64),
    "plain": (8, 1, 1, 255),
}
ROWS_AT_ONCE = 8  # transformers adds up the gradients of slices, to stay within memory.


def random_completions(workload: str, vocab_size: int) -> list[cbjax.Completion]:
    num_prompts, prompt_length, samples, output_length = WORKLOADS[workload]
    random = np.random.default_rng(0)
    prompts = random.integers(vocab_size, size=(num_prompts, prompt_length)).tolist()
    unset = [
        "stop_reason",
        "error",
        "logprobs",
        "top_logprobs",
        "prompt_logprobs",
        "prompt_top_logprobs",
    ]
    return [
        cbjax.Completion(
            text="",
            prompt_ids=prompt,
            token_ids=random.integers(vocab_size, size=output_length).tolist(),
            prompt_index=prompt_index,
            sample_index=sample_index,
            finish_reason="length",
            weight_versions=[0],
            version_starts=[0],
            timing=cbjax.Timing(first_token=None, total=0),
            **dict.fromkeys(unset),
        )
        for prompt_index, prompt in enumerate(prompts)
        for sample_index in range(samples)
    ]


def loss(model: nnx.Module, batch: cbjax.RolloutBatch) -> jax.Array:
    return -jnp.mean(cbjax.token_logprobs(model, batch), where=batch.is_output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workload", choices=WORKLOADS, default="shared")
    parser.add_argument("--runs", type=int, default=1)
    arguments = parser.parse_args()
    _, prompt_length, samples, output_length = WORKLOADS[arguments.workload]

    model = cbjax.load_model(arguments.model, dtype="float32")
    completions = random_completions(arguments.workload, model.config.vocab_size)
    length = prompt_length + samples * output_length
    batch = cbjax.pack(completions, length=length, share_prompts=True)
    step = jax.jit(jax.value_and_grad(loss)).lower(model, batch).compile()

    theirs = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    theirs.train().gradient_checkpointing_enable()
    theirs.get_input_embeddings().padding_idx = None  # It would drop that row's gradient.
    ids = torch.tensor([x.prompt_ids + x.token_ids for x in completions])
    results = {}

    def in_cbjax() -> None:
        results["cbjax"] = jax.block_until_ready(step(model, batch))

    def in_transformers(ids: torch.Tensor = ids) -> None:
        theirs.zero_grad()
        results["transformers"] = 0.0
        for rows in ids.split(ROWS_AT_ONCE):
            logits = theirs(rows[:, :-1], logits_to_keep=output_length, use_cache=False).logits
            outputs = rows[:, prompt_length:]
            mean = torch.nn.functional.cross_entropy(logits.flatten(0, 1), outputs.flatten())
            share = mean * len(rows) / len(ids)
            share.backward()
            results["transformers"] += share.item()

    in_cbjax()
    in_transformers(ids[:1])
    # In turn, since the machine's speed drifts.
    passes = in_cbjax, in_transformers
    runs = [[timeit.timeit(x, number=1) for x in passes] for _ in range(arguments.runs)]

    value, gradient = results["cbjax"]
    expected = theirs.get_input_embeddings().weight.grad.numpy()
    gap = np.linalg.norm(gradient.embed_tokens.weight[...] - expected) / np.linalg.norm(expected)
    print(f"losses: {value:.5f} and {results['transformers']:.5f}")
    print(f"relative gap between the embedding's gradients: {gap:.1e}")
    ours, reference = np.median(runs, axis=0)
    print(
        f"cbjax {ours:.1f} s, transformers {reference:.1f} s: {reference / ours:.2f} times as fast"
    )


if __name__ == "__main__":
    main()
