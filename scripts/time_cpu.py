"""Times an engine on a CPU: its start-up, and its steps beside their matmuls alone."""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np

import cbjax
from cbjax.execution.runner import Runner
from cbjax_kernels import matmul

# It uses only released names, so that `PYTHONPATH` can give it an earlier release.
START_UP = """
import json, sys, time
import cbjax
model, overrides, prompts = json.loads(sys.argv[1])
start = time.perf_counter()
engine = cbjax.Engine(cbjax.load_model(model, config_overrides=overrides) if overrides else model)
engine.generate(prompts, max_new_tokens=48, ignore_eos=True, temperature=0)
print(json.dumps([time.perf_counter() - start, engine.stats().seconds["compile"]]))
"""
SAMPLING = {"max_new_tokens": 48, "ignore_eos": True, "temperature": 0}
RANDOM = np.random.default_rng(0)


def prompts(count: int) -> list[list[int]]:
    return [RANDOM.integers(100, 1000, n).tolist() for n in RANDOM.integers(32, 129, count)]


def time_start_up(model: str, earlier: str | None) -> None:
    batch = prompts(32)

    def run(what: str, cache: str, overrides: Any = None, **environment: str) -> None:
        command = [sys.executable, "-P", "-c", START_UP, json.dumps([model, overrides, batch])]
        environment = {**os.environ, "XDG_CACHE_HOME": cache, **environment}
        total, compiling = json.loads(subprocess.check_output(command, env=environment))
        print(f"{what}: {total:.1f} s to the answers, of which {compiling:.1f} s compile")

    with tempfile.TemporaryDirectory() as caches:
        run("cold", f"{caches}/own")
        run("warm", f"{caches}/own")
        run("cold, one layer", f"{caches}/one", {"num_hidden_layers": 1})
        if earlier:
            path = os.pathsep.join([earlier, f"{earlier}/kernels"])
            run("cold, the earlier release", f"{caches}/earlier", PYTHONPATH=path)


def products_alone(weights: list[jax.Array], rows: int) -> Callable[[], Any]:
    inputs = {w.shape[-1]: jax.numpy.ones((rows, w.shape[-1]), w.dtype) for w in weights}
    program = jax.jit(lambda weights, x: [matmul(x[w.shape[-1]], w, w.dtype) for w in weights])
    jax.block_until_ready(program(weights, inputs))
    return lambda: jax.block_until_ready(program(weights, inputs))


def time_steps(source: str, dtype: str) -> None:
    """Each program is timed right after its own matmuls, since the machine's speed drifts."""
    model = cbjax.load_model(source, dtype=dtype)
    layers = [weight for weight in jax.tree.leaves(model.layers) if weight.ndim > 1]
    head = [(model.lm_head or model.embed_tokens).weight[...]]
    products: dict[Any, Callable[[], Any]] = {}
    seconds: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    run = Runner._run

    def timed(runner: Runner, key: Any, *inputs: Any) -> Any:
        is_step = isinstance(key.kind, str)
        if key not in products:
            products[key] = products_alone(layers if is_step else head, key.size)
        alone, start = timeit.timeit(products[key], number=1), time.perf_counter()
        result = jax.block_until_ready(run(runner, key, *inputs))
        seconds[key.kind if is_step else "head"] += alone, time.perf_counter() - start
        return result

    with cbjax.Engine(model, prefix_cache=False) as engine:
        for batch in prompts(32), prompts(1):
            engine.generate(batch, **SAMPLING)
            seconds.clear()
            with mock.patch.object(Runner, "_run", timed):
                engine.generate(batch, **SAMPLING)
            seconds["all"] = sum(seconds.values(), np.zeros(2))
            shares = (f"{kind} {alone / whole:.0%}" for kind, (alone, whole) in seconds.items())
            print(f"{len(batch)} at once, the matmuls' share of the time: {', '.join(shares)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["start-up", "steps"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", help="For steps.")
    parser.add_argument("--earlier", help="For start-up, a checkout of an earlier release.")
    arguments = parser.parse_args()
    if arguments.what == "steps":
        time_steps(arguments.model, arguments.dtype)
    else:
        time_start_up(arguments.model, arguments.earlier)


if __name__ == "__main__":
    main()
