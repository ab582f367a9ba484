"""Times an engine on a CPU from its building to its first answers, and reports its peak memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile

import numpy as np

# PyTorch is hidden, as in a plain install. Where it is installed, transformers imports it.
START_UP = """
import json, resource, sys, time
sys.modules["torch"] = None
import cbjax
model, prompts = json.loads(sys.argv[1])
start = time.perf_counter()
engine = cbjax.Engine(model, kv_cache_bytes=2**28)
engine.generate(prompts, max_new_tokens=48, ignore_eos=True, temperature=0)
seconds = time.perf_counter() - start
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps([seconds, engine.stats().seconds["compile"], peak]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    random = np.random.default_rng(0)
    prompts = [random.integers(100, 1000, n).tolist() for n in random.integers(32, 129, 32)]
    command = [sys.executable, "-P", "-c", START_UP, json.dumps([model, prompts])]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": cache}
        for start in "cold", "warm":
            total, compiling, peak = json.loads(subprocess.check_output(command, env=environment))
            print(
                f"{start}: {total:.1f} s to the answers, of which {compiling:.1f} s wait for "
                f"compiles; a peak of {peak:,.0f} MiB with a pool of 256"
            )


if __name__ == "__main__":
    main()
