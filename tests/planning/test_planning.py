"""How a config is resolved for a model and a device."""

import copy
import dataclasses
from types import SimpleNamespace

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbjax import EngineConfig
from cbjax.bench.shapes import shape
from cbjax.planning.budget import NoRoomError
from cbjax.planning.defaults import COMMAND_BUFFERS, GPU
from cbjax.planning.plan import WorkloadBounds
from cbjax.planning.program_keys import all_keys
from cbjax.planning.resolve import resolve
from cbjax.utils.allocator import FreeMemory
from cbjax.utils.units import GIB, MIB
from tests.helpers import card

CPU = SimpleNamespace(platform="cpu", device_kind="cpu")
H100, A100, T4 = card("H100", "9.0"), card("A100", "8.0", 163), card("T4", "7.5", 64)
LLAMA, GEMMA = shape("Llama-3.1-8B"), shape("Gemma 4 31B")
MOSAIC, XLA = ("mosaic", "mosaic"), ("xla", "xla")  # For decodes, and for prompts.
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2


def plan(device=H100, free=56 * GIB, model=LLAMA, workload=None, **fields):
    return resolve(EngineConfig(**fields), model, device, FreeMemory.unsplit(free), workload)


def reason(planned, name):
    (found,) = (line for line in planned.reasons if line.startswith(f"{name} is "))
    return found


@pytest.fixture(autouse=True, scope="module")
def recent_jax():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "__version_info__", (0, 12, 1))
        yield


@pytest.mark.parametrize("capability", ["8.0", "8.6", "8.9", "9.0", "10.0", "10.3", "12.0"])
def test_a_card_needs_no_tuning(capability):
    config = plan(card("any", capability, 227 if capability == "9.0" else 99)).config
    assert (config.attention, config.dtype) == ("mosaic", "bfloat16")
    assert config.async_batching is config.cuda_graphs is config.prefix_cache is True
    assert 47 * GIB < config.kv_cache_bytes < 0.9 * 56 * GIB


def test_experts_and_recurrent_layers_take_the_kernels_where_they_can():
    hybrid = shape("Qwen3.5-9B", model_type="qwen3_5_moe_text")
    assert plan(model=hybrid).kernels == ((MOSAIC,), "mosaic", "mosaic", {}, None)
    assert plan(model=hybrid, tensor_parallel=8).kernels == plan(model=hybrid).kernels
    assert plan(model=hybrid, attention="xla").kernels == ((XLA,), "xla", "mosaic", {}, None)
    assert plan(model=hybrid, experts="xla").kernels == ((MOSAIC,), "mosaic", "xla", {}, None)
    assert "from Ampere on" in reason(plan(T4, model=hybrid), "experts")

    odd = {"moe_intermediate_size": 96, "linear_key_head_dim": 96}
    odd = shape("Qwen3.5-9B", model_type="qwen3_5_moe_text", **odd)
    assert plan(model=odd).kernels == ((MOSAIC,), "xla", "xla", {}, None)
    assert "serves recurrent layers, as they need" in reason(plan(model=odd), "attention")
    with pytest.raises(ValueError, match="here are 4096 by 96; use experts='xla'"):
        plan(model=odd, experts="mosaic")


@pytest.mark.parametrize("device", [CPU, T4, A100, H100], ids=lambda device: device.device_kind)
def test_resolution_is_pure_complete_and_explained(device):
    user = EngineConfig(compiler_options={"xla_dump_to": "here"}, cuda_graphs=False)
    before, free = copy.deepcopy(user), FreeMemory.unsplit(20 * GIB)
    planned = resolve(user, GEMMA, device, free)
    assert user == before
    assert None not in dataclasses.astuple(planned.config)
    assert resolve(user, GEMMA, device, free) == planned
    assert resolve(planned.config, GEMMA, device, free).config == planned.config
    explained = {line.partition(" ")[0] for line in planned.reasons}
    assert explained == {f.name for f in dataclasses.fields(user)} - {"logits_processors"}


