"""Chunks that are cut to fit a bucket."""

import pytest

from benchmarks.count_padding import padding_share
from cbjax.scheduling.step_sizes import StepSizes
from tests.scheduling.simulation import Simulation

SIZES = StepSizes(mixed=(64, 128, 256, 384, 512, 768), decodes=(8, 128, 256, 320))


@pytest.mark.parametrize(
    ("tokens", "decodes", "excess"),
    [(520, 200, 8), (512, 200, 0), (760, 200, 0), (70, 8, 0), (300, 260, 0), (520, 8, 8)],
)
def test_a_chunk_is_cut_only_if_two_steps_then_have_less_padding(tokens, decodes, excess):
    assert SIZES.excess(tokens, decodes) == excess


@pytest.mark.parametrize("prefill_first", [False, True])
@pytest.mark.parametrize("has_decode", [False, True])
def test_the_rest_of_a_chunk_waits_only_for_a_step_that_runs_anyway(prefill_first, has_decode):
    run = Simulation(400, tokens=768, sizes=SIZES, prefill_first=prefill_first)
    if has_decode:
        run.arrive(3, 9, story=[1] * 12)
        run.step()
    prompt = run.arrive(520, 2, story=[2] * 522)
    run.step()
    assert prompt.num_scheduled == (511 if has_decode else 520)
    run.finish()


def test_a_queue_of_ragged_requests_has_under_8_percent_of_padding():
    assert padding_share(requests=600, slots=256, pool_tokens=170_000) < 0.08
