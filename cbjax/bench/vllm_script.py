"""Runs one workload on vLLM. It is a script for vLLM's own Python, so it imports nothing of cbjax.

Its arguments are two JSON files: the task to read, and the result to write.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import transformers
import vllm


def measure(task: dict[str, Any]) -> dict[str, Any]:
    options = task["options"]
    if options.get("load_format") == "dummy":  # A built-in shape does not name its class.
        config = transformers.AutoConfig.from_pretrained(options["model"])
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        options.setdefault("hf_overrides", {"architectures": [model_class.__name__]})
    start = time.monotonic()
    llm = vllm.LLM(**options)
    startup = time.monotonic() - start
    _generate(llm, task["rehearsal"], task["sampling"])
    seconds, outputs = _generate(llm, task["timed"], task["sampling"])
    return {"startup": startup, "seconds": seconds, "outputs": outputs}


def _generate(
    llm: Any, requests: list[Any], sampling: dict[str, Any]
) -> tuple[float, list[tuple[int, float, float]]]:
    """The seconds in all, and each sample's length and the times of its first and last tokens."""
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    params = [vllm.SamplingParams(max_tokens=new, **sampling) for _, new in requests]
    start = time.monotonic()  # The clock of vLLM's own timestamps.
    results = llm.generate(prompts, params, use_tqdm=False)
    return time.monotonic() - start, [
        (len(sample.token_ids), x.metrics.first_token_ts - start, x.metrics.last_token_ts - start)
        for x in results
        for sample in x.outputs
    ]


if __name__ == "__main__":
    task_path, result_path = map(Path, sys.argv[1:])
    result_path.write_text(json.dumps(measure(json.loads(task_path.read_text()))))
