"""Runs workloads on cbjax, then on its peers."""

import dataclasses
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cbjax.bench import processes
from cbjax.bench.installation import Installation
from cbjax.bench.openvino import OpenVinoTimer
from cbjax.bench.report import BenchReport
from cbjax.bench.results import Result
from cbjax.bench.roofline import Machine
from cbjax.bench.shapes import Subject
from cbjax.bench.vllm import VllmTimer
from cbjax.bench.workloads import Workload
from cbjax.config import EngineConfig
from cbjax.sampling import SamplingParams

TORCH_PEERS = {"transformers": "ContinuousBatching", "generate": "PaddedGenerate"}
INSTALLED_APART: dict[str, Any] = {"vllm": VllmTimer, "openvino": OpenVinoTimer}
PEERS = [*TORCH_PEERS, *INSTALLED_APART]


@dataclasses.dataclass(frozen=True)
class Suite:
    """A run of `cbjax bench`.

    `limits` is the device's bandwidth and matmul rate, where the user gave them.
    """

    subject: Subject
    workloads: dict[str, Workload]
    config: EngineConfig
    peers: Sequence[str]
    limits: tuple[float | None, float | None]
    warmup: bool
    traces: Path | None
    installations: Mapping[str, Installation]

    def check(self) -> None:
        """Refuses what can be refused before anything is loaded."""
        for peer in self.peers:
            self._check_peer(peer)
        checkpoint = self.subject.open()
        is_converted = checkpoint.files and checkpoint.files.is_converted()
        if self.peers and is_converted and not self.subject.is_random:
            raise ValueError("a peer cannot read a converted folder; give its source")
        limit = self.config.max_model_len or checkpoint.config.max_positions
        for name, work in self.workloads.items():
            SamplingParams(**work.sampling)
            if not work.temperature and (work.n > 1 or work.top_k > 0 or work.top_p < 1):
                raise ValueError(f"{name} is greedy; --n, --top-k and --top-p need a --temperature")
            if work.longest > (most := min(limit, work.pool_tokens or limit)):
                raise ValueError(
                    f"{name} has requests of up to {work.longest} tokens, but the limit is {most}; "
                    "lower --new-tokens or --prompt-tokens"
                )

    def run(self) -> Iterator[BenchReport]:
        """Yields the report each time that it gains a row."""
        with processes.process(apart=bool(self.peers)) as call:
            machine = call(Machine.measure, self.config.dtype, *self.limits, self._devices)
            report = call(self._empty_report, machine)
            options = self.config, self.warmup, self.traces
            call(processes.build, "cbjax.bench.ours:CbjaxTimer", self.subject, machine, *options)
            yield from self._add_rows(report, "cbjax", partial(call, processes.run))
        for peer in self.peers:
            if peer in INSTALLED_APART:
                timer = INSTALLED_APART[peer](self.subject, machine, self.installations[peer])
                yield from self._add_rows(report, peer, timer.run)
                continue
            with processes.process(apart=True) as call:
                name = f"cbjax.bench.peers:{TORCH_PEERS[peer]}"
                call(processes.build, name, self.subject, machine)
                yield from self._add_rows(report, peer, partial(call, processes.run))

    @property
    def _devices(self) -> int:
        return self.config.tensor_parallel or 1

    def _check_peer(self, peer: str) -> None:
        if peer not in PEERS:
            raise ValueError(f"--compare takes one of {', '.join(PEERS)}, not {peer!r}")
        if peer in INSTALLED_APART:
            self.installations[peer].version()
        elif self._devices > 1:
            raise ValueError(f"--compare {peer} runs on one device; drop it or --tensor-parallel")
        elif not importlib.util.find_spec("torch"):
            raise ValueError(f"--compare {peer} needs PyTorch; install cbjax[bench]")

    def _empty_report(self, machine: Machine) -> BenchReport:
        model, libraries = self.subject.open(), ["jax", "transformers"]
        if TORCH_PEERS.keys() & self.peers:
            libraries.append("torch")
        versions = {name: importlib.metadata.version(name) for name in libraries}
        for peer in INSTALLED_APART.keys() & self.peers:
            versions[peer] = self.installations[peer].version()
        return BenchReport(
            subject=self.subject,
            machine=machine,
            versions=versions,
            workloads=self.workloads,
            rooflines={
                name: machine.least_seconds(model, x, self.config, not self.subject.is_random)
                for name, x in self.workloads.items()
            },
        )

    def _add_rows(
        self, report: BenchReport, engine: str, run: Callable[[str, Workload], Result]
    ) -> Iterator[BenchReport]:
        for name, workload in self.workloads.items():
            try:
                report.add(name, engine, run(name, workload))
            except Exception as error:  # The other rows are still worth having.
                report.add(name, engine, str(error) or repr(error))
            yield report
