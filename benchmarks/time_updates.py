"""Times rollouts whose weights are updated every few steps, with and without `keep_kv`."""

import argparse
import itertools
import statistics
import time

import jax
import numpy as np

import cbjax

SAMPLES = 8
NEW_TOKENS = 192
PROMPT_TOKENS = 64
STEPS_BETWEEN_UPDATES = 16
WAYS = {"no updates": None, "keep_kv": True, "exact": False}


def roll_out(engine, models, prompt, keep_kv):
    """Returns the tokens computed, the seconds in all, and the seconds of the updates."""
    computed = engine.stats().computed_tokens
    updating = 0.0
    start = time.perf_counter()
    engine.add_request(
        prompt, n=SAMPLES, max_new_tokens=NEW_TOKENS, ignore_eos=True, temperature=1.0, seed=0
    )
    steps = 0
    while engine.has_unfinished():
        engine.step()
        steps += 1
        is_due = steps % STEPS_BETWEEN_UPDATES == 0 and engine.has_unfinished()
        if is_due and keep_kv is not None:
            before = time.perf_counter()
            engine.update_weights(next(models), keep_kv=keep_kv)
            updating += time.perf_counter() - before
    return engine.stats().computed_tokens - computed, time.perf_counter() - start, updating


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--exact", action="store_true", help="Also time updates without keep_kv.")
    options = parser.parse_args()
    model = cbjax.load_model(options.model)
    trained = jax.block_until_ready(jax.tree.map(lambda weight: weight * 1.001, model))
    models = itertools.cycle([trained, model])
    random = np.random.default_rng(0)
    results = {way: [] for way in WAYS if options.exact or way != "exact"}
    with cbjax.Engine(model, kv_cache_bytes=2**28) as engine:
        for _ in range(options.rounds + 1):  # The first round compiles.
            for way, runs in results.items():
                prompt = random.integers(100, 1000, PROMPT_TOKENS).tolist()
                runs.append(roll_out(engine, models, prompt, WAYS[way]))
    plain_seconds = statistics.median(seconds for _, seconds, _ in results["no updates"][1:])
    for way, runs in results.items():
        computed, seconds, updating = map(statistics.median, zip(*runs[1:], strict=True))
        print(
            f"{way}: {computed:,.0f} tokens computed, {SAMPLES * NEW_TOKENS / seconds:.0f} tok/s, "
            f"{plain_seconds / seconds:.2f} of the speed without updates; "
            f"the updates took {updating:.2f} s of {seconds:.2f}"
        )


if __name__ == "__main__":
    main()
