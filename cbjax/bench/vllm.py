"""Times vLLM."""

import tempfile
from pathlib import Path
from typing import Any, ClassVar

from cbjax.bench.installation import Installation
from cbjax.bench.results import Result, SampleTiming, summarize
from cbjax.bench.roofline import Machine
from cbjax.bench.shapes import Subject
from cbjax.bench.workloads import REHEARSED_TOKENS, Workload

SCRIPT = Path(__file__).with_name("vllm_script.py")


class Vllm(Installation):
    """Its options are arguments of `vllm.LLM`."""

    name = package = "vllm"
    title = "vLLM"
    # On a CPU, vLLM would keep a core out of its matmuls, while cbjax uses them all.
    environment: ClassVar = {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}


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
            result = self._installation.run_script(SCRIPT, task)
        outputs = [SampleTiming(*x) for x in result.pop("outputs")]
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
