"""The planned peaks against the programs that XLA compiles, for sm_90 and for this CPU."""

import jax
import pytest

from cbjax.bench.shapes import shape
from cbjax.check.targets import absent_cards
from cbjax.execution.programs import working_bytes
from cbjax.models.config import FULL, SLIDING
from cbjax.models.families.qwen3_5 import RECURRENT
from cbjax.parallel.meshes import choose_mesh
from cbjax.parallel.splits import device_bytes
from cbjax.planning.peaks import CPU_MARGIN
from cbjax.planning.program_keys import StepKind, Task, Variant, all_keys
from cbjax.utils.units import GIB, MIB
from tests.kernels.cards import UNPOLISHED, programs_for

pytestmark = pytest.mark.slow

# Layers take turns in the same memory, so a few of each kind stand for all.
MODELS = {
    "SmolLM2-135M": {},
    "Qwen3-0.6B": {},
    "Llama-3.1-8B": {},
    "Gemma 3 27B": {"layer_types": [SLIDING, SLIDING, FULL]},
    "Gemma 4 31B": {"layer_types": [SLIDING, SLIDING, FULL]},
    "Gemma 4 E2B": {"layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2},
    "Qwen3-30B-A3B": {},
    "DeepSeek-V2-Lite": {"num_attention_heads": 128},  # So that attention is the highest point.
    "gpt-oss-20b": {"layer_types": [SLIDING, FULL]},
    # A narrow MLP makes a recurrent layer the highest point. Nothing of one may outlast it.
    "Qwen3.5-9B": {"layer_types": [RECURRENT] * 5 + [FULL], "intermediate_size": 512},
}
HEAD_LIKE_ANOTHERS = "Gemma 3 27B", "Gemma 4 31B", "Qwen3-30B-A3B", "gpt-oss-20b", "Qwen3.5-9B"
HEAD_LIKE_ANOTHERS += ("DeepSeek-V2-Lite",)


def read_history(logits, token_ids, lengths):
    """The barriers keep its arguments and its result in memory at once, which is the worst case."""
    logits, token_ids = jax.lax.optimization_barrier((logits, token_ids))
    result, token_ids = jax.lax.optimization_barrier((logits[:, ::-1], token_ids))
    return result + token_ids.max(axis=1, keepdims=True)


EVERY_OPTION = {"host_cache_bytes": 4 * GIB, "logits_processors": [read_history]}
SMALLEST = {"max_batch_tokens": 8, "max_batch_requests": 1}


def check_peaks(mesh, name, options, **changes):
    depth = len(MODELS[name].get("layer_types", range(2)))
    model = shape(name, num_hidden_layers=depth, **MODELS[name], **changes)
    plan, programs = programs_for(mesh, model, 48 * GIB, compiler_options=UNPOLISHED, **options)
    overhead = plan.overhead
    largest = {key.kind: key for key in all_keys(plan.config, plan.buckets)}

    def needed(kinds):
        return max(working_bytes(programs[largest[kind]]) for kind in kinds)

    on_cpu = mesh.devices.flat[0].platform == "cpu"
    peaks = [(overhead.layer_peak, needed(largest.keys() & {*StepKind} - {StepKind.VERIFY}))]
    if name not in HEAD_LIKE_ANOTHERS:
        peaks.append((overhead.head_peak, needed([Variant.RANKED, Task.SCORE])))
    for planned, compiled in peaks:
        print(f"{name} {options}: planned {planned / MIB:.0f} MiB, compiled {compiled / MIB:.0f}")
        assert compiled <= planned
        if on_cpu:  # One factor covers float32's arrays, and some programs keep bfloat16's.
            assert planned <= 2 * CPU_MARGIN * 1.25 * compiled + MIB
        else:  # cuBLAS may not take its scratch.
            assert planned <= min(
                max(1.25 * compiled, compiled + 256 * MIB), 3 * compiled + 48 * MIB
            )

    masks = device_bytes(programs.builder.state.masks)  # As many may be on their way to the device.
    beside_state = plan.pool_bytes + overhead.slots - masks - device_bytes(programs.builder.state)
    if plan.swap:
        assert (
            needed(largest.keys() - {*StepKind, *Variant, Task.SCORE}) <= beside_state <= 64 * MIB
        )
    else:
        assert beside_state == 0


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("Llama-3.1-8B", EVERY_OPTION, id="every-option", marks=pytest.mark.oldest_jax),
        ("Llama-3.1-8B", SMALLEST),
        ("Llama-3.1-8B", {"dtype": "float32", "max_batch_tokens": 512}),
        ("Qwen3-0.6B", {"max_batch_tokens": 32768, "max_batch_requests": 1024}),
        ("Gemma 3 27B", {"max_batch_tokens": 16384}),
        ("Gemma 4 31B", {"attention": "xla"}),
        ("Gemma 4 E2B", {}),
        ("gpt-oss-20b", {}),
        ("Qwen3.5-9B", {}),
        ("DeepSeek-V2-Lite", {}),
    ],
)
def test_sm_90(name, options):
    with absent_cards("sm_90") as mesh:
        check_peaks(mesh, name, options)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"vocab_size": 128_257}, {}),
        pytest.param(
            {"vocab_size": 128_257}, {"max_batch_requests": 8}, marks=pytest.mark.oldest_jax
        ),
        ({"vocab_size": 32_003, "intermediate_size": 14_339}, SMALLEST),
    ],
    ids=["sampler", "prompt-logprobs", "layers"],
)
def test_sizes_that_are_no_multiples_of_8_make_no_copy_of_a_weight(changes, options):
    with absent_cards("sm_90") as mesh:
        check_peaks(mesh, "Llama-3.1-8B", options, **changes)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SmolLM2-135M", EVERY_OPTION),
        ("SmolLM2-135M", SMALLEST),
        ("Qwen3-0.6B", {"dtype": "float16"}),
        ("Qwen3-0.6B", {"dtype": "float16", "attention": "xla", "matmul": "xla"}),
        pytest.param(
            "Llama-3.1-8B",
            {"dtype": "bfloat16", "max_batch_tokens": 8192},
            marks=pytest.mark.every_jax,
        ),
        ("Gemma 4 31B", {"max_batch_tokens": 4096, "max_batch_requests": 256}),
        ("Gemma 4 E2B", {}),
        pytest.param(
            "Gemma 3 27B",
            {"dtype": "bfloat16", "max_batch_tokens": 4096},
            marks=pytest.mark.every_jax,
        ),
        pytest.param("Qwen3-30B-A3B", {"dtype": "bfloat16"}, marks=pytest.mark.every_jax),
        ("Qwen3.5-9B", {"max_batch_tokens": 4096}),
    ],
    ids=lambda x: x.get("dtype") if isinstance(x, dict) else x,
)
def test_cpu(name, options):
    check_peaks(choose_mesh(None, 1), name, options)
