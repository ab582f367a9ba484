"""Checks all of a job's prompts, and keeps them on disk until their turn.

So each is tokenized once, and an edit to the input cannot reach a job that is running.
"""

import array
import contextlib
import dataclasses
import enum
import hashlib
import json
import logging
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from cbjax.engine.input_processor import InputProcessor, Settings, naming
from cbjax.engine.startup import Setup
from cbjax.images import PromptImage
from cbjax.jobs.entries import Entry
from cbjax.jobs.records import Record, as_text
from cbjax.jobs.results import writing
from cbjax.jobs.rules import Rules
from cbjax.planning.plan import WorkloadBounds
from cbjax.request import Request
from cbjax.text.content_parts import has_images
from cbjax.text.prompts import TooLongError

logger = logging.getLogger("cbjax")

SKIPS_NAMED = 10  # Further ones are only counted.


class OnTooLong(enum.StrEnum):
    """What to do with a prompt that does not fit the length limit."""

    ERROR = "error"
    SKIP = "skip"


@dataclasses.dataclass(frozen=True)
class Item:
    """An entry with its prompt's token ids. `index` counts prompts, and not lines.

    Images are read again when their prompt runs, since pixels take far more room than a file.
    """

    index: int
    place: str
    entry: Entry
    prompt_ids: list[int]
    image_digests: tuple[bytes, ...]


class Spool:
    """A job's prompts, in a temporary file.

    Attributes:
        samples: How many each prompt has. One that is skipped has none.
        setup: The engine's, with `vision` on once a prompt has an image.
        workload: Bounds on the prompts that fit the model's limit.
        image_bytes: Those of all the prompts' pixels.
    """

    def __init__(self, output: Path, rules: Rules, setup: Setup, on_too_long: OnTooLong) -> None:
        self._output, self._rules = output, rules
        self.setup = setup
        self._inputs = setup.input_processor()
        self._on_too_long = on_too_long
        self._last_settings: tuple[str, Settings] | None = None
        self._digest = hashlib.sha256()
        self.workload: WorkloadBounds | None = None
        self._longest: Item | None = None
        self._num_items = 0
        self.num_skipped = 0
        self.image_bytes = 0
        self.names_an_adapter = False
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
            self.samples.append(0)
            with naming(place), _refusing_deep_nesting():
                entry = self._rules.entry(record)
                self._digest.update(json.dumps(entry, sort_keys=True, default=as_text).encode())
                needs_vision = self._rules.behaviours.reads_images and has_images(entry.prompt)
                if needs_vision and not self.setup.config.vision:
                    self.setup = self.setup.for_images()
                    self._inputs = self.setup.input_processor()
                with self._unless_too_long(index, place):
                    params = self._settings(entry).params
                    self.names_an_adapter |= params.adapter is not None
                    ids, images = self._inputs.encode(self._rules.prompt(entry), params)
                    digests = tuple(image.digest for image in images)
                    self._digest.update(b"".join(digests))  # The entry may have only their paths.
                    self._add(Item(index, place, entry, ids, digests), images)

    def check_longest(self, inputs: InputProcessor) -> None:
        """Refuses a prompt that is too long for this limit, unless such prompts are skipped."""
        if self._longest and self._on_too_long is OnTooLong.ERROR:
            self._check_length(self._longest, inputs)

    def hold_to(self, inputs: InputProcessor) -> None:
        """Skips or refuses the prompts that are too long for a limit that memory has set."""
        if self._longest and len(self._longest.prompt_ids) >= inputs.max_len:
            for item in self:
                self._check_length(item, inputs)

    def __iter__(self) -> Iterator[Item]:
        """The prompts that are not skipped. Only the latest iterator may be used."""
        self._file.seek(0)
        items = (pickle.load(self._file) for _ in range(self._num_items))
        return (item for item in items if self.samples[item.index])

    def request(self, item: Item, inputs: InputProcessor) -> Request:
        with naming(item.place):
            return self._request(item, inputs, self._images_of(item))

    def _images_of(self, item: Item) -> tuple[PromptImage, ...]:
        if not item.image_digests:
            return ()
        params = self._settings(item.entry).params
        _, images = self._inputs.encode(self._rules.prompt(item.entry), params)
        if tuple(image.digest for image in images) != item.image_digests:
            raise ValueError("its image has changed since the job began")
        return images

    def _request(
        self, item: Item, inputs: InputProcessor, images: tuple[PromptImage, ...] = ()
    ) -> Request:
        shared_seed = "seed" not in item.entry.sampling
        settings = self._settings(item.entry)
        return inputs.request(item.index, item.prompt_ids, settings, shared_seed, images=images)

    def _add(self, item: Item, images: tuple[PromptImage, ...]) -> None:
        request = self._request(item, self._inputs, images)
        self.image_bytes += sum(image.squares.nbytes for image in images)
        with writing(self._output):
            pickle.dump(item, self._file)
            self._file.flush()
        self._num_items += 1
        own = WorkloadBounds.of(request)
        if not self.workload or own.longest_prompt > self.workload.longest_prompt:
            self._longest = item
        self.workload = self.workload + own if self.workload else own
        self.samples[item.index] = request.params.n

    def _check_length(self, item: Item, inputs: InputProcessor) -> None:
        with naming(item.place), self._unless_too_long(item.index, item.place):
            self._request(item, inputs)

    @contextlib.contextmanager
    def _unless_too_long(self, index: int, place: str) -> Iterator[None]:
        """Skips or refuses the prompt, if the block finds it too long."""
        try:
            yield
        except TooLongError as error:
            if self._on_too_long is OnTooLong.ERROR:
                raise ValueError(f"{error}, or pass --on-too-long skip") from error
            self.samples[index] = 0
            self.num_skipped += 1
            if self.num_skipped <= SKIPS_NAMED:
                logger.warning(f"{place} is skipped: {error}")

    def _settings(self, entry: Entry) -> Settings:
        """Lines in a row mostly have the same, and a constraint takes a while to check."""
        own_fields = json.dumps(entry.sampling, default=as_text)
        if self._last_settings is None or self._last_settings[0] != own_fields:
            self._last_settings = own_fields, self._rules.settings(entry, self._inputs)
        return self._last_settings[1]


@contextlib.contextmanager
def _refusing_deep_nesting() -> Iterator[None]:
    try:
        yield
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