@given(
    free=st.integers(100, 80_000).map(lambda mib: mib * MIB),
    model=st.sampled_from([LLAMA, GEMMA]),
    device=st.sampled_from([H100, A100, T4]),
    given_fields=st.fixed_dictionaries(
        {},
        optional={
            "max_batch_tokens": st.integers(1, 20_000),
            "max_batch_requests": st.integers(1, 2000),
            "kv_cache_bytes": st.integers(1, 40).map(lambda gib: gib * GIB),
            "host_cache_bytes": st.just(8 * GIB),
        },
    ),
)
def test_a_plan_fills_its_budget_and_keeps_what_was_given(free, model, device, given_fields):
    try:
        planned = plan(device, free, model, **given_fields)
    except NoRoomError:
        assert given_fields or free < 2 * GIB
        return
    overhead, block = planned.overhead, planned.layout.block_bytes
    assert min(0.9 * free, free - 1.2 * GIB) - 1 <= planned.budget <= 0.9 * free
    for peak in overhead.layer_peak, overhead.head_peak:
        assert planned.pool_bytes + overhead.slots + peak <= planned.budget
    assert planned.capacity(planned.max_len) >= 1
    for name, value in given_fields.items():
        slack = block if name == "kv_cache_bytes" else 1
        assert value - slack < getattr(planned.config, name) <= value
    if planned.budget_binds:
        assert planned.pool_bytes > 0.96 * (planned.budget - overhead.total) - block
    if not given_fields and free > GIB:
        assert planned.pool_bytes >= 0.75 * planned.budget


def test_little_memory_shrinks_the_limit_behind_the_higher_peak():
    few_rows = plan(free=3 * GIB)
    assert (few_rows.max_tokens, few_rows.max_requests) == (4096, 128)
    assert "down from 512" in reason(few_rows, "max_batch_requests")
    few_tokens = plan(
        free=GIB, max_batch_requests=8, compiler_options={"xla_gpu_autotune_level": 0}
    )
    assert (few_tokens.max_tokens, few_tokens.overhead.binding_peak) == (1024, "layer")
    assert plan().overhead.binding_peak == "head"


def test_costly_slots_get_the_memory_that_short_requests_leave():
    hybrid = shape("Qwen3.5-9B")
    assert plan(free=44 * GIB, model=hybrid).max_requests == 128
    short = plan(free=44 * GIB, model=hybrid, max_model_len=2048)
    assert short.capacity(2048) >= short.max_requests == 256


def test_neither_peak_depends_on_the_pool():
    assert plan(A100, kv_cache_bytes=GIB).overhead == plan(A100, kv_cache_bytes=16 * GIB).overhead


def test_a_workload_with_no_penalties_leaves_their_tables_room_to_the_pool():
    with_tables, without = (
        plan(free=16 * GIB, workload=WorkloadBounds(300, None, 512, needs_token_tables=needs))
        for needs in (True, False)
    )
    assert without.overhead.slots < with_tables.overhead.slots / 4
    assert without.pool_bytes > with_tables.pool_bytes


def test_a_workload_sizes_the_table_the_slots_and_a_cpus_pool():
    planned = plan(CPU, workload=WorkloadBounds(longest_prompt=300, longest_output=100, samples=3))
    assert (planned.max_len, planned.max_requests) == (512, 4)
    assert "the workload needs 400" in reason(planned, "max_model_len")
    assert 3 * 400 <= planned.pool_bytes / (2 * TOKEN_BYTES) <= 4 * 512
    open_ended = plan(
        workload=WorkloadBounds(longest_prompt=300, longest_output=None, samples=10**6)
    )
    assert (open_ended.max_len, open_ended.max_requests) == (131072, 512)
    fixed = plan(workload=WorkloadBounds(300, 100, 3), max_model_len=9000, max_batch_requests=2)
    assert (fixed.max_len, fixed.max_requests) == (9000, 2)


