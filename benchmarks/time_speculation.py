"""Times the workload `few` with a scripted drafter that is right 60% of the time, and without.

The model has random weights and a head of zeros, so that its tokens are known: each is 0.
"""

import argparse
import random
import time
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

import cbjax
from cbjax.bench.shapes import TINY, random_model, shape
from cbjax.bench.workloads import WORKLOADS
from cbjax.parallel.meshes import choose_mesh
from cbjax.speculation.drafter import Guess
from cbjax.speculation.speculator import DRAFTERS
from cbjax.utils.device import default_device, default_dtype

RIGHT = 0.6
RANDOM = random.Random(0)


class ScriptedDrafter:
    """A `Drafter` whose tokens are each right with probability `RIGHT`."""

    def propose(self, samples: Sequence[Any], count: int) -> list[Guess | None]:
        return [Guess([int(RANDOM.random() > RIGHT) for _ in range(count)]) for _ in samples]


def rate(model: Any, speculation: str, most_new: int | None) -> float:
    with cbjax.Engine(model, speculation=speculation) as engine:
        for run in range(3):  # The first ones compile.
            jobs = WORKLOADS["few"].jobs(model.config.vocab_size, run, most_new)
            new = jobs[0].new_tokens
            start = time.perf_counter()
            engine.generate([x.prompt for x in jobs], max_new_tokens=new, ignore_eos=True)
            seconds = time.perf_counter() - start
        stats = engine.stats()
    print(f"{speculation}: {stats.accepted_tokens} of {stats.drafted_tokens} drafts were accepted")
    return len(jobs) * new / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="A tiny model, to try the script.")
    is_tiny = parser.parse_args().tiny
    changes = TINY if is_tiny else {}
    config = shape("Llama-3.1-8B", **changes)
    model = random_model(config, default_dtype(default_device()), choose_mesh(None, 1))
    head = (model.lm_head or model.embed_tokens).weight
    head.set_value(jnp.zeros_like(head[...]))
    DRAFTERS["ngram"] = ScriptedDrafter
    most_new = 32 if is_tiny else None
    off = rate(model, "off", most_new)
    on = rate(model, "ngram", most_new)
    print(f"{off:.0f} tok/s without drafts and {on:.0f} with them: {on / off:.2f} times")


if __name__ == "__main__":
    main()
