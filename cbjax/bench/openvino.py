"""Times OpenVINO GenAI's continuous batching on a CPU."""

import tempfile
from pathlib import Path
from typing import Any, ClassVar

from cbjax.bench.installation import Installation
from cbjax.bench.results import Result, SampleTiming, summarize
from cbjax.bench.roofline import Machine
from cbjax.bench.shapes import Subject
from cbjax.bench.workloads import REHEARSED_TOKENS, Workload

SCRIPT = Path(__file__).with_name("openvino_script.py")
PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


class OpenVino(Installation):
    """Its options are the properties of a `ContinuousBatchingPipeline`."""

    name = "openvino"
    title = "OpenVINO GenAI"
    package = "openvino_genai"
    environment: ClassVar = {"OPENVINO_TELEMETRY_OPTOUT": "1"}


class OpenVinoTimer:
    """The timer of OpenVINO. It exports the model once, and starts a process for each workload."""

    def __init__(self, subject: Subject, machine: Machine, installation: Installation) -> None:
        self._subject, self._machine, self._installation = subject, machine, installation
        self._checkpoint = subject.open()
        self._folder = tempfile.TemporaryDirectory()
        self._exported = Path(self._folder.name, "exported")

    def run(self, name: str, workload: Workload) -> Result:
        if self._machine.platform != "cpu":
            raise ValueError("OpenVINO is compared on a CPU; set JAX_PLATFORMS=cpu")
        if workload.pool_tokens:
            raise ValueError("OpenVINO's pool cannot be given in tokens")
        if not self._exported.exists():
            self._export()
        vocab_size = self._checkpoint.config.vocab_size
        timed = workload.jobs(vocab_size, 1)
        precision = {"INFERENCE_PRECISION_HINT": PRECISIONS[self._machine.dtype]}
        task: dict[str, Any] = {
            "model": str(self._exported),
            "properties": {**precision, **self._installation.options},
            "sampling": workload.sampling,
            "rehearsal": workload.jobs(vocab_size, 0, REHEARSED_TOKENS),
            "timed": timed,
        }
        result = self._installation.run_script(SCRIPT, task)
        # It reports no times for single samples.
        outputs = [
            SampleTiming(length, None, result["seconds"]) for length in result.pop("lengths")
        ]
        return Result(attention="paged", **result, **summarize(outputs, timed, workload.n))

    def _export(self) -> None:
        config = Path(self._folder.name, "config")
        settings = self._checkpoint.settings
        is_random = self._subject.is_random
        (settings.get_text_config() if is_random else settings).save_pretrained(config)
        task = {
            "export_to": str(self._exported),
            "config": str(config),
            "weights": None if is_random else self._subject.model,
            "dtype": self._machine.dtype,
        }
        self._installation.run_script(SCRIPT, task)
