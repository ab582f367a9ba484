"""Ways to drive and watch an engine that need no PyTorch."""

import contextlib
import json
import re
import resource
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
from typer.testing import CliRunner

import cbjax
from cbjax import SamplingParams
from cbjax.cli import app
from cbjax.execution.runner import Runner
from cbjax.models import families
from cbjax.utils.transformers_import import import_transformers
from tests.verdicts import unshared

SMALL = ["--page-size", "4", "--token-buckets", "32", "--max-batch-requests", "8"]
# Tests on tiny models mostly wait for the compiler. Only jax 0.10 has its older, quicker emitters.
QUICK_OPTIONS = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True} | (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
QUICK_COMPILES = " ".join(f"--{name}={value}".lower() for name, value in QUICK_OPTIONS.items())
COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
dense_logits = jax.jit(cbjax.dense_logits)


def card(kind, capability, shared_kib=227, **attributes):
    """What planning reads of a JAX device."""
    return SimpleNamespace(
        platform="gpu",
        device_kind=kind,
        compute_capability=capability,
        core_count=132,
        shared_memory_per_block_optin=shared_kib * 1024,
        **attributes,
    )


def collectives(program_text):
    return COLLECTIVE.findall(program_text.partition("\nENTRY")[2])


def command(*arguments, status=0):
    """Runs `cbjax` in this process."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def results_in(path):
    """A job's results in order, without their timing."""
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    for row in rows:
        del row["timing"]
    return sorted(rows, key=lambda row: (row["prompt_index"], row["sample_index"]))


@contextlib.contextmanager
def file_size_limit(size):
    """Stands in for a full disk: a write stops short, and the next one fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an item whenever JAX compiles, or loads from its cache."""
    events = []

    def note(event, seconds, **details):
        events.extend([details] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        with unshared():
            yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def random_prompts(lengths, vocab=256, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(3, vocab, length).tolist() for length in lengths]


def exactly(lengths, **fields):
    """Sampling that makes each prompt's output exactly this long."""
    return [SamplingParams(max_new_tokens=n, ignore_eos=True, **fields) for n in lengths]


def completion(prompt, output, **fields):
    """One that no engine made."""
    unset = [
        "stop_reason",
        "error",
        "logprobs",
        "top_logprobs",
        "prompt_logprobs",
        "prompt_top_logprobs",
    ]
    defaults = dict.fromkeys(unset) | {
        "text": "",
        "prompt_index": 0,
        "sample_index": 0,
        "finish_reason": "length",
        "weight_versions": [0] if output else [],
        "version_starts": [0] if output else [],
        "timing": cbjax.Timing(first_token=None, total=0),
    }
    return cbjax.Completion(prompt_ids=prompt, token_ids=output, **defaults | fields)


def tokens(completions):
    return [completion.token_ids for completion in completions]


def drain(engine, max_steps=2000):
    """Steps until the added requests are done, and returns their deltas."""
    deltas = []
    for _ in range(max_steps):
        if not engine.has_unfinished():
            return deltas
        deltas += engine.step()
    raise AssertionError(f"not finished after {max_steps} steps")


def completions_of(deltas):
    finals = sorted(
        (d for d in deltas if d.completion), key=lambda d: (d.request_id, d.sample_index)
    )
    return [delta.completion for delta in finals]


def runner_of(engine):
    return engine._client.call(lambda core: core.runner)


def decoder_config(family, **settings):
    return families.decoder_config(import_transformers().AutoConfig.for_model(family, **settings))


@contextlib.contextmanager
def recorded_logits(model):
    """Yields the logits that engines sample from, as {prompt index: {position: logits}}."""
    recorded, prompt_in, launch, sample = {}, {}, Runner.launch_forward, Runner._sample

    def note_slots(self, step):
        prompt_in.update({s.slot: s.request.prompt_index for s in step.admitted})
        return launch(self, step)

    def record(self, head, ends, with_logprobs):
        logits = np.asarray(jax.jit(type(model).logits)(model, ends.hidden))
        for slot, length, row in zip(
            ends.slots.tolist(), ends.lengths.tolist(), logits, strict=True
        ):
            if slot in prompt_in:
                recorded.setdefault(prompt_in[slot], {})[length] = row
        return sample(self, head, ends, with_logprobs)

    with mock.patch.multiple(Runner, launch_forward=note_slots, _sample=record):
        yield recorded


def stacked(recorded):
    """All recorded logits, by prompt and then by position."""
    return np.stack([rows[at] for _, rows in sorted(recorded.items()) for at in sorted(rows)])


def rms(x):
    return float(np.sqrt(np.mean(np.square(x))))
