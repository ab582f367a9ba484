"""Reads what the compilers report: XLA's list of a program's launches, and ptxas's spills."""

import contextlib
import io
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self
from unittest import mock

THUNK = re.compile(r"^([ \t]*)\d+: k(\w+)", re.MULTILINE)  # XLA's word for a launch.
CONTAINERS = "CommandBuffer", "Sequential", "While", "Conditional"  # Of other thunks.
SPILL = re.compile(
    r"properties for (\w+?)(?:_\d+)?_mosaic_gpu_kernel.*\n.* (\d+) bytes spill stores"
)


class Launches(NamedTuple):
    """What the host does to run a program.

    Attributes:
        outside_graphs: Kernels and collectives that it launches by themselves.
        host_waits: Loops and branches outside any graph, for whose condition it has to wait.
        kernels: All that the device runs, in graphs or outside. A loop's body counts once.
    """

    cuda_graphs: int
    outside_graphs: int
    host_waits: int
    kernels: int

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads those of the last program that XLA dumped there, as module_NUMBER.*."""
        dumps = folder.glob("*.thunk_sequence_after_thunk_passes.txt")
        last = max(dumps, key=lambda path: int(path.name.split(".")[0].removeprefix("module_")))
        return cls.parse(last.read_text())

    @classmethod
    def parse(cls, text: str) -> Self:
        graphs = 0
        others = 0
        waits = 0
        kernels = 0
        in_graph = False
        for indent, kind in THUNK.findall(text):
            if not indent:
                in_graph = kind == "CommandBuffer"
                graphs += in_graph
                others += not in_graph
            waits += kind in ("While", "Conditional") and not in_graph
            kernels += kind not in CONTAINERS
        return cls(graphs, others, waits, kernels)


@contextlib.contextmanager
def mosaic_dumps(*kinds: str) -> Iterator[io.StringIO]:
    """Yields a buffer that afterwards has Mosaic's dumps of these kinds, such as "PTXAS".

    Mosaic prints them from C++, so this takes over the process's standard output.
    """
    dumps = io.StringIO()
    switches = {f"MOSAIC_GPU_DUMP_{kind}": "1" for kind in kinds}
    sys.stdout.flush()
    stdout = os.dup(1)
    with tempfile.TemporaryFile("w+") as log, mock.patch.dict(os.environ, switches):
        os.dup2(log.fileno(), 1)
        try:
            yield dumps
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        log.seek(0)
        dumps.write(log.read())


def spills_in(ptxas_log: str) -> dict[str, int]:
    """The most bytes of registers that each Mosaic GPU kernel spills."""
    spills: dict[str, int] = {}
    for kernel, size in SPILL.findall(ptxas_log):
        name = kernel.strip("_")
        spills[name] = max(spills.get(name, 0), int(size))
    return spills
