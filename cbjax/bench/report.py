"""A benchmark's results, as JSON and as a table."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cbjax.bench.results import Result
from cbjax.bench.roofline import Machine
from cbjax.bench.shapes import Subject
from cbjax.bench.workloads import Workload

# Each column's heading, its field, and the factor and format of that.
COLUMNS: tuple[tuple[str, str, float, str], ...] = (
    ("tok/s", "tokens_per_second", 1, ",.1f"),
    ("Roofline %", "roofline_share", 100, ".1f"),
    ("First token ms", "first_token", 1e3, ",.0f"),
    ("Between ms", "between_tokens", 1e3, ",.1f"),
    ("Start-up s", "startup", 1, ".1f"),
    ("Host ms", "host_per_step", 1e3, ".2f"),
    ("Padding %", "padding", 100, ".1f"),
    ("Tokens a step", "tokens_per_step", 1, ".2f"),
)


@dataclasses.dataclass
class BenchReport:
    """The results of a benchmark, by workload and engine.

    `rooflines` has each workload's least seconds. A row that failed has only its `error`.
    """

    subject: Subject
    machine: Machine
    versions: dict[str, str]
    workloads: dict[str, Workload]
    rooflines: dict[str, float]
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def add(self, workload: str, engine: str, result: Result | str) -> None:
        row: dict[str, Any] = {"workload": workload, "engine": engine}
        if isinstance(result, str):
            row["error"] = result
        else:
            row["tokens_per_second"] = result.output_tokens / result.seconds
            row["roofline_share"] = self.rooflines[workload] / result.seconds
            row |= dataclasses.asdict(result)
        self.rows.append(row)

    @property
    def latest(self) -> str:
        row = self.rows[-1]
        outcome = row["error"] if "error" in row else f"{row['tokens_per_second']:,.1f} tok/s"
        return f"{row['workload']} on {row['engine']}: {outcome}"

    def __str__(self) -> str:
        def cell(row: dict[str, Any], field: str, factor: float, form: str) -> str:
            value = row.get(field)
            median = value[0] if isinstance(value, list) else value
            return "" if median is None else format(median * factor, form)

        rows = sorted(self.rows, key=lambda row: list(self.workloads).index(row["workload"]))
        lines = [["Workload", "Engine", *(heading for heading, *_ in COLUMNS)]]
        for row in rows:
            engine = f"{row['engine']} ({row.get('attention', 'failed')})"
            lines.append([row["workload"], engine, *(cell(row, *column[1:]) for column in COLUMNS)])
        weights = "random" if self.subject.is_random else "real"
        return f"{self.subject.model}, {weights} weights, {self.machine}\n\n{table(lines, 2)}"


def table(lines: Sequence[Sequence[str]], labels: int) -> str:
    """The first `labels` columns hold words, and the others numbers. Nothing is ever cut short."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formats = [f"{{:{'<' if i < labels else '>'}{width}}}" for i, width in enumerate(widths)]
    return "\n".join("  ".join(formats).format(*line).rstrip() for line in lines)
