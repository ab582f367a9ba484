"""What a check found, as JSON and as text for a bug report."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import traceback
from collections.abc import Iterator
from typing import Any

from cbjax import __version__
from cbjax.planning.plan import Plan

LIBRARIES = "jax", "jaxlib", "flax", "transformers"


@dataclasses.dataclass
class Report:
    """The findings of `cbjax check`.

    `facts` are the fields of the JSON, and `lines` the same in words.
    """

    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    lines: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)

    def add(self, line: str, **facts: Any) -> None:
        self.lines.append(line)
        self.facts.update(facts)

    def add_versions(self) -> None:
        versions = {"cbjax": __version__, "Python": platform.python_version()}
        versions |= {name: importlib.metadata.version(name) for name in LIBRARIES}
        self.add(", ".join(" ".join(pair) for pair in versions.items()), versions=versions)

    def add_kernels(self, plan: Plan) -> None:
        kernels = plan.kernels.summary
        summary = ", ".join(f"{names} {op}" for op, names in kernels.items())
        self.add(f"kernels: {summary}, in {plan.dtype}", kernels=kernels, dtype=plan.dtype)
        # These say why XLA serves a part.
        self.lines += [f"  {x}" for x in plan.reasons if "XLA and not the" in x]

    @contextlib.contextmanager
    def surviving(self, stage: str) -> Iterator[None]:
        """Makes a stage's failure a problem, since the other stages are still worth having."""
        try:
            yield
        except Exception as error:
            self.problems.append(f"{stage}: {traceback.format_exception_only(error)[0].strip()}")

    def as_dict(self) -> dict[str, Any]:
        return {"ok": not self.problems, **self.facts, "problems": self.problems}

    def __str__(self) -> str:
        verdict = [f"FAILED: {problem}" for problem in self.problems] or ["Everything passed."]
        return "\n".join([*self.lines, "", *verdict])
