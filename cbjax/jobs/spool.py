"""Checks all of a job's prompts, and keeps them on disk until their turn.

So each is tokenized once, and an edit to the input cannot reach a job that is running.
"""

import array
import contextlib
import dataclasses
import hashlib
import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from cbjax.engine.input_processor import InputProcessor, Settings, naming
from cbjax.jobs.entries import Entry
from cbjax.jobs.inputs import Record
from cbjax.jobs.results import writing
from cbjax.jobs.rules import Rules
from cbjax.planning.plan import WorkloadBounds
from cbjax.request import Request


@dataclasses.dataclass(frozen=True)
class Item:
    """An entry with its prompt's token ids. `index` counts prompts, and not lines."""

    index: int
    place: str
    entry: Entry
    prompt_ids: list[int]


class Spool:
    """A job's prompts, in a temporary file. `samples` says how many each one has."""

    def __init__(self, output: Path, rules: Rules, inputs: InputProcessor) -> None:
        self._output, self._rules, self._inputs = output, rules, inputs
        self._last_settings: tuple[str, Settings] | None = None
        self._digest = hashlib.sha256()
        self.workload: WorkloadBounds | None = None
        self.longest: Item | None = None
        self.samples = array.array("i")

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

    def fill(self, records: Iterable[Record]) -> None:
        for index, (place, record) in enumerate(records):
            with naming(place), _refusing_deep_nesting():
                entry = self._rules.entry(record)
                self._digest.update(json.dumps(entry, sort_keys=True).encode())
                ids = self._inputs.encode(self._rules.prompt(entry), self._settings(entry).params)
                item = Item(index, place, entry, ids)
                with writing(self._output):
                    pickle.dump(item, self._file)
                    self._file.flush()
            request = self.request(item, self._inputs)
            own = WorkloadBounds.of(request)
            if not self.workload or own.longest_prompt > self.workload.longest_prompt:
                self.longest = item
            self.workload = self.workload + own if self.workload else own
            self.samples.append(request.params.n)

    def __iter__(self) -> Iterator[Item]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in self.samples)

    def request(self, item: Item, inputs: InputProcessor) -> Request:
        with naming(item.place):
            shared_seed = "seed" not in item.entry.sampling
            return inputs.request(
                item.index, item.prompt_ids, self._settings(item.entry), shared_seed
            )

    def _settings(self, entry: Entry) -> Settings:
        """Lines in a row mostly have the same, and a constraint takes a while to check."""
        own_fields = json.dumps(entry.sampling)
        if self._last_settings is None or self._last_settings[0] != own_fields:
            params = self._inputs.with_defaults(self._rules.params(entry), {})
            self._last_settings = own_fields, self._inputs.settings(params)
        return self._last_settings[1]


@contextlib.contextmanager
def _refusing_deep_nesting() -> Iterator[None]:
    try:
        yield
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
