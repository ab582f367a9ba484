"""A recurrent layer's state: whose it is, what it costs, and what rebuilds it."""

import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from cbjax.bench.shapes import SHAPES
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.utils.device import nbytes
from tests.helpers import command, completions_of, drain, exactly, random_prompts, runner_of
from tests.tiny import ALL_CHOSEN, QWEN_3_5_EXPERTS, Tiny, check_simulated_generate

PROMPTS, LENGTHS = random_prompts([45, 1, 2, 19, 33]), [5, 9, 3, 12, 1]
SLOTS = 2


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe_text", **QWEN_3_5_EXPERTS)


@pytest.fixture(scope="module")
def engine(hybrid):
    with hybrid.engine(max_batch_requests=SLOTS, async_batching=True) as engine:
        yield engine


def test_a_slots_next_request_sees_nothing_of_its_last(hybrid, engine):
    runner = runner_of(engine)
    for _ in range(2):
        completions = engine.generate(PROMPTS, exactly(LENGTHS), logprobs=2, prompt_logprobs=2)
        hybrid.check_greedy(completions, LENGTHS)
        hybrid.check_logprobs(completions)
        spoiled = jax.tree.map(lambda x: x * jnp.nan, runner.state.recurrent)
        runner.state = runner.state._replace(recurrent=spoiled)


def test_samples_and_later_turns_start_from_a_kept_state(hybrid, engine):
    options = {
        "temperature": 1.0,
        "seed": 0,
        "max_new_tokens": 4,
        "ignore_eos": True,
        "logprobs": 0,
    }
    (prompt,), before = random_prompts([43], seed=9), engine.stats().computed_tokens
    first = engine.generate(prompt, n=3, **options)
    assert engine.stats().computed_tokens - before == 40 + 3 * (3 + 3)
    before = engine.stats().computed_tokens
    second = engine.generate([*prompt, *first[0].token_ids, 5, 6], **options)
    assert engine.stats().computed_tokens - before == 49 - 40 + 3
    hybrid.check_logprobs(first + second)


def test_a_preempted_request_takes_its_state_to_the_host_and_back(hybrid):
    sizes = {"kv_cache_bytes": 56 * 2 * 2 * 16 * 4, "host_cache_bytes": 2**20}
    with (
        hybrid.engine(max_cached_states=0, **sizes) as engine,
        mock.patch("cbjax.scheduling.swap.SwapPlan.pays", return_value=True),
    ):
        hybrid.check_greedy(engine.generate(PROMPTS[1:3], exactly([40, 40])), [40, 40])
        assert engine.stats().swaps > 0
        assert engine.stats().computed_tokens == 1 + 2 + 2 * 39


def test_the_state_is_rebuilt_after_sleep_and_from_new_weights(hybrid, engine, tmp_path):
    trained = Tiny(tmp_path, "qwen3_5_moe_text", seed=1, **QWEN_3_5_EXPERTS)
    engine.add_request(PROMPTS[3], exactly([20])[0], logprobs=0)
    deltas = [delta for _ in range(6) for delta in engine.step()]
    states = runner_of(engine).state.recurrent
    engine.sleep()
    assert all(array.is_deleted() for array in states)
    engine.wake()
    deltas += [delta for _ in range(6) for delta in engine.step()]
    engine.update_weights(trained.folder)
    (c,) = completions_of(deltas + drain(engine))
    engine.update_weights(hybrid.folder)

    _, change = c.version_starts
    assert 6 < change < 20
    for reference, own in (hybrid, slice(change)), (trained, slice(change, None)):
        expected = reference.logprobs(c.prompt_ids + c.token_ids)[-21:-1][range(20), c.token_ids]
        assert c.logprobs[own] == pytest.approx(expected[own], abs=1e-3)


def test_the_state_takes_the_bytes_worked_out_by_hand(engine):
    matrices, tails = 6 * 12 * 8, 2 * (2 * 2 * 8 + 6 * 12)
    assert nbytes(runner_of(engine).state.recurrent) == (SLOTS + 2) * 2 * 4 * (matrices + tails)


def test_the_plan_counts_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Qwen3.5-9B"]))

    def planned(*flags):
        text = command("plan", tmp_path, *flags).stdout
        requests = int(re.search(r"and (\d+) requests", text)[1])
        return requests, re.search(r"recurrent .* ([\d.]+ .iB)", text)[1]

    # 24 layers have 2 MiB of matrices and 96 KiB of tails each, for 4 requests and 2 kept states.
    assert planned("--memory=80GiB", "--max-batch-requests=4") == (4, "301.5 MiB")
    assert (
        planned("--memory=80GiB", "--max-batch-requests=4", "--tensor-parallel=2")[1] == "150.8 MiB"
    )
    assert planned("--memory=80GiB") == (256, "15.7 GiB")
    assert planned("--memory=24GiB")[0] == 16


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 2}, "layer_types has no full_attention"),
        ({"linear_num_value_heads": 24}, "24 linear value heads cannot share 16"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim must be"),
    ],
)
def test_a_shape_that_cannot_run_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Checkpoint.describe({"model_type": "qwen3_5_text"} | fields, None)


@pytest.mark.slow
@pytest.mark.simulates
@pytest.mark.parametrize("card", [pytest.param("sm_80", marks=pytest.mark.oldest_jax), "sm_90"])
def test_generate_runs_a_hybrid_with_experts_through_a_cards_ptx(tmp_path, caplog, card):
    widths = {"hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 64}
    widths |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 2}
    hybrid = Tiny(tmp_path, "qwen3_5_moe_text", **ALL_CHOSEN["qwen3_5_moe_text"] | widths)
    launches = check_simulated_generate(hybrid, random_prompts([5, 150, 33]), caplog, card)
    kernels = "decode", "ragged", "grouped", "recurrence"
    assert launches == {f"{kernel}_kernel" for kernel in kernels}
