"""Measures conversion's peak memory, load time from both formats, and a job's peak memory.

Models have random weights in bfloat16. Each command is a process of its own, on Linux. It needs
pandas.
"""

import argparse
import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from flax import nnx

from cbjax.bench.shapes import SHAPES, TINY
from cbjax.checkpoints import hf_format
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.names import Names
from cbjax.models.decoder import abstract_decoder
from cbjax.utils.units import format_bytes

FORMATS = "jsonl", "csv", "parquet"
# The peak comes from /proc, because a child inherits getrusage's figure from its parent.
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
    config = Checkpoint.describe(fields, {}).config
    rng = np.random.default_rng(0)
    weights = nnx.iter_graph(abstract_decoder(config, "bfloat16"))
    sources = [
        source
        for path, weight in weights
        if isinstance(weight, nnx.Param)
        for source in Names.find(config, ()).sources(".".join(map(str, path)), weight.shape)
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
    source = save_random(folder / shape, SHAPES[shape])
    orbax = folder / "orbax"
    measure("to Orbax", "convert", source, orbax)
    for name, model in ("safetensors", source), ("Orbax", orbax):
        print(f"  load from {name}: {min(python(LOAD, model) for _ in range(2)):.1f} s")
    shutil.rmtree(source)
    measure("back, with --verify", "convert", orbax, source, "--to=hf", "--verify")
    shutil.rmtree(source)
    measure("back", "convert", orbax, source, "--to=hf")
    shutil.rmtree(source)
    shutil.rmtree(orbax)


def write_rows(path: Path, count: int) -> None:
    """Writes rows of 1 KB that do not compress. A Parquet file gets a single row group."""
    rng = np.random.default_rng(0)
    ids = rng.integers(256, size=(count, 16)).tolist()
    notes = [rng.bytes(500).hex() for _ in ids]
    table = pd.DataFrame({"id": range(count), "prompt_ids": ids, "note": notes})
    if path.suffix == ".parquet":
        table.to_parquet(path, row_group_size=count)
    elif path.suffix == ".csv":
        table.to_csv(path, index=False)
    else:
        table.to_json(path, orient="records", lines=True)


def jobs(folder: Path, formats: list[str], sizes: list[int]) -> None:
    model = save_random(folder / "job's model", SHAPES["tiny"] | TINY)
    output = folder / "out.jsonl"

    def new_job(suffix: str, rows: int) -> list[object]:
        """Writes an input and removes the last output. Returns the command's arguments."""
        source = folder / f"in.{suffix}"
        write_rows(source, rows)
        output.unlink(missing_ok=True)
        return ["generate", model, "--input", source, "--output", output, "--max-new-tokens=1"]

    # Compiling takes more memory than the job, so a first run fills the cache.
    measure("compiling", *new_job(formats[0], sizes[0]))
    for suffix, rows in itertools.product(formats, sizes):
        command = new_job(suffix, rows)
        measure(f"{suffix}, {rows:,} rows", *command)
    os.truncate(output, output.stat().st_size - 10_000)
    measure(f"{suffix}, {rows:,} rows, resumed near the end", *command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["tiny", "Qwen3-0.6B"])
    parser.add_argument("--rows", nargs="*", type=int, default=[10_000, 100_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for shape in options.shapes:
            checkpoints(Path(folder), shape)
        if options.rows:
            jobs(Path(folder), options.formats, options.rows)


if __name__ == "__main__":
    main()
