"""Exports a model for OpenVINO, or runs one workload on it. It imports nothing of cbjax.

Its arguments are two JSON files: the task to read, and the result to write.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np


def export(task: dict[str, Any]) -> None:
    """Weights keep their stored dtype, which the exporter would cut to 8 bits in a large model."""
    import transformers
    from optimum.intel import OVModelForCausalLM

    config = transformers.AutoConfig.from_pretrained(task["config"])
    if task["weights"]:
        model = transformers.AutoModelForCausalLM.from_pretrained(task["weights"], config=config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=task["dtype"])
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        exported = OVModelForCausalLM.from_pretrained(
            source, export=True, compile=False, load_in_8bit=False
        )
        exported.save_pretrained(task["export_to"])


def measure(task: dict[str, Any]) -> dict[str, Any]:
    import openvino_genai

    start = time.perf_counter()
    scheduler = openvino_genai.SchedulerConfig()
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        task["model"], scheduler, "CPU", task["properties"]
    )
    startup = time.perf_counter() - start
    _generate(pipeline, task["rehearsal"], task["sampling"])
    seconds, lengths = _generate(pipeline, task["timed"], task["sampling"])
    return {"startup": startup, "seconds": seconds, "lengths": lengths}


def _generate(
    pipeline: Any, requests: list[Any], sampling: dict[str, Any]
) -> tuple[float, list[int]]:
    """The seconds in all, and each sample's length."""
    import openvino
    import openvino_genai

    options = {"ignore_eos": True, "num_return_sequences": sampling["n"]}
    options["eos_token_id"] = 0  # It is ignored, but OpenVINO refuses a model that has none.
    if sampling["temperature"]:
        options |= {"do_sample": True, "temperature": sampling["temperature"]}
        options |= {"top_p": sampling["top_p"]}
    if sampling["top_k"] > 0:
        options["top_k"] = sampling["top_k"]
    prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt, _ in requests]
    configs = [
        openvino_genai.GenerationConfig(max_new_tokens=new, **options) for _, new in requests
    ]
    start = time.perf_counter()
    results = pipeline.generate(prompts, configs)
    seconds = time.perf_counter() - start
    return seconds, [len(ids) for result in results for ids in result.m_generation_ids]


if __name__ == "__main__":
    task_path, result_path = map(Path, sys.argv[1:])
    task = json.loads(task_path.read_text())
    result_path.write_text(json.dumps((export if "export_to" in task else measure)(task)))
