"""Tries each new grammar in a child process, before this process compiles it.

llguidance can overflow its stack, which ends a process, and has no bound on a compile's time or
memory. The child can be killed, or die, at no cost to other requests.
"""

import contextlib
import json
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from cbjax.text.constraints.constraint import cause_of
from cbjax.utils.units import format_bytes

MAX_SECONDS = 2  # Of processor time, so that a busy machine refuses no more than an idle one.
MAX_BYTES = 256 * 2**20
# A child reuses what earlier grammars freed, which hides up to this much of a later one's size.
MAX_SLACK = 2 * 2**20
DEFAULT_FUEL = 200_000  # llguidance's limit on its lexer's work for one mask.
POLL_SECONDS = 0.01
SCRIPT = Path(__file__).with_name("trial_process.py")


class Trials:
    """A pool of child processes. It has as many as there have been threads in it at once."""

    def __init__(self) -> None:
        self._idle: list[Child] = []

    def bytes_to_compile(self, grammar: str, fuel: int = DEFAULT_FUEL) -> int:
        """An upper bound on the compiled grammar's size. Raises `ValueError` for a bad one."""
        child = self._take()
        try:
            error = child.ask(grammar, fuel)
            growth = child.growth
        except BaseException:
            child.close()
            raise
        if growth < MAX_SLACK:
            self._idle.append(child)
        else:
            child.close()
        if error:
            raise ValueError(cause_of(error))
        return max(growth, MAX_SLACK) + sys.getsizeof(grammar)

    def _take(self) -> "Child":
        with contextlib.suppress(IndexError):
            while not (child := self._idle.pop()).is_alive:
                child.close()
            return child
        return Child()


class Child:
    """A process that runs `trial_process.py`. It ends when it is closed or collected."""

    def __init__(self) -> None:
        self._process = psutil.Popen(
            [sys.executable, "-P", SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # So that Ctrl-C does not look like a crash.
        )
        self._reader = ThreadPoolExecutor(1, "cbjax-grammar")
        self.close = weakref.finalize(self, _end, self._process)
        if not self._process.stdout.readline():
            raise RuntimeError(f"`{sys.executable} {SCRIPT}` failed; is llguidance installed?")
        self._first_size = self._process.memory_info().rss

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def growth(self) -> int:
        return self._process.memory_info().rss - self._first_size

    def ask(self, grammar: str, fuel: int) -> str:
        """llguidance's error, which is empty for a good grammar."""
        deadline = self._seconds() + MAX_SECONDS
        self._process.stdin.write(json.dumps([grammar, fuel]).encode() + b"\n")
        self._process.stdin.flush()
        reply = self._reader.submit(self._process.stdout.readline)
        with contextlib.suppress(psutil.NoSuchProcess):
            while not wait([reply], POLL_SECONDS).done:
                if self._seconds() > deadline:
                    raise ValueError(f"it takes over {MAX_SECONDS} s to compile")
                if self.growth > MAX_BYTES:
                    raise ValueError(f"it takes over {format_bytes(MAX_BYTES)} to compile")
        if not reply.result():
            raise ValueError("it crashes llguidance")
        return json.loads(reply.result())

    def _seconds(self) -> float:
        times = self._process.cpu_times()
        return times.user + times.system


def _end(process: psutil.Popen) -> None:
    with contextlib.suppress(psutil.NoSuchProcess, BrokenPipeError), process:
        process.kill()
