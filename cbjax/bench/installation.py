"""A peer that runs in a Python environment of its own, since it pins its libraries."""

import dataclasses
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

STDERR = 2  # Peers log to stdout, which is for the report.
# Importing a peer would take many seconds, and its builds' distributions may differ in name.
PRINT_VERSION = """
import sys
from importlib.metadata import packages_distributions, version
print(version(packages_distributions()[sys.argv[1]][0]))
"""


@dataclasses.dataclass(frozen=True)
class Installation:
    """A Python that has a peer, and the user's own options for that peer.

    Attributes:
        name: The peer's, as in `--compare`.
        environment: Variables that it gets, unless the user has set them.
    """

    python: str
    options: Mapping[str, Any]
    name: ClassVar[str]
    title: ClassVar[str]
    package: ClassVar[str]
    environment: ClassVar[Mapping[str, str]]

    def version(self) -> str:
        found = self._run("-c", PRINT_VERSION, self.package, capture_output=True)
        if found.returncode:
            raise ValueError(
                f"{self.python} has no {self.title}; give --{self.name}-python one that has, "
                "of 3.11 or later"
            )
        return found.stdout.strip()

    def run_script(self, script: Path, task: Mapping[str, Any]) -> Any:
        """Runs a script whose arguments are two JSON files: its task, and its result."""
        with tempfile.TemporaryDirectory() as folder:
            task_path = Path(folder, "task.json")
            result_path = Path(folder, "result.json")
            task_path.write_text(json.dumps(task))
            status = self._run(script, task_path, result_path, stdout=STDERR).returncode
            if status:
                raise ValueError(f"{self.title} ended with status {status}; its log is above")
            return json.loads(result_path.read_text())

    def _run(self, *arguments: str | Path, **streams: Any) -> subprocess.CompletedProcess[str]:
        if not (python := shutil.which(self.python)):
            raise ValueError(f"--{self.name}-python is {self.python}, which is not a program")
        # A peer may compile with tools from its environment, such as ninja.
        path = os.pathsep.join([str(Path(python).absolute().parent), *os.get_exec_path()])
        # Without -P, this folder's files, such as vllm.py, would hide the real packages.
        command = [python, "-P", *arguments]
        environment = {**self.environment, **os.environ, "PATH": path}
        return subprocess.run(command, env=environment, text=True, check=False, **streams)
