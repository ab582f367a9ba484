"""Checks all of a job's prompts, and keeps them on disk until their turn.

So each is tokenized once, and an edit to the input cannot reach a job that is running.
"""

import contextlib
import dataclasses
import hashlib
import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from cbjax.intake import Intake, naming
from cbjax.jobs.entries import Entry
from cbjax.jobs.inputs import Record
from cbjax.jobs.results import writing
from cbjax.planning.plan import Workload
from cbjax.request import Request
from cbjax.sampling import SamplingParams
from cbjax.text.prompts import as_user_message


@dataclasses.dataclass(frozen=True)
class Item:
    """An entry whose prompt is token ids. `index` counts prompts, and not lines."""

    index: int
    place: str
    entry: Entry


class Spool:
    """`sampling` is the job's, which an entry's own fields override."""

    def __init__(self, output: Path, sampling: SamplingParams, intake: Intake) -> None:
        self._output, self._sampling, self._intake = output, sampling, intake
        self._shared = intake.settle(sampling, {})
        self._digest = hashlib.sha256()
        self.workload: Workload | None = None
        self.longest: Item | None = None
        self.prompts = 0

    def __enter__(self) -> Self:
        with writing(self._output):  # Beside it, since the usual place may be memory.
            self._output.parent.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._output.parent)
        return self

    def __exit__(self, *details: object) -> None:
        with contextlib.suppress(OSError):  # It would try again a write that has failed.
            self._file.close()

    @property
    def digest(self) -> str:
        """Of what the input says, however its file is laid out."""
        return self._digest.hexdigest()

    def fill(self, records: Iterable[Record], raw: bool) -> None:
        for place, record in records:
            with naming(place):
                entry = Entry.parse(record)
                self._digest.update(json.dumps(entry, sort_keys=True).encode())
                if not raw:
                    prompt = as_user_message(entry.prompt, self._intake.tokenizer)
                    entry = entry._replace(prompt=prompt)
            request = self.request(Item(self.prompts, place, entry), self._intake)
            item = Item(self.prompts, place, entry._replace(prompt=request.prompt_ids))
            self._write(item)
            own = Workload.of(request)
            if not self.workload or own.longest_prompt > self.workload.longest_prompt:
                self.longest = item
            self.workload = self.workload + own if self.workload else own
            self.prompts += 1

    def __iter__(self) -> Iterator[Item]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self.prompts))

    def samples(self, item: Item) -> int:
        return item.entry.sampling.get("n", self._sampling.n)

    def request(self, item: Item, intake: Intake) -> Request:
        own = item.entry.sampling
        with naming(item.place):
            params = intake.settle(self._sampling, own) if own else self._shared
            return intake.request(item.index, item.entry.prompt, params, "seed" not in own)

    def _write(self, item: Item) -> None:
        try:
            with writing(self._output):
                pickle.dump(item, self._file)
                self._file.flush()
        except RecursionError as error:
            raise ValueError(f"{item.place}: it is nested too deeply") from error
