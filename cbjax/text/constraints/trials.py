"""Tries each new grammar in a child process, before this process compiles it.

llguidance can overflow its stack, which ends a process, and has no bound on a compile's time or
memory. The child can be killed, or die, at no cost to other requests.
"""

import contextlib
import json
import os
import signal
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
ATTEMPTS = 3
CRASHES = "SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGTRAP"
POLL_SECONDS = 0.01
SCRIPT = Path(__file__).with_name("trial_process.py")


class KilledError(RuntimeError):
    """A child was killed from outside, as when the machine is short of memory."""


class Trials:
    """A pool of child processes. It has as many as there have been threads in it at once."""

    def __init__(self) -> None:
        self._idle: list[Child] = []

    def bytes_to_compile(self, grammar: str, fuel: int = DEFAULT_FUEL) -> int:
        """An upper bound on the compiled grammar's size. Raises `ValueError` for a bad one."""
        for _ in range(ATTEMPTS - 1):
            with contextlib.suppress(KilledError):
                return self._try(grammar, fuel)
        return self._try(grammar, fuel)

    def _try(self, grammar: str, fuel: int) -> int:
        child = self._take()
        try:
            error, growth = child.ask(grammar, fuel)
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
        self._first_size: int | None = None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, grammar: str, fuel: int) -> tuple[str, int]:
        """Returns llguidance's error, which is empty for a good grammar, and the child's growth."""
        try:
            if self._first_size is None:
                self._wait_until_ready()
            return self._exchange(grammar, fuel), self._growth()
        except (EOFError, BrokenPipeError, psutil.NoSuchProcess):
            status = self._process.wait()
        if status < 0 and signal.Signals(-status).name not in CRASHES:
            raise KilledError(f"the process that checks constraints got signal {-status}")
        if self._first_size is None:
            raise RuntimeError(f"`{sys.executable} {SCRIPT}` failed; is llguidance installed?")
        raise ValueError("it crashes llguidance")

    def _wait_until_ready(self) -> None:
        self._read_line()
        self._first_size = self._process.memory_info().rss

    def _exchange(self, grammar: str, fuel: int) -> str:
        deadline = self._seconds() + MAX_SECONDS
        self._process.stdin.write(json.dumps([grammar, fuel]).encode() + b"\n")
        self._process.stdin.flush()
        reply = self._reader.submit(self._read_line)
        while not wait([reply], POLL_SECONDS).done:
            if self._seconds() > deadline:
                raise ValueError(f"it takes over {MAX_SECONDS} s to compile")
            if self._growth() > MAX_BYTES:
                raise ValueError(f"it takes over {format_bytes(MAX_BYTES)} to compile")
        return json.loads(reply.result())

    def _read_line(self) -> bytes:
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        return line

    def _growth(self) -> int:
        return self._process.memory_info().rss - self._first_size

    def _seconds(self) -> float:
        times = self._process.cpu_times()
        return times.user + times.system


def _end(process: psutil.Popen) -> None:
    with contextlib.suppress(psutil.NoSuchProcess, BrokenPipeError), process:
        process.kill()
