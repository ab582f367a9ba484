"""The GRPO of grpo.py, with an engine that goes on sampling while the trainer steps.

Running samples keep their KV across each update. They lag behind the policy by a few versions,
which the loss's importance ratio corrects for.
"""

import argparse
import asyncio
import itertools
from collections.abc import Iterator

from grpo import ENGINE, PROMPTS, Trainer, argument_parser

import cbjax

GROUPS = len(PROMPTS)  # Of one prompt's samples, in a training step.
# The engine never sleeps, so its pool must leave the trainer's step room.
POOL_BYTES = 2**28

Groups = asyncio.Queue[list[cbjax.Completion]]


async def keep_sampling(
    engine: cbjax.AsyncEngine, trainer: Trainer, draws: Iterator[int], groups: Groups
) -> None:
    for draw in draws:
        prompt = PROMPTS[draw % len(PROMPTS)]
        await groups.put(await engine.generate([prompt], trainer.sampling(draw)))


async def train(engine: cbjax.AsyncEngine, trainer: Trainer, steps: int, groups: Groups) -> None:
    for step in range(steps):
        rollouts = []
        for _ in range(GROUPS):
            rollouts += await groups.get()
        # On a thread, so that the samplers go on. The step does not donate the engine's weights.
        report = await asyncio.to_thread(trainer.learn_from, rollouts)
        await engine.update_weights(trainer.weights(), keep_kv=True, version=step + 1)
        lag = step - min(x.weight_versions[0] for x in rollouts)
        print(f"step {step}: {report}, lag {lag}, {rollouts[0].text!r}", flush=True)


async def main(arguments: argparse.Namespace) -> None:
    model = cbjax.load_model(arguments.model, dtype="float32")
    trainer = Trainer(model, arguments)
    groups: Groups = asyncio.Queue(maxsize=1)  # Samplers wait for room, which bounds the lag.
    draws = itertools.count()
    async with cbjax.AsyncEngine(model, kv_cache_bytes=POOL_BYTES, **ENGINE) as engine:
        await engine.warmup()
        async with asyncio.TaskGroup() as tasks:
            samplers = [
                tasks.create_task(keep_sampling(engine, trainer, draws, groups))
                for _ in range(GROUPS)
            ]
            await train(engine, trainer, arguments.steps, groups)
            for sampler in samplers:
                sampler.cancel()


if __name__ == "__main__":
    asyncio.run(main(argument_parser(__doc__).parse_args()))
