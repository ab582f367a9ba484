"""Times transformers on the same work: its continuous batching, and its padded `generate`."""

import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.generation.continuous_batching.utils import WorkloadHints

from cbjax.bench.results import Result, SampleTiming, summarize
from cbjax.bench.roofline import Machine
from cbjax.bench.shapes import Subject
from cbjax.bench.workloads import REHEARSED_TOKENS, BenchRequest, Workload

PAGE_SIZE = 256  # transformers' default.
NO_EOS = -1


class Peer:
    """The timer of one of transformers' ways to generate."""

    def __init__(self, subject: Subject, machine: Machine) -> None:
        self._on_gpu = machine.platform != "cpu"
        if self._on_gpu and not torch.cuda.is_available():
            raise ValueError(f"cbjax ran on {machine.device}, but this PyTorch cannot use a GPU")
        transformers.logging.disable_progress_bar()
        checkpoint, dtype = subject.open(), getattr(torch, machine.dtype)
        device, auto = "cuda" if self._on_gpu else "cpu", transformers.AutoModelForCausalLM
        if subject.is_random:
            with torch.device(device):
                model = auto.from_config(checkpoint.settings.get_text_config(), dtype=dtype)
        else:
            model = auto.from_pretrained(subject.model, config=checkpoint.settings, dtype=dtype)
        self._model, self._vocab_size = model.to(device).eval(), checkpoint.config.vocab_size
        # The checkpoint's own penalties and stops must not fill in what a workload leaves unset.
        self._model.generation_config = transformers.GenerationConfig()

    def _time(
        self, workload: Workload, run: Callable[[list[BenchRequest]], list[SampleTiming]]
    ) -> dict[str, Any]:
        # On a GPU it captures a CUDA graph for each new shape, so the rehearsal has to be whole.
        run(workload.jobs(self._vocab_size, 0, None if self._on_gpu else REHEARSED_TOKENS))
        jobs, start = workload.jobs(self._vocab_size, 1), time.perf_counter()
        outputs = run(jobs)
        seconds, attention = time.perf_counter() - start, self._model.config._attn_implementation
        return {"seconds": seconds, "attention": attention, **summarize(outputs, jobs, workload.n)}


class ContinuousBatching(Peer):
    """The peer that is transformers' continuous batching."""

    def run(self, name: str, workload: Workload) -> Result:
        def generate(jobs: list[BenchRequest]) -> list[SampleTiming]:
            outputs: list[SampleTiming] = []
            start = time.perf_counter()
            for job in jobs:
                manager.add_request(
                    job.prompt, max_new_tokens=job.new_tokens, record_timestamps=True
                )
            while len(outputs) < len(jobs) * workload.n:
                if result := manager.get_result(timeout=1):
                    if result.error:
                        raise ValueError(result.error)
                    count, times = len(result.generated_tokens), result.timestamps
                    first = times[0] - start if len(times) == count else None
                    outputs.append(SampleTiming(count, first, times[-1] - start))
                elif not manager.is_running():
                    raise ValueError("transformers' generation thread has stopped")
            return outputs

        hints = WorkloadHints(
            max_prompt_length=workload.shared_prefix + workload.prompt_tokens.high,
            max_generated_length=workload.new_tokens.high,
            num_requests=workload.requests * workload.n,
        )
        start = time.perf_counter()
        with self._model.continuous_batching_context_manager(
            generation_config=_sampling(workload, eos_token_id=NO_EOS),
            continuous_batching_config=self._options(workload),
            workload_hints=hints,
        ) as manager:
            return Result(startup=time.perf_counter() - start, **self._time(workload, generate))

    def _options(self, workload: Workload) -> Any:
        """Its counterparts of the workload's settings. It has no async batching on a CPU."""
        options: dict[str, Any] = {}
        if workload.pool_tokens:
            options["num_blocks"] = -(-workload.pool_tokens // PAGE_SIZE)
        if self._on_gpu:
            options["use_async_batching"] = workload.engine.get("async_batching")
        if not workload.engine.get("decode_fast_path", True):
            options["max_blocks_per_request"] = 0
        # It moves from sdpa to flash attention where it can. Releases differ in how to stop that.
        stays = workload.engine.get("attention") == "xla"
        if has_switch := hasattr(transformers.ContinuousBatchingConfig, "auto_switch_to_flash"):
            options["auto_switch_to_flash"] = not stays
        self._model.set_attn_implementation("paged|sdpa" if stays and not has_switch else "sdpa")
        return transformers.ContinuousBatchingConfig(**options)


class PaddedGenerate(Peer):
    """The peer that is one padded `generate`. Only the tokens that are due count."""

    def run(self, name: str, workload: Workload) -> Result:
        def generate(jobs: list[BenchRequest]) -> list[SampleTiming]:
            start, times = time.perf_counter(), []

            def note_time(ids: torch.Tensor, *scores: Any, **details: Any) -> torch.Tensor:
                ids[0, -1].item()  # Waits for a GPU, as `generate` does in each step anyway.
                times.append(time.perf_counter() - start)
                return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

            prompts = [torch.tensor(job.prompt, device=self._model.device) for job in jobs]
            ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, padding_side="left")
            longest = max(job.new_tokens for job in jobs)
            self._model.generate(
                ids.clamp(min=0),
                _sampling(workload, max_new_tokens=longest),
                attention_mask=(ids >= 0).long(),
                stopping_criteria=[note_time],
            )
            lengths = [min(job.new_tokens, len(times)) for job in jobs] * workload.n
            return [SampleTiming(length, times[0], times[length - 1]) for length in lengths]

        return Result(startup=0, **self._time(workload, generate))


def _sampling(workload: Workload, **fields: Any) -> Any:
    if workload.temperature:
        fields |= {name: getattr(workload, name) for name in ("temperature", "top_k", "top_p")}
    return transformers.GenerationConfig(
        do_sample=workload.temperature > 0,
        num_return_sequences=workload.n,
        pad_token_id=0,
        **fields,
    )
