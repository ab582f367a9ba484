"""What `/metrics` reports, in Prometheus's format."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from cbjax.outputs import Completion, EngineStats

SECONDS = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2, 5)]

# Each name's field of `EngineStats`, and its description.
GAUGES = {
    "running_samples": ("running", "Samples that are in the running batch."),
    "waiting_samples": ("waiting", "Samples that wait to run, preempted ones included."),
    "pages_in_use": ("pages_in_use", "Pages of the KV pool that live requests hold."),
    "pool_use_ratio": (
        "pool_use",
        "The share of the KV pool that live requests hold, from 0 to 1.",
    ),
}
COUNTERS = {
    "cached_prompt_tokens": ("cached_prompt_tokens", "Prompt tokens found in the prefix cache."),
    "preemptions": ("preemptions", "Times that a sample gave up its KV to make room for others."),
    "compiles": ("compiles", "Programs compiled, or loaded from the cache."),
}


class Metrics(Collector):
    """The server's counters and histograms, and the engine's stats, in one registry."""

    def __init__(self, stats: Callable[[], EngineStats]) -> None:
        self._stats, self.registry = stats, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, labels, "cbjax", registry=self.registry)

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(
                name, description, (), "cbjax", registry=self.registry, buckets=SECONDS
            )

        self.errors = counter("errors", "Requests that were refused or failed.", "status")
        self.disconnects = counter("disconnects", "Requests whose client left, or stopped reading.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished samples.")
        self._output_tokens = counter("output_tokens", "Output tokens of finished samples.")
        self._first = histogram(
            "first_token_seconds", "Time from a sample's submission to its first token."
        )
        self._between = histogram("between_tokens_seconds", "A sample's mean time between tokens.")
        self._total = histogram("sample_seconds", "Time from a sample's submission to its end.")

    def observe(self, completion: Completion, prompt_tokens: int) -> None:
        tokens, timing = len(completion.token_ids), completion.timing
        self._prompt_tokens.inc(prompt_tokens)
        self._output_tokens.inc(tokens)
        self._total.observe(timing.total)
        if timing.first_token is not None:
            self._first.observe(timing.first_token)
            if tokens > 1:
                self._between.observe((timing.total - timing.first_token) / (tokens - 1))

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for family, table in (GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS):
            for name, (field, description) in table.items():
                yield family(f"cbjax_{name}", description, getattr(stats, field))
