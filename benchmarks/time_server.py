"""Times the same requests through `Engine.generate` and through a server, with a client for each.

It needs the serve extra.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import cbjax
from benchmarks.serving import launched

LENGTHS = np.linspace(32, 128, 32, dtype=int)
NEW_TOKENS = 48
RUNS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    random = np.random.default_rng(0)
    with (
        cbjax.Engine(model) as engine,
        launched(model) as (server, _),
        ThreadPoolExecutor(len(LENGTHS)) as clients,
    ):

        def generate(prompts: list[list[int]]) -> None:
            engine.generate(
                prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True, temperature=0, progress=False
            )

        def served(prompts: list[list[int]], stream: bool = False) -> None:
            def ask(prompt: list[int]) -> None:
                body = {
                    "prompt": prompt,
                    "max_tokens": NEW_TOKENS,
                    "ignore_eos": True,
                    "temperature": 0,
                    "stream": stream,
                }
                _, text = server.ask("/v1/completions", body)
                assert '"length"' in text

            list(clients.map(ask, prompts))

        def rate(way) -> float:
            """Returns the tokens a second of the first run that compiles nothing."""
            while True:
                before = engine.stats().compiles, server.metrics()["compiles_total"]
                # New prompts keep the prefix cache from helping.
                prompts = [random.integers(3, 256, length).tolist() for length in LENGTHS]
                start = time.perf_counter()
                way(prompts)
                seconds = time.perf_counter() - start
                if before == (engine.stats().compiles, server.metrics()["compiles_total"]):
                    return len(prompts) * NEW_TOKENS / seconds

        ways = {"generate": generate, "served": served, "streamed": lambda x: served(x, True)}
        runs = [list(map(rate, ways.values())) for _ in range(RUNS)]
    baseline = statistics.median(run[0] for run in runs)
    for name, rates in zip(ways, zip(*runs, strict=True), strict=True):
        middle = statistics.median(rates)
        spread = f"{min(rates):.0f} to {max(rates):.0f}"
        print(f"{name}: {middle:.0f} tok/s ({spread}), {middle / baseline:.0%} of generate")


if __name__ == "__main__":
    main()