@pytest.mark.parametrize("output", [100, None])
def test_the_batch_shrinks_for_a_request_that_is_known_to_come(output):
    usual = plan(free=16 * GIB)
    prompt = usual.max_len + 4000
    hinted = plan(free=16 * GIB, workload=WorkloadBounds(prompt, output, samples=600))
    assert hinted.max_len >= prompt + (output or 1)
    assert hinted.max_requests < usual.max_requests
    hopeless = plan(free=16 * GIB, workload=WorkloadBounds(130_000, output, samples=600))
    assert (hopeless.max_len, hopeless.max_requests) == (usual.max_len, usual.max_requests)


def test_a_cpu_gives_outputs_of_unknown_length_a_modest_pool():
    assert plan(CPU, max_model_len=1024).pool_bytes == 2 * GIB
    assert plan(CPU, max_model_len=32768).pool_bytes == 32768 * TOKEN_BYTES * 2
    assert (
        plan(CPU, workload=WorkloadBounds(1000, 24, 64)).pool_bytes == 64 * 1024 * TOKEN_BYTES * 2
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": T4}, "from Ampere on, and the device is T4"),
        ({"dtype": "float32"}, "dtype is float32"),
        ({"page_size": 8}, "page_size is 8"),
        ({"model": shape("Llama-3.1-8B", head_dim=80)}, "80"),
    ],
)
def test_mosaic_is_dropped_with_a_reason_or_refused(options, cause, caplog):
    automatic = plan(**options)
    assert automatic.kernels.attention == (XLA,)
    assert cause in reason(automatic, "attention")
    assert not caplog.records
    with pytest.raises(ValueError, match=f"{cause}.*use attention='xla'"):
        plan(attention="mosaic", **options)


def test_each_layer_group_gets_its_own_back_end():
    assert plan(model=GEMMA).kernels.attention == (MOSAIC, MOSAIC)
    too_wide = shape("Gemma 4 31B", global_head_dim=1024)
    assert plan(model=too_wide).kernels.attention == (MOSAIC, XLA)


def test_a_card_with_no_bfloat16_gets_float16():
    assert (plan(T4).dtype, plan(A100).dtype) == ("float16", "bfloat16")


def test_this_jax_knows_every_option_that_a_gpu_gets():
    compiled = jax.jit(lambda: 7).lower().compile(dict(GPU.compiler_options))
    assert compiled() == 7


def test_room_stays_spare_for_autotuning_only_where_a_step_is_autotuned():
    gate_up = 2 * 14336 * 4096 * 2
    assert 2 * GIB - plan(free=2 * GIB).budget > gate_up + 128 * MIB
    for options in {"max_batch_tokens": 96}, {"compiler_options": {"xla_gpu_autotune_level": 0}}:
        assert plan(free=2 * GIB, **options).budget == int(0.9 * 2 * GIB)


