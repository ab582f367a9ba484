"""Runs this device's kernels and a whole engine against the references, and times a workload.

All weights are random, so nothing but a model's config is read.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from cbjax.bench.ours import CbjaxTimer
from cbjax.bench.roofline import Machine
from cbjax.bench.shapes import (
    Subject,
    one_of_each_kind,
    random_model,
    text_vocabulary,
    with_vocabulary,
)
from cbjax.bench.workloads import WORKLOADS
from cbjax.check.report import Report
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.config import FP8, EngineConfig
from cbjax.engine import startup
from cbjax.engine.engine import Engine
from cbjax.execution.compile_cache import use_persistent_cache
from cbjax.execution.selfcheck import SelfCheck
from cbjax.execution.trial import DeviceLostError
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import Decoder
from cbjax.models.dense_pass import DensePass
from cbjax.models.training import dense_logits
from cbjax.planning.plan import Plan
from cbjax.sampling import SamplingParams
from cbjax.utils.allocator import free_memory
from cbjax.utils.device import default_device
from cbjax.utils.units import GIB, format_bytes
from cbjax_kernels import dense_attention, dense_recurrence
from cbjax_kernels.cards import cuda_capability
from cbjax_kernels.fp8 import from_fp8, to_fp8

PROMPT_LENGTHS, NEW_TOKENS, VOCABULARY = (5, 1, 300, 64, 500, 129), 24, 4096
# The engine's mean error in logprobs may be this many times that of a dense pass in its dtype,
ERROR_RATIO = 2
FLOAT32_ERROR = 1e-4  # or this large, since in float32 that pass is the reference.


def default_model() -> str:
    """The largest of three shapes that this device runs in a minute or two."""
    device = default_device()
    if device.platform == "cpu":
        return "SmolLM2-135M"
    free = free_memory(device)
    return "Llama-3.1-8B" if free and free.total > 20 * GIB else "Qwen3-0.6B"


def check(subject: Subject, config: EngineConfig, speed: bool) -> Report:
    report, model = Report(), subject.open_for(config)
    layers = with_vocabulary(one_of_each_kind(model.config), VOCABULARY)
    small = Checkpoint(layers, quantization=model.quantization)
    setup = startup.prepare(small, config)
    plan = setup.forecast()
    use_persistent_cache()
    report.add_versions()
    _describe(report, setup.device)
    report.add(f"{subject.model}'s shape, with random weights", model=subject.model)
    report.add_kernels(plan)

    try:
        _run_trials(report, layers, plan, setup.mesh)
    except DeviceLostError as error:  # No later stage could run.
        report.problems.append(str(error))
        return report
    with report.surviving("the engine"):
        _compare_engine(report, small, dataclasses.replace(config, dtype=plan.dtype))
    if speed:
        with report.surviving("the timed run"):
            _time(report, subject, model, config, plan.dtype)
    return report


def _describe(report: Report, device: Any) -> None:
    facts = {"kind": device.device_kind, "runtime": device.client.platform_version.split("\n")[-1]}
    if capability := cuda_capability(device):
        facts["architecture"] = "sm_{}{}".format(*capability)
    if free := free_memory(device):
        facts["free"] = (
            f"{format_bytes(free.total)} free, {format_bytes(free.largest)} as one array"
        )
    report.add(f"device: {', '.join(dict.fromkeys(facts.values()))}", device=facts)


def _run_trials(report: Report, model: DecoderConfig, plan: Plan, mesh: Mesh) -> None:
    errors = report.facts.setdefault("kernel_errors", {})
    check = SelfCheck(model, mesh)
    for trial, (error, fault) in check.verdicts(plan, ["mosaic", "llvm", "xla"]):
        label = f"{trial.backend_name}, {trial.name}"
        report.add(f"  {label}: error {error:.1e}")
        errors[label] = error if math.isfinite(error) else None
        if fault:
            report.problems.append(fault)


def _compare_engine(report: Report, checkpoint: Checkpoint, config: EngineConfig) -> None:
    """Its logprobs, from chunked prompts and from decodes, against a dense pass in float32."""
    model = random_model(checkpoint, str(config.dtype), quantization=config.quantization)
    small = checkpoint.config
    longest = min(max(PROMPT_LENGTHS) + NEW_TOKENS, config.max_model_len or small.max_positions)
    random = np.random.default_rng(0)
    lengths = [max(min(length, longest - NEW_TOKENS), 1) for length in PROMPT_LENGTHS]
    prompts = [random.integers(text_vocabulary(small), size=length).tolist() for length in lengths]
    # One bucket makes few programs, and cuts the longer prompts into chunks.
    sizes = {"token_buckets": (256,), "max_batch_tokens": 256, "max_batch_requests": 8}
    with Engine(model, config, max_model_len=longest, **sizes) as engine:  # type: ignore[arg-type]
        sampling = SamplingParams(temperature=1.0, top_p=0.9, seed=0, max_new_tokens=NEW_TOKENS)
        completions = engine.generate(
            prompts, sampling, progress=False, logprobs=0, prompt_logprobs=0
        )

    ids = np.zeros((len(prompts), longest), np.int32)
    found = np.full((len(prompts), longest - 1), np.nan)
    for row, c in enumerate(completions):
        if c.error or c.prompt_logprobs is None or c.logprobs is None:
            raise RuntimeError(c.error)
        tokens = [*c.prompt_ids, *c.token_ids]
        ids[row, : len(tokens)] = tokens
        found[row, : len(tokens) - 1] = [*c.prompt_logprobs[1:], *c.logprobs]
    wide = DensePass(model.dtype, jnp.float32).prepared(model)
    exact = np.asarray(_logprobs(dense_logits, wide, ids))
    forward = _logits_with_fp8_kv if config.kv_dtype == FP8 else dense_logits
    rounded = np.asarray(_logprobs(forward, model, ids))
    position, prompt_end = np.arange(1, longest), np.array(lengths)[:, None]
    is_output = (position >= prompt_end) & (position < prompt_end + NEW_TOKENS)

    errors = report.facts.setdefault("engine_errors", {})
    for name, where in ("prompts", position < prompt_end), ("outputs", is_output):
        ours, dense = (float(np.abs(x - exact)[where].mean()) for x in (found, rounded))
        allowed = max(ERROR_RATIO * dense, FLOAT32_ERROR)
        errors[name] = {"error": ours, "allowed": allowed}
        line = f"its {name}' logprobs are off by {ours:.1e} on average, of {allowed:.1e} allowed"
        report.add(f"engine: {line}")
        if not ours <= allowed:
            report.problems.append(f"the engine: {line}")


def _logits_with_fp8_kv(model: Decoder, ids: jax.Array) -> jax.Array:
    def attend(layer: int, q: jax.Array, k: jax.Array, v: jax.Array, *sinks: Any) -> jax.Array:
        k, v = from_fp8(to_fp8(k)), from_fp8(to_fp8(v))
        return dense_attention(model.config.attentions[layer], q, k, v, *sinks)

    def recur(layer: int, *inputs: Any) -> jax.Array:
        return dense_recurrence(model.config.recurrences[layer], *inputs)

    positions = jnp.arange(ids.shape[1])
    return jax.lax.map(lambda row: model.logits(model(row, positions, attend, recur)), ids)


@functools.partial(jax.jit, static_argnums=0)
def _logprobs(forward: Callable[..., jax.Array], model: Decoder, ids: jax.Array) -> jax.Array:
    """Of each token but the first, given those before it."""
    logprobs = jax.nn.log_softmax(forward(model, ids)[:, :-1])
    return jnp.take_along_axis(logprobs, ids[:, 1:, None], axis=2)[..., 0]


def _time(
    report: Report, subject: Subject, model: Checkpoint, config: EngineConfig, dtype: str
) -> None:
    machine = Machine.measure(dtype, None, None)
    name = "laptop" if machine.platform == "cpu" else "few"
    workload = WORKLOADS[name]
    result = CbjaxTimer(subject, machine, config, warmup=False, traces=None).run(name, workload)
    rate = result.output_tokens / result.seconds
    share = machine.least_seconds(model, workload, config) / result.seconds
    report.add(
        f"speed: {rate:,.0f} tok/s on `{name}`, {share:.0%} of the roofline for {machine}",
        speed={"workload": name, "tokens_per_second": rate, "roofline_share": share},
    )
