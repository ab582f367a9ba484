"""What one engine did with one workload."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cbjax.bench.workloads import BenchRequest


class SampleTiming(NamedTuple):
    """A sample's length, and the seconds from the start to its first token and to its last."""

    tokens: int
    first: float | None  # transformers forgets it when it preempts a request.
    last: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """The measurements of one workload on one engine.

    Times are in seconds. The fields after `startup` are None for a peer.

    Attributes:
        first_token, between_tokens: The median and the 99th percentile over samples, the latter
            of each sample's mean gap.
        startup: From loaded weights to an engine that has all the programs for this workload.
            vLLM's and OpenVINO's include loading them.
        host_per_step, dispatch_per_step: The host's own work, and its calls of programs.
        padding: The share of the steps' tokens that only filled their buckets.
        tokens_per_step: What a step adds to a sample, which only speculation raises above 1.
    """

    attention: str
    output_tokens: int
    seconds: float
    first_token: list[float] | None
    between_tokens: list[float] | None
    startup: float
    host_per_step: float | None = None
    dispatch_per_step: float | None = None
    padding: float | None = None
    tokens_per_step: float | None = None
    preemptions: int | None = None


def summarize(
    outputs: Sequence[SampleTiming], jobs: Sequence[BenchRequest], n: int
) -> dict[str, Any]:
    """The fields of a `Result` that follow from a run's outputs."""
    if sorted(x.tokens for x in outputs) != sorted([job.new_tokens for job in jobs] * n):
        made, due = sum(x.tokens for x in outputs), n * sum(job.new_tokens for job in jobs)
        raise ValueError(f"the run made {made} tokens where {due} were due, so it does not count")
    firsts = [x.first for x in outputs if x.first]
    gaps = [(x.last - x.first) / (x.tokens - 1) for x in outputs if x.first and x.tokens > 1]
    return {
        "output_tokens": sum(x.tokens for x in outputs),
        "first_token": np.percentile(firsts, [50, 99]).tolist() if firsts else None,
        "between_tokens": np.percentile(gaps, [50, 99]).tolist() if gaps else None,
    }
