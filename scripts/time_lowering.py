"""Times the part of a Hopper card's start-up that needs no card: lowering Llama-3.1-8B's programs.

Run it twice, for an empty cache and a warm one. It needs the packages in
.ci/kernel-requirements.txt, and to be run from the checkout as `python -m scripts.time_lowering`.
"""

import time

from cbjax.execution.compile_cache import use_persistent_cache
from cbjax.execution.keys import Key, all_keys
from cbjax.execution.options import Variant
from tests.kernels.test_steps import h100_programs

KEYS = Key("prefill", 1024), Key("mixed", 1024), Key("decode", 16), Key(Variant.GREEDY, 16)


def main() -> None:
    use_persistent_cache()
    plan, programs = h100_programs()
    for key in KEYS:
        start = time.perf_counter()
        programs.lower(key)
        print(f"{key}: {time.perf_counter() - start:.2f} s")
    print(f"warmup() lowers {len(all_keys(plan.config, plan.buckets))} programs")


if __name__ == "__main__":
    main()
