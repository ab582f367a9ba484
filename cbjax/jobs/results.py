"""A job's output: a line for each finished sample. It is also the record of what is done."""

import array
import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from cbjax.engine.input_processor import naming
from cbjax.jobs.records import as_text
from cbjax.jobs.shards import JSON_LINES
from cbjax.sampling import MAX_SAMPLES
from cbjax.utils.locks import locked

# JSON allows these unescaped, but many readers would end a line at them.
SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
LINE_START = '{"text": "'
LONGEST_WORD = len("-Infinity")  # In JSON that is cut off, an error lies no further from the end.


def check_output(path: Path, sources: list[Path]) -> None:
    if path.parts and path.parts[0].endswith(":"):  # What `Path` makes of gs://bucket.
        raise ValueError(f"--output must be a local file, and {path.parts[0]}// is not")
    if path.exists() and any(map(path.samefile, sources)):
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


def read_lines(path: Path) -> Iterator[str]:
    """An output's lines, however an editor has saved it."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        yield from file


class Results:
    """A job's output file, locked against other jobs. Nothing changes before `take_over`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = self.failures = 0
        self._earlier = np.empty(0, np.int64)  # A number for each sample, sorted.
        self._size = 0

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(locked(self.path))
            with writing(self.path):
                self._file = stack.enter_context(self.path.open("ab", buffering=0))
            self._held = stack.pop_all()
        return self

    def __exit__(self, *details: object) -> None:
        with self._held, writing(self.path):
            os.fsync(self._file.fileno())

    @property
    def is_empty(self) -> bool:
        return not os.fstat(self._file.fileno()).st_size

    def take_over(self, samples: Sequence[int]) -> None:
        """Notes what earlier runs finished, and drops the part of a line that a kill left.

        Args:
            samples: How many each of the job's prompts has.
        """
        keys, torn, line = array.array("q"), b"", "\n"
        self._size = os.fstat(self._file.fileno()).st_size
        for number, line in enumerate(read_lines(self.path), 1):
            if _is_torn(line):
                torn = line.encode(errors="surrogateescape")
            elif line.strip():
                with naming(f"{self.path}, line {number}"):
                    keys.append(self._note(line, samples))
        self._earlier = np.sort(keys)
        if twice := self._earlier[1:][np.diff(self._earlier) == 0][:1].tolist():
            prompt, sample = divmod(twice[0], MAX_SAMPLES)
            raise ValueError(f"{self.path} has sample {sample} of prompt {prompt} twice; keep one")
        self.check_untouched()
        if torn:
            self._size = self._file.truncate(self._size - len(torn))
        elif not line.endswith("\n"):
            self._write(b"\n")

    def missing(self, prompt_index: int, samples: int) -> list[int]:
        """Those of a prompt's samples that no earlier run made."""
        first = prompt_index * MAX_SAMPLES
        made = self._earlier[slice(*self._earlier.searchsorted([first, first + samples]))] - first
        return sorted(set(range(samples)).difference(made.tolist()))

    def append(self, row: dict[str, Any]) -> None:
        line = json.dumps(row, ensure_ascii=False, default=as_text).translate(SEPARATORS) + "\n"
        self.check_untouched()
        self._write(line.encode(errors="backslashreplace"))  # For a lone surrogate, JSON's escape.
        self._count(row["finish_reason"])

    def check_untouched(self) -> None:
        """Editors and `sed -i` put a new file at the path, which further lines would not reach."""
        ours = os.fstat(self._file.fileno())
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(ours, self.path.stat()) and ours.st_size == self._size:
                return
        raise OSError(
            f"{self.path} was changed, moved or deleted while the job ran; "
            "the same command goes on from the results that it has now"
        )

    def _write(self, data: bytes) -> None:
        self._size += len(data)
        with writing(self.path):
            while data:
                data = data[self._file.write(data) :]

    def _count(self, finish_reason: str) -> None:
        self.count += 1
        self.failures += finish_reason == "error"

    def _note(self, line: str, samples: Sequence[int]) -> int:
        """Counts an earlier result, and returns its sample's number."""
        try:
            row = json.loads(line)
            prompt, sample = row["prompt_index"], row["sample_index"]
            self._count(row["finish_reason"])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(
                "it is not a result; give each result a line of its own, in UTF-8, "
                "or delete the line, and its sample will run again"
            ) from error
        are_integers = type(prompt) is int and type(sample) is int
        if not (are_integers and 0 <= prompt < len(samples) and 0 <= sample < samples[prompt]):
            raise ValueError(
                f"this job has no sample {sample!r:.20} of prompt {prompt!r:.20}; "
                "move the line to another file"
            )
        return prompt * MAX_SAMPLES + sample


def _is_torn(line: str) -> bool:
    """Whether it is the start of one result as this job writes them, and nothing more."""
    if line.endswith("\n"):
        return False
    text = line.rstrip("\0")  # After a power cut, a file can be longer than what reached the disk.
    if not LINE_START.startswith(text[: len(LINE_START)]):
        return False
    try:
        json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated string") or len(text) - error.pos <= LONGEST_WORD
    except (ValueError, RecursionError):
        pass
    return False
