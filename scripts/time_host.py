"""Times the host alone, with a GPU's settings and a device that answers at once.

On a CPU, real programs would share the host's cores and flush its caches, which a card does not.
"""

import argparse
import itertools
import time
from unittest import mock

import numpy as np
from flax import nnx

import cbjax
from cbjax.bench.shapes import TINY, shape
from cbjax.execution.runner import Runner
from cbjax.execution.steps import LastHidden
from cbjax.models.decoder import Decoder
from cbjax.planning.defaults import GPU

FIELDS = "page_size", "max_batch_tokens", "max_batch_requests", "async_batching"
VOCAB = 128256
RANDOM = np.random.default_rng(0)
TOKENS = itertools.cycle(RANDOM.zipf(1.1, (1000, GPU.max_batch_requests)) % VOCAB)
ENDS = LastHidden(*np.zeros((3, 1)))


def prompts(count: int) -> list[list[int]]:
    return [RANDOM.integers(256, size=n).tolist() for n in RANDOM.integers(32, 129, count)]


def host_work(engine: cbjax.Engine, tokens: int, streaming: bool) -> np.ndarray:
    """The milliseconds and the steps that a full batch takes."""
    before, batch = engine.stats(), prompts(GPU.max_batch_requests)
    if streaming:
        for prompt in batch:
            engine.add_request(prompt, max_new_tokens=tokens)
        while engine.has_unfinished():
            engine.step()
    else:
        engine.generate(batch, max_new_tokens=tokens)
    old, new = ([1e3 * x.seconds["host"], sum(x.steps.values())] for x in (before, engine.stats()))
    return np.subtract(new, old)


def time_steps(engine: cbjax.Engine, tokens: int, streaming: bool) -> tuple[float, float]:
    """A mean step of steady decoding, and one of a whole run, with its admissions and endings."""
    short, long = (host_work(engine, count, streaming) for count in (16, tokens))
    return np.divide(*long - short), np.divide(*long)


def time_queue(engine: cbjax.Engine, count: int) -> float:
    queue, start = prompts(count), time.perf_counter()
    engine.generate(queue, max_new_tokens=32)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--queue", type=int, default=5120)
    arguments = parser.parse_args()
    model = Decoder(
        shape("Llama-3.1-8B", **TINY | {"vocab_size": VOCAB, "hidden_size": 32}),
        "float32",
        nnx.Rngs(0),
    )
    with (
        cbjax.Engine(model, **{name: getattr(GPU, name) for name in FIELDS}) as engine,
        mock.patch.multiple(
            Runner, _run=lambda *_: ENDS, _sample=lambda *_, **__: (next(TOKENS), None)
        ),
    ):
        for streaming, calls in (False, "generate"), (True, "step"):
            runs = [time_steps(engine, arguments.tokens, streaming) for _ in range(5)]
            for what, times in zip(("steady", "whole run"), np.sort(runs, axis=0).T, strict=True):
                spread = f"from {times[0]:.2f} to {times[-1]:.2f}"
                print(f"{calls}, {what}: {np.median(times):.2f} ms a step, {spread}")
        short, long = (time_queue(engine, arguments.queue * n) for n in (1, 10))
        print(f"queue: {short:.2f} s, and {long / short:.1f} times that for ten times the requests")


if __name__ == "__main__":
    main()
