"""Runs a file of prompts, or what an earlier run left of it."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cbjax.config import EngineConfig
from cbjax.engine import startup
from cbjax.engine.client import EngineClient
from cbjax.engine.input_processor import InputProcessor
from cbjax.engine.output_queue import OutputQueue
from cbjax.jobs.identity import JobFile, identify, rules_for
from cbjax.jobs.inputs import check_input, read_records
from cbjax.jobs.results import Results, check_output
from cbjax.jobs.spool import Item, Spool
from cbjax.outputs import in_order
from cbjax.request import Request
from cbjax.sampling import SamplingParams
from cbjax.utils.progress import progress_bar, status

BACKLOG = 4  # Batches of samples that the engine is given, so that it is full throughout a turn.


class Summary(NamedTuple):
    """Counts of results. `total` and `failures` include those of earlier runs."""

    total: int
    new: int
    failures: int


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of `cbjax generate --input`, with its flags."""

    model: str
    input: Path
    output: Path
    sampling: SamplingParams
    config: EngineConfig
    sampling_columns: list[str] | None
    raw: bool
    encoding: str

    def run(self) -> Summary:
        check_input(self.input, self.encoding)
        check_output(self.output, self.input)
        setup = startup.prepare(self.model, self.config)
        rules = rules_for(self.output)(
            self.sampling, self.sampling_columns, self.raw, setup.tokenizer
        )
        with Spool(self.output, rules, setup.input_processor()) as spool:
            with status("Checking the prompts"):
                spool.fill(read_records(self.input, self.encoding))
            if spool.longest is None:
                raise ValueError(f"{self.input} has no prompts")
            # The whole input sizes the engine, so that a later run finds its programs in the cache.
            setup = dataclasses.replace(setup, workload=spool.workload)
            spool.request(spool.longest, setup.input_processor(setup.forecast()))
            job_file = JobFile(self.output, identify(setup, rules, spool.digest))
            with Results(self.output) as results:
                if not results.is_empty:
                    job_file.resume()
                results.take_over(spool.samples)
                earlier = results.count
                _complete(setup, spool, results, job_file)
                results.check_untouched()
        return Summary(results.count, results.count - earlier, results.failures)


def _complete(setup: startup.Setup, spool: Spool, results: Results, job_file: JobFile) -> None:
    wanted = ((item, results.missing(item.index, spool.samples[item.index])) for item in spool)
    missing = ((item, samples) for item, samples in wanted if samples)
    first, workload = next(missing, None), spool.workload
    if first is None or workload is None:
        return
    running: dict[int, tuple[Item, set[int]]] = {}

    def requests(inputs: InputProcessor) -> Iterator[Request]:
        inputs = job_file.settle(inputs, workload.longest)
        for item, samples in itertools.chain([first], missing):
            running[item.index] = item, set(samples)
            request = spool.request(item, inputs)
            yield dataclasses.replace(request, keys={i: request.keys[i] for i in samples})

    queue = OutputQueue(streaming=False)
    with progress_bar(workload.samples, show=None) as update, EngineClient(setup) as client:
        backlog = BACKLOG * (client.config.max_batch_requests or 1)
        for deltas in client.run(requests(client.inputs), queue, backlog):
            for completion in in_order(deltas):
                item, samples = running[completion.prompt_index]
                results.append(completion, item.entry.carried)
                samples.remove(completion.sample_index)
                if not samples:
                    del running[item.index]
            update(results.count, queue.tokens)