def test_an_old_jax_is_named_as_the_reason(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "jax 0.11.2 or later" in reason(plan(), "attention")


@pytest.mark.parametrize("version", [(0, 11, 2), (0, 12, 0, 1)])
def test_sm_120_takes_xla_where_its_tma_loads_would_be_driver_calls(monkeypatch, version):
    monkeypatch.setattr(jax, "__version_info__", version)
    rtx_5090 = card("RTX 5090", "12.0", 99)
    planned = plan(rtx_5090, model=shape("Qwen3-30B-A3B"))
    assert planned.kernels.summary == {"attention": "xla", "experts": "xla"}
    assert "jax 0.12.1 or later, since" in reason(planned, "attention")
    assert plan(card("B200", "10.0")).config.attention == "mosaic"
    with pytest.raises(ValueError, match="call into the driver"):
        plan(rtx_5090, attention="mosaic")


def test_cuda_graphs_are_a_compiler_option():
    assert "WHILE" in plan().config.compiler_options[COMMAND_BUFFERS]
    again = resolve(
        dataclasses.replace(plan().config, cuda_graphs=False),
        LLAMA,
        H100,
        FreeMemory.unsplit(56 * GIB),
    )
    assert again.config.compiler_options[COMMAND_BUFFERS] == ""
    assert plan(cuda_graphs=False).config.compiler_options[COMMAND_BUFFERS] == ""
    assert plan(compiler_options={COMMAND_BUFFERS: ""}).config.cuda_graphs is False
    assert plan(CPU).config.cuda_graphs is False


def test_logits_processors_lower_the_default_share():
    assert plan(logits_processors=[print]).budget == int(0.8 * 56 * GIB)
    assert plan(logits_processors=[print], max_memory_percent=0.5).budget == 28 * GIB


@pytest.mark.parametrize("bound", [13, 20, 40])
def test_a_bound_on_programs_thins_the_buckets(bound):
    planned = plan(max_cached_programs=bound)
    assert bound - 8 <= len(all_keys(planned.config, planned.buckets)) <= bound
    assert planned.buckets.tokens[-1] == 4096


def test_the_length_limit_is_the_smaller_of_the_models_and_the_pools():
    assert plan().max_len == 131072
    small = plan(kv_cache_bytes=1024 * TOKEN_BYTES)
    assert small.max_len == 1024
    assert "raise kv_cache_bytes" in reason(small, "max_model_len")
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" in reason(plan(free=8 * GIB), "max_model_len")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free": -GIB}, "need 1.0 GiB more.*XLA_PYTHON_CLIENT_MEM_FRACTION"),
        ({"free": 10 * MIB, "max_batch_tokens": 8}, "budget is 9.0 MiB.*raise max_memory_percent"),
        ({"free": 400 * MIB}, "what autotuning leaves of the 400.0 MiB"),
        ({"free": GIB, "max_batch_tokens": 16384}, r"layer peak 1.\d GiB.*lower max_batch_tokens"),
        ({"free": GIB, "max_batch_requests": 512}, "head peak.*lower max_batch_requests"),
        ({"kv_cache_bytes": 60 * GIB}, "needs 60.0 GiB.*lower kv_cache_bytes"),
        ({"kv_cache_bytes": 100}, "kv_cache_bytes is 100.*raise it"),
        ({"kv_cache_bytes": GIB, "max_model_len": 9000}, "9000 tokens needs.*lower max_model_len"),
        ({"max_model_len": 131073}, "the model has 131072 positions"),
        ({"token_buckets": [64], "max_batch_tokens": 65}, "add a larger bucket"),
        ({"host_cache_bytes": 100}, "less than one block"),
        ({"max_cached_programs": 12}, "take 13; raise it"),
        ({"max_cached_programs": 13, "token_buckets": [8, 64]}, "or give fewer"),
        ({"device": CPU, "cuda_graphs": True}, "the device is cpu"),
        ({"cuda_graphs": True, "compiler_options": {COMMAND_BUFFERS: ""}}, "empties"),
        ({"cuda_graphs": False, "compiler_options": {COMMAND_BUFFERS: "FUSION"}}, "is off, but"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_out(options, message):
    with pytest.raises(ValueError, match=message):
        plan(**options)


@pytest.mark.parametrize(("tokens", "requests"), [(1, 1), (5, 100), (100, 20), (4096, 512)])
def test_buckets_hold_every_batch(tokens, requests):
    buckets = plan(max_batch_tokens=tokens, max_batch_requests=requests).buckets
    assert buckets.tokens[-1] >= tokens
    assert buckets.decodes[-1] == buckets.sampled[-1] >= min(tokens, requests)
    assert all(size % 8 == 0 for size in buckets.tokens + buckets.decodes + buckets.sampled)


def test_a_cpu_has_programs_for_one_row_if_the_bound_leaves_room():
    assert plan(CPU).buckets.decodes[:2] == plan(CPU).buckets.sampled[:2] == (1, 8)
    assert plan(CPU, max_cached_programs=13).buckets.decodes == (64,)
    assert plan(CPU, max_cached_programs=13, max_batch_requests=8).buckets.decodes == (8,)


def test_swapping_pays_for_a_long_request_and_not_for_a_scrap():
    planned = plan(host_cache_bytes=64 * GIB)
    swap = planned.swap
    assert swap.pieces * swap.piece_blocks * planned.layout.block_bytes == 64 * GIB
    assert swap.pays(planned.layout.blocks_for(4096) // swap.piece_blocks, 0, 4096)
    assert not swap.pays(1, 0, 20)
