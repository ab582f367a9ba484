"""Times vLLM, in a Python environment of its own, since it pins PyTorch and CUDA's libraries."""

import dataclasses
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cbjax.bench.results import Output, Result, summarize
from cbjax.bench.roofline import Machine
from cbjax.bench.shapes import Subject
from cbjax.bench.workloads import REHEARSED_TOKENS, Workload

SCRIPT = Path(__file__).with_name("vllm_script.py")
STDERR = 2  # vLLM logs to stdout, which is for the report.
# On a CPU, vLLM would keep a core out of its matmuls, while cbjax uses them all.
ALL_CORES = {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
# Importing vLLM would take many seconds, and its builds' distributions differ in name.
PRINT_VERSION = """
from importlib.metadata import packages_distributions, version
print(version(packages_distributions()["vllm"][0]))
"""


@dataclasses.dataclass(frozen=True)
class Installation:
    """A Python that has vLLM, and the user's own arguments for `vllm.LLM`."""

    python: str
    options: Mapping[str, Any]

    def version(self) -> str:
        found = self.run("-c", PRINT_VERSION, capture_output=True)
        if found.returncode:
            raise ValueError(
                f"{self.python} has no vLLM; give --vllm-python one that has, of 3.11 or later"
            )
        return found.stdout.strip()

    def run(self, *arguments: str | Path, **streams: Any) -> subprocess.CompletedProcess[str]:
        if not (python := shutil.which(self.python)):
            raise ValueError(f"--vllm-python is {self.python}, which is not a program")
        # vLLM compiles with tools from its environment, such as ninja.
        path = os.pathsep.join([str(Path(python).absolute().parent), *os.get_exec_path()])
        # Without -P, this folder's flashinfer.py and vllm.py would hide the real packages.
        command = [python, "-P", *arguments]
        environment = {**ALL_CORES, **os.environ, "PATH": path}
        return subprocess.run(command, env=environment, text=True, check=False, **streams)


class VllmTimer:
    """The timer of vLLM, which starts a process and an engine for each workload."""

    def __init__(self, subject: Subject, machine: Machine, installation: Installation) -> None:
        self._subject, self._machine, self._installation = subject, machine, installation
        self._checkpoint = subject.open()

    def run(self, name: str, workload: Workload) -> Result:
        vocab_size = self._checkpoint.config.vocab_size
        timed = workload.jobs(vocab_size, 1)
        with tempfile.TemporaryDirectory() as folder:
            task = {
                "options": self._model(folder) | self._options(workload),
                "sampling": workload.sampling | {"ignore_eos": True},
                "rehearsal": workload.jobs(vocab_size, 0, REHEARSED_TOKENS),
                "timed": timed,
            }
            task_path, result_path = Path(folder, "task.json"), Path(folder, "result.json")
            task_path.write_text(json.dumps(task))
            done = self._installation.run(SCRIPT, task_path, result_path, stdout=STDERR)
            if done.returncode:
                raise ValueError(f"vLLM ended with status {done.returncode}; its log is above")
            result = json.loads(result_path.read_text())
        outputs = [Output(*x) for x in result.pop("outputs")]
        return Result(attention="auto", **result, **summarize(outputs, timed, workload.n))

    def _model(self, folder: str) -> dict[str, Any]:
        """The arguments that name the model. A config that no file has yet goes into `folder`."""
        subject, settings = self._subject, self._checkpoint.settings
        if subject.is_random:
            settings.get_text_config().save_pretrained(folder)
            return {"model": folder, "load_format": "dummy"}
        if subject.config_overrides:
            settings.save_pretrained(folder)
            return {"model": subject.model, "hf_config_path": folder}
        return {"model": subject.model}

    def _options(self, workload: Workload) -> dict[str, Any]:
        machine = self._machine
        options: dict[str, Any] = {
            "dtype": machine.dtype,
            "tensor_parallel_size": machine.devices,
            "max_model_len": workload.longest,  # It refuses a pool that is smaller than this.
            "skip_tokenizer_init": True,
            "disable_log_stats": False,  # Or its results have no times.
        }
        if tokens := workload.pool_tokens:
            options["kv_cache_memory_bytes"] = machine.pool_bytes(self._checkpoint.config, tokens)
        if "async_batching" in workload.engine:
            options["async_scheduling"] = workload.engine["async_batching"]
        return {**options, **self._installation.options}
