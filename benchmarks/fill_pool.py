"""Fills a default pool, with the largest batch and every option on, and checks the memory plan.

It runs Llama-3.1-8B's shape on random weights, and fails if the allocator's peak exceeds the plan.
`--tiny` runs a small model instead, to check the script on any device.
"""

import argparse

import jax
import numpy as np

import cbjax
from cbjax.bench.shapes import TINY, random_model, shape
from cbjax.engine import startup
from cbjax.utils.units import GIB, MIB

EVERY_OPTION = cbjax.SamplingParams(
    temperature=0.8,
    top_k=50,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    logit_bias={5: 1.0},
    min_new_tokens=4,
    ignore_eos=True,
    logprobs=2,
    prompt_logprobs=0,
)
SMALL = {"kv_cache_bytes": MIB // 2, "token_buckets": (64,), "max_batch_requests": 8}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    device = jax.devices()[0]
    changes = TINY if tiny else {}
    options = SMALL if tiny else {}
    model = random_model(shape("Llama-3.1-8B", **changes), "bfloat16")
    jax.block_until_ready(model)
    before = device.memory_stats()
    config = cbjax.EngineConfig(host_cache_bytes=GIB, **options)
    plan = startup.prepare(model, config).forecast()

    # The prompts take most of the pool, and their outputs outgrow it.
    share = plan.blocks * plan.layout.page_size // plan.max_requests
    prompts = np.random.default_rng(0).integers(0, 256, (plan.max_requests, share * 3 // 5))
    with cbjax.Engine(model, plan.config) as engine:
        engine.generate(prompts, EVERY_OPTION, max_new_tokens=share // 2 + plan.layout.page_size)
        stats = engine.stats()
    if not stats.preemptions or stats.peak_running < plan.max_requests:
        raise SystemExit(f"the pool or the batch never filled: {stats}")
    print(f"{stats.peak_running} requests filled the pool, with {stats.preemptions} preemptions")
    if not before:
        raise SystemExit(0 if tiny else f"{device.device_kind} does not report its memory")
    used = device.memory_stats()["peak_bytes_in_use"] - before["bytes_in_use"] - plan.pool_bytes
    print(
        f"beside a pool of {plan.pool_bytes // MIB} MiB, the peak was {used // MIB} MiB "
        f"of a planned {plan.overhead.total // MIB}, with {stats.swaps} swaps"
    )
    if used > plan.overhead.total:
        raise SystemExit("The peak exceeded the plan.")


if __name__ == "__main__":
    main()
