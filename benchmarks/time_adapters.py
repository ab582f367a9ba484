"""Times a workload with a named adapter for each request, against an engine without any."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import cbjax
from cbjax.bench.workloads import WORKLOADS, Workload


def save_adapters(source: str, count: int, rank: int, folder: Path) -> None:
    """Saves random adapters on all projections, in folders named by their numbers."""
    model = cbjax.load_model(source)
    cbjax.add_lora(model, "all-linear", rank=rank, alpha=rank)
    random = np.random.default_rng(0)
    for number in range(count):
        state = nnx.state(model, nnx.LoRAParam)
        nnx.update(
            model, jax.tree.map(lambda x: random.normal(0, 0.01, x.shape).astype("f4"), state)
        )
        cbjax.save_model(model, folder / str(number), format="peft")


def speed(engine: cbjax.Engine, workload: Workload, run: int, names: list[str | None]) -> float:
    """Returns the output tokens a second, with the requests taking the adapters in turn."""
    jobs = workload.jobs(len(engine.tokenizer), run)
    sampling = [
        cbjax.SamplingParams(max_new_tokens=job.new_tokens, adapter=name, **workload.sampling)
        for job, name in zip(jobs, itertools.cycle(names))
    ]
    start = time.perf_counter()
    done = engine.generate([job.prompt for job in jobs], sampling, ignore_eos=True, progress=False)
    return sum(len(x.token_ids) for x in done) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workload", default="laptop", choices=WORKLOADS)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pool", type=int, default=2**29, help="Each engine's, in bytes.")
    flags = parser.parse_args()
    workload = WORKLOADS[flags.workload]
    names = [str(number) for number in range(flags.adapters)]
    config = cbjax.EngineConfig(kv_cache_bytes=flags.pool, **workload.engine)
    room = {"max_adapters": flags.adapters, "max_adapter_rank": flags.rank}

    with tempfile.TemporaryDirectory() as folder:
        save_adapters(flags.model, flags.adapters, flags.rank, Path(folder))
        plain = cbjax.Engine(flags.model, config)
        adapted = cbjax.Engine(flags.model, config, **room)
        for name in names:
            adapted.add_adapter(name, Path(folder) / name)
    # The engines take turns, so that both meet the same noise. The first round compiles.
    _, *rounds = (
        (speed(plain, workload, run, [None]), speed(adapted, workload, run, [*names]))
        for run in range(flags.rounds + 1)
    )
    base, with_adapters = np.max(rounds, axis=0)
    print(
        f"the base: {base:,.0f} tok/s; {flags.adapters} adapters of rank {flags.rank}: "
        f"{with_adapters:,.0f} tok/s, or {with_adapters / base:.2f} times that"
    )


if __name__ == "__main__":
    main()
