"""Runs a file of prompts, or what an earlier run left of it."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from cbjax.checkpoints.loading import open_model
from cbjax.checkpoints.vision_settings import takes_images
from cbjax.config import EngineConfig
from cbjax.engine import startup
from cbjax.engine.client import EngineClient
from cbjax.engine.input_processor import InputProcessor
from cbjax.engine.output_queue import OutputQueue
from cbjax.jobs.entries import Columns, Entry
from cbjax.jobs.identity import JobFile, format_of, identify
from cbjax.jobs.inputs import input_files, read_input
from cbjax.jobs.ordering import put_types_first
from cbjax.jobs.results import Results, check_output
from cbjax.jobs.rules import LastAssistant, Rules
from cbjax.jobs.spool import Item, OnTooLong, Spool
from cbjax.models.families import MULTIMODAL
from cbjax.outputs import in_order
from cbjax.request import Request
from cbjax.sampling import SamplingParams
from cbjax.utils.progress import progress_bar, status

BACKLOG = 4  # Batches of samples that the engine is given, so that it is full throughout a turn.
BACKLOG_IMAGE_BYTES = 2 * 2**30  # Some 700,000 tokens of images, which fill most pools.


class Summary(NamedTuple):
    """Counts of results, and of `skipped` prompts. All but `new` include earlier runs."""

    total: int
    new: int
    failures: int
    skipped: int


class Running(NamedTuple):
    """A prompt that the engine has been given, and its samples that have yet to finish."""

    entry: Entry
    request: Request
    samples: set[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """One run of `cbjax generate --input`, with its flags."""

    model: str
    revision: str | None
    input: Path
    output: Path
    sampling: SamplingParams
    config: EngineConfig
    adapters: Mapping[str, str] = dataclasses.field(default_factory=dict)
    columns: Columns
    last_assistant: LastAssistant | None
    on_too_long: OnTooLong
    raw: bool
    encoding: str

    def run(self) -> Summary:
        kind, behaviours = format_of(self.output)
        files = input_files(self.input, self.encoding, self.output, behaviours)
        check_output(self.output, files)
        checkpoint = open_model(self.model, self.revision)
        checkpoint.config.check_generates()
        setup = startup.prepare_with_adapters(checkpoint, self.config, self.adapters)
        flags = self.sampling, self.columns, self.last_assistant, self.raw
        settings = setup.checkpoint.settings
        modalities = takes_images(settings), settings.model_type in MULTIMODAL
        rules = kind(*flags, setup.tokenizer, behaviours, *modalities)
        setup = rules.model_as_it_was(setup)
        inputs, names = setup.input_processor(), self.columns.prompt_names
        with Spool(self.output, rules, setup, self.on_too_long) as spool:
            with status("Checking the prompts"):
                spool.fill(read_input(self.input, files, self.encoding, names, behaviours))
            self._check_any_left(spool)
            if self.adapters and not spool.names_an_adapter:
                raise ValueError(
                    f"no prompt in {self.input} has an adapter; add an adapter column, "
                    "or choose one for them all with --adapter NAME"
                )
            # The whole input sizes the engine, so that a later run finds its programs in the cache.
            setup = dataclasses.replace(spool.setup, workload=spool.workload)
            spool.check_longest(setup.input_processor(setup.forecast()))
            job_file = JobFile(self.output, identify(setup, rules, spool.digest))
            with Results(self.output) as results:
                if not results.is_empty:
                    job_file.resume()
                    spool.hold_to(dataclasses.replace(inputs, max_len=job_file.length_limit))
                results.take_over(spool.samples)
                earlier = results.count
                if any(_missing(spool, results)):
                    _complete(setup, rules, spool, results, job_file)
                self._check_any_left(spool)
                results.check_untouched()
                with status("Ordering the results"):
                    put_types_first(results)
        return Summary(results.count, results.count - earlier, results.failures, spool.num_skipped)

    def _check_any_left(self, spool: Spool) -> None:
        if not spool.samples:
            raise ValueError(f"{self.input} has no prompts")
        if not any(spool.samples):
            raise ValueError(f"every prompt in {self.input} is too long")


def _missing(spool: Spool, results: Results) -> Iterator[tuple[Item, list[int]]]:
    """Each prompt that earlier runs did not finish, with the samples that it lacks."""
    for item in spool:
        if samples := results.missing(item.index, spool.samples[item.index]):
            yield item, samples


def _complete(
    setup: startup.Setup, rules: Rules, spool: Spool, results: Results, job_file: JobFile
) -> None:
    assert spool.workload is not None
    running: dict[int, Running] = {}

    def requests(inputs: InputProcessor) -> Iterator[Request]:
        for item, samples in _missing(spool, results):
            request = rules.to_submit(spool.request(item, inputs), inputs)
            running[item.index] = Running(item.entry, request, set(samples))
            yield dataclasses.replace(request, keys={i: request.keys[i] for i in samples})

    queue = OutputQueue(streaming=False)
    with progress_bar(sum(spool.samples), show=None) as update, EngineClient(setup) as client:
        inputs = job_file.settle(client.inputs, spool.workload.longest)
        spool.hold_to(inputs)
        backlog = _backlog(spool, client.config)
        for deltas in client.run(requests(inputs), queue, backlog):
            for completion in in_order(deltas):
                entry, request, samples = running[completion.prompt_index]
                results.append(rules.result(completion, request, entry))
                samples.remove(completion.sample_index)
                if not samples:
                    del running[completion.prompt_index]
            update(results.count, queue.tokens)


def _backlog(spool: Spool, config: EngineConfig) -> int:
    """Returns how many samples the engine gets at a time. Waiting prompts hold their pixels."""
    samples = BACKLOG * (config.max_batch_requests or 1)
    if not spool.image_bytes:
        return samples
    fitting = BACKLOG_IMAGE_BYTES * sum(spool.samples) // spool.image_bytes
    return max(min(samples, fitting), 1)
