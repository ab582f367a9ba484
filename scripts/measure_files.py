"""Measures conversion's peak memory, load time from both formats, and a job's peak memory.

Models have random weights in bfloat16. Each command is a process of its own, on Linux.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from cbjax.bench.shapes import SHAPES, TINY
from cbjax.checkpoints import hf_format
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.names import Names
from cbjax.models.decoder import abstract_decoder
from cbjax.utils.units import format_bytes

# Not getrusage's figure, which a child inherits from its parent.
COMMAND = """
import atexit, re, cbjax.cli
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
cbjax.cli.main()
"""
LOAD = """
import sys, time, cbjax
cbjax.checkpoints.checkpoint.Checkpoint.open(sys.argv[1])  # Imports transformers.
start = time.perf_counter()
cbjax.load_model(sys.argv[1], dtype="bfloat16")
print(time.perf_counter() - start)
"""


def save_random(folder: Path, fields: dict[str, Any]) -> Path:
    config, rng = Checkpoint.describe(fields, {}).config, np.random.default_rng(0)
    weights = nnx.iter_graph(abstract_decoder(config, "bfloat16"))
    sources = [
        source
        for path, weight in weights
        if isinstance(weight, nnx.Param)
        for source in Names.find(config, ()).sources(path, weight.shape)
    ]
    noise = rng.normal(0, 0.02, 1_000_003).astype("bfloat16")
    folder.mkdir()
    hf_format.write(folder, ({x.name: np.resize(noise, x.shape)} for x in sources), len(sources))
    (folder / "config.json").write_text(json.dumps(fields))
    sizes = [2 * math.prod(x.shape) for x in sources]
    print(f"{folder.name}: {format_bytes(sum(sizes))}, largest tensor {format_bytes(max(sizes))}")
    return folder


def python(program: str, *arguments: object) -> float:
    command = [sys.executable, "-c", program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return float(result.stdout)


def measure(title: str, *arguments: object) -> None:
    start = time.perf_counter()
    peak = int(python(COMMAND, *arguments)) / 1024
    print(f"  {title}: peak {peak:,.0f} MiB, {time.perf_counter() - start:.0f} s")


def checkpoints(folder: Path, shape: str) -> None:
    source, orbax = save_random(folder / shape, SHAPES[shape]), folder / "orbax"
    measure("to Orbax", "convert", source, orbax)
    for name, model in ("safetensors", source), ("Orbax", orbax):
        print(f"  load from {name}: {min(python(LOAD, model) for _ in range(2)):.1f} s")
    shutil.rmtree(source)
    measure("back, with --verify", "convert", orbax, source, "--to=hf", "--verify")
    shutil.rmtree(source)
    measure("back", "convert", orbax, source, "--to=hf")
    shutil.rmtree(source)
    shutil.rmtree(orbax)


def jobs(folder: Path, sizes: list[int]) -> None:
    model = save_random(folder / "job's model", SHAPES["tiny"] | TINY)
    rng, source = np.random.default_rng(0), folder / "in.jsonl"
    # Compiling takes more memory than the job, so a first run fills the cache.
    for number, lines in enumerate([sizes[0], *sizes]):
        with source.open("w") as file:
            for index in range(lines):
                ids = rng.integers(256, size=16).tolist()
                print(json.dumps({"id": index, "prompt_ids": ids, "note": "x" * 1000}), file=file)
        output = folder / f"out{number}.jsonl"
        command = "generate", model, "--input", source, "--output", output, "--max-new-tokens=4"
        measure(f"{lines:,} lines" if number else "compiling", *command)
    output.write_bytes(output.read_bytes()[:-10_000])
    measure(f"{lines:,} lines, resumed near the end", *command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["tiny", "Qwen3-0.6B"])
    parser.add_argument("--lines", nargs="*", type=int, default=[10_000, 100_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for shape in options.shapes:
            checkpoints(Path(folder), shape)
        if options.lines:
            jobs(Path(folder), options.lines)


if __name__ == "__main__":
    main()
