"""With async batching, the host stays a step ahead of the tokens, and nothing else changes."""

import numpy as np
import pytest

from cbjax import SamplingParams
from cbjax.execution.runner import Runner
from tests.helpers import drain, exactly, random_prompts

pytestmark = pytest.mark.newest_jax

PROMPTS = random_prompts([6, 2, 9, 4, 1, 12, 7, 3])


@pytest.fixture
def events(monkeypatch):
    """Each launch and wait by its step's number, and the NumPy arrays that each program gets."""
    log, launch, wait, run = [], Runner.launch_forward, Runner.wait, Runner.run

    def spy(method, describe):
        def wrapper(self, *arguments):
            log.append(describe(*arguments))
            return method(self, *arguments)

        monkeypatch.setattr(Runner, method.__name__, wrapper)

    spy(launch, lambda step: ("launch", step.number))
    spy(wait, lambda launched: ("wait", launched.step.number))
    spy(run, lambda key, *inputs: ("upload", sum(x.size for x in inputs if type(x) is np.ndarray)))
    return log


@pytest.mark.parametrize(
    ("overlap", "order"), [(False, "L1 W1 L2 W2 L3 W3"), (True, "L1 L2 W1 L3 W2 W3")]
)
def test_a_step_is_dispatched_before_the_last_ones_tokens_are_read(llama, events, overlap, order):
    with llama.engine(async_batching=overlap) as engine:
        engine.generate(PROMPTS[:2], exactly([3, 3]))
    assert [f"{kind[0].upper()}{n}" for kind, n in events if kind != "upload"] == order.split()


def test_a_decode_uploads_one_small_array_however_long_the_context(llama, events):
    with llama.engine(async_batching=True) as engine:
        engine.add_request(PROMPTS[0], temperature=1, frequency_penalty=1, ignore_eos=True)
        engine.step()
        engine._client.call(lambda core: setattr(core.runner, "_upload_options", None))
        events.clear()
        drain(engine)
    # Five numbers for the one row and three for its page, then none for the head.
    assert [size for kind, size in events if kind == "upload"] == [8, 0] * 249


def test_overlap_changes_no_completion_under_stops_penalties_and_preemption(llama, engine):
    options = [{"temperature": 0}, {"temperature": 1}, {"top_p": 0.8}, {"frequency_penalty": 2}]
    sampling = [SamplingParams(seed=i, max_new_tokens=30, **options[i % 4]) for i in range(8)]
    free = engine.generate(PROMPTS, sampling, ignore_eos=True)
    stops = [completion.token_ids[-9] for completion in free[:4]]
    fields = {"ignore_eos": True, "stop_token_ids": stops, "stop": [free[5].text[-6:-4]]}
    expected = engine.generate(PROMPTS, sampling, **fields)
    assert {int, str} <= {type(completion.stop_reason) for completion in expected}
    with llama.cramped_engine(async_batching=True) as overlapped:
        assert overlapped.generate(PROMPTS, sampling, **fields) == expected
        assert overlapped.stats().preemptions > 0 == overlapped.stats().pages_in_use
