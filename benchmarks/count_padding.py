"""Counts the padding in a queue of ragged requests, under a GPU's defaults. It needs no card.

The scheduler runs alone, since a step's size does not depend on the tokens that are sampled.
"""

import argparse

import numpy as np

from cbjax.planning import buckets, defaults
from cbjax.planning.program_keys import StepKind, step_key
from cbjax.scheduling.kv_layout import KVLayout, KVShape
from cbjax.scheduling.scheduler import Scheduler
from cbjax.scheduling.sequence import Sequence
from cbjax.scheduling.step_sizes import StepSizes

SHORTEST = 100  # Of a prompt, and of an output.
LONGEST = 1024


def padding_share(requests: int, slots: int, pool_tokens: int, cuts: bool = True) -> float:
    """Returns the padding of all steps, as a share of their real tokens."""
    gpu = defaults.GPU
    ladder = buckets.up_to(gpu.token_buckets, gpu.max_batch_tokens)
    sizes = buckets.Buckets.build(ladder, gpu.max_batch_tokens, slots)
    sizes = sizes.without_mixed(gpu.decode_only_buckets)
    scheduler: Scheduler[Sequence] = Scheduler(
        KVLayout.build([KVShape(8, 128, None)], gpu.page_size, itemsize=2),
        blocks=pool_tokens // gpu.page_size,
        max_tokens=gpu.max_batch_tokens,
        max_requests=slots,
        prefill_first=False,
        mixed=True,
        sizes=StepSizes(sizes.tokens, sizes.decodes) if cuts else None,
    )
    lengths = np.random.default_rng(0).integers(SHORTEST, LONGEST + 1, (requests, 2)).tolist()
    for number, (prompt, output) in enumerate(lengths):
        scheduler.add(Sequence(token_ids=[number] * prompt, max_length=prompt + output))

    real = 0
    padded = 0
    while scheduler.running or scheduler.waiting:
        step = scheduler.schedule()
        kind = StepKind.MIXED if step.chunks else StepKind.DECODE
        real += step.tokens
        padded += step_key(kind, step.tokens, sizes).size
        for sequence in step.sampling:
            sequence.token_ids.append(0)
        for sequence in step.ending:
            scheduler.remove(sequence)
    return padded / real - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2048)
    requests = parser.parse_args().requests
    for slots, pool_tokens in (512, 900_000), (512, 400_000), (256, 400_000), (512, 170_000):
        whole, cut = (padding_share(requests, slots, pool_tokens, cuts) for cuts in (False, True))
        print(f"{slots} slots, {pool_tokens} tokens of KV: {cut:.1%}, and {whole:.1%} with no cuts")


if __name__ == "__main__":
    main()
