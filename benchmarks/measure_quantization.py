"""Measures what FP8 weights and FP8 KV cost in accuracy, against the same engine without them."""

import argparse
from pathlib import Path

import numpy as np

import cbjax

QUESTIONS = "Why does the tide come in?", "Write a poem about rain.", "What is 17 times 23?"
VARIANTS = {
    "FP8 weights": {"quantization": "fp8"},
    "FP8 KV": {"kv_dtype": "float8_e4m3fn"},
    "both": {"quantization": "fp8", "kv_dtype": "float8_e4m3fn"},
    "float32": {"dtype": "float32"},
}
WINDOW = 512
WINDOWS = 12


def prose() -> str:
    """Returns text from Python's reference manual, which every installation has."""
    from pydoc_data.topics import topics

    return "\n\n".join(text[:1500] for _, text in sorted(topics.items()))


def scores(engine: cbjax.Engine, sequences: list[list[int]], starts: list[int]) -> np.ndarray:
    contexts = [ids[:start] for ids, start in zip(sequences, starts, strict=True)]
    rests = [ids[start:] for ids, start in zip(sequences, starts, strict=True)]
    return np.concatenate([score.logprobs for score in engine.score(contexts, rests)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="For the perplexity. Unset, Python's manual.")
    arguments = parser.parse_args()
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    sampling = {"n": 4, "temperature": 1.0, "seed": 0, "max_new_tokens": 64, "ignore_eos": True}

    with cbjax.Engine(arguments.model, dtype="bfloat16") as engine:
        document = arguments.text.read_text() if arguments.text else prose()
        ids = engine.tokenizer.encode(document, verbose=False)
        windows = [ids[at : at + WINDOW] for at in range(0, len(ids) - 1, WINDOW)][:WINDOWS]
        rollouts = engine.generate(chats, **sampling)
        samples = [x.prompt_ids + x.token_ids for x in rollouts]
        starts = [len(x.prompt_ids) for x in rollouts]
        text = scores(engine, windows, [1] * len(windows))
        sampled = scores(engine, samples, starts)
    base = np.exp(-text.mean())
    print(f"bfloat16: perplexity {base:.3f} on {len(text)} tokens; {len(sampled)} sampled tokens")

    for name, changes in VARIANTS.items():
        options = {"dtype": "bfloat16"} | changes
        with cbjax.Engine(arguments.model, **options) as engine:
            perplexity = np.exp(-scores(engine, windows, [1] * len(windows)).mean())
            gap = np.abs(scores(engine, samples, starts) - sampled)
        print(
            f"{name}: perplexity {perplexity:.3f} ({perplexity / base - 1:+.2%}); "
            f"gap in the sampled tokens' logprobs: mean {gap.mean():.3f}, most {gap.max():.2f}"
        )


if __name__ == "__main__":
    main()
