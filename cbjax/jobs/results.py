"""A job's output: a line for each finished sample. It is also the record of what is done."""

import array
import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from cbjax.intake import naming
from cbjax.jobs.inputs import JSON_LINES
from cbjax.locks import lock
from cbjax.outputs import Completion
from cbjax.sampling import MAX_SAMPLES

# JSON allows these unescaped, but many readers would end a line at them.
SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def check_output(path: Path, source: Path) -> None:
    if path.parts and path.parts[0].endswith(":"):  # What `Path` makes of gs://bucket.
        raise ValueError(f"--output must be a local file, and {path.parts[0]}// is not")
    if path.exists() and path.samefile(source):
        raise ValueError(f"{path} is the input; write the results to another file")
    if path.suffix.lower() not in JSON_LINES or (path.exists() and not path.is_file()):
        raise ValueError(f"results are written to a regular file named .jsonl, not to {path}")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"{path} could not be written ({error.strerror or error}); once that is mended, "
            "the same command goes on from the results that it has"
        ) from error


class Results:
    """Holds the file against other jobs. Changes nothing in it before `drop_torn_line`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = self.failures = 0
        self._earlier = np.empty(0, np.int64)  # A number for each sample, sorted.
        with writing(path):
            self._file = path.open("ab", buffering=0)

    def __enter__(self) -> Self:
        try:
            lock(self._file.fileno(), self.path)
        except OSError:
            self._file.close()
            raise
        return self

    def __exit__(self, *details: object) -> None:
        with self._file, writing(self.path):
            os.fsync(self._file.fileno())

    @property
    def is_empty(self) -> bool:
        return not os.fstat(self._file.fileno()).st_size

    def drop_torn_line(self) -> None:
        """Notes what earlier runs finished, and drops the part of a line that a kill left."""
        keys, end = array.array("q"), 0
        with self.path.open("rb") as file:
            for number, line in enumerate(itertools.takewhile(_is_whole, file), 1):
                if line.strip():
                    with naming(f"{self.path}, line {number}"):
                        self._note(line, keys)
                end += len(line)
        self._earlier = np.sort(keys)
        if twice := self._earlier[1:][np.diff(self._earlier) == 0][:1].tolist():
            prompt, sample = divmod(twice[0], MAX_SAMPLES)
            raise ValueError(f"{self.path} has sample {sample} of prompt {prompt} twice; keep one")
        self._file.truncate(end)

    def missing(self, prompt_index: int, samples: int) -> list[int]:
        """Those of a prompt's samples that no earlier run made."""
        first = prompt_index * MAX_SAMPLES
        made = self._earlier[slice(*self._earlier.searchsorted([first, first + samples]))] - first
        return sorted(set(range(samples)).difference(made.tolist()))

    def append(self, completion: Completion, carried: dict[str, Any]) -> None:
        row = vars(completion) | {"timing": dataclasses.asdict(completion.timing), "input": carried}
        line = json.dumps(row, ensure_ascii=False).translate(SEPARATORS) + "\n"
        data = line.encode(errors="backslashreplace")  # A lone surrogate becomes JSON's escape.
        with writing(self.path):
            while data:
                data = data[self._file.write(data) :]
        self._count(completion.finish_reason)

    def _count(self, finish_reason: str) -> None:
        self.count += 1
        self.failures += finish_reason == "error"

    def _note(self, line: bytes, keys: "array.array[int]") -> None:
        try:
            row = json.loads(line)
            keys.append(row["prompt_index"] * MAX_SAMPLES + row["sample_index"])
            self._count(row["finish_reason"])
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise ValueError(
                "it is not a result; delete that line, and its sample will run again"
            ) from error


def _is_whole(line: bytes) -> bool:
    return line.endswith(b"\n")
