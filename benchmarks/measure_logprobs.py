"""Measures how far sampled logprobs lie from the module's own dense pass and from transformers'."""

import argparse

import jax
import numpy as np
import torch
import transformers

import cbjax

QUESTIONS = "Why does the tide come in?", "Write a poem about rain.", "What is 17 times 23?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().model
    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    sampling = {"n": 4, "temperature": 1.0, "seed": 0, "max_new_tokens": 64, "ignore_eos": True}

    for dtype in "float32", "bfloat16":
        model = cbjax.load_model(source, dtype=dtype)
        rollouts = cbjax.generate(model, chats, **sampling, logprobs=0)
        length = max(len(x.prompt_ids + x.token_ids) for x in rollouts)
        gaps = {"its dense pass": [], "transformers in float32": []}
        for rollout in rollouts:
            ids = rollout.prompt_ids + rollout.token_ids
            ids = np.pad(ids, (0, length - len(ids)))
            ours = jax.jit(cbjax.dense_logits)(model, ids)
            with torch.no_grad():
                theirs = reference(torch.tensor(ids)[None]).logits[0].numpy()
            positions = len(rollout.prompt_ids) - 1 + np.arange(len(rollout.token_ids))
            for gap, logits in zip(gaps.values(), (ours, theirs), strict=True):
                logprobs = np.asarray(jax.nn.log_softmax(logits))[positions, rollout.token_ids]
                gap.extend(np.abs(logprobs - rollout.logprobs))
        for name, gap in gaps.items():
            print(f"{dtype} to {name}: mean {np.mean(gap):.1e}, most {max(gap):.1e}, of {len(gap)}")


if __name__ == "__main__":
    main()
