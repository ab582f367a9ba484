"""`AsyncEngine`, against `Engine`."""

import asyncio
import contextlib
import functools
from unittest import mock

import pytest

import cbjax
from cbjax.execution.runner import Runner
from tests.helpers import random_prompts, tokens
from tests.tiny import ENGINE

pytestmark = pytest.mark.newest_jax

PROMPTS = random_prompts([5, 1, 20, 9])
SAMPLING = {"temperature": 1.0, "seed": 0, "max_new_tokens": 20, "ignore_eos": True}


def on_an_event_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 120))

    return run


@pytest.fixture(scope="module")
def ours(llama):
    """One engine, which every test drives from an event loop of its own."""
    engine = cbjax.AsyncEngine(llama.folder, **ENGINE, async_batching=True)
    yield engine
    asyncio.run(engine.close())


async def queued(engine, count):
    while (await engine.stats()).waiting != count:
        await asyncio.sleep(0.01)


@on_an_event_loop
async def test_tasks_share_the_batch_and_get_the_engines_results(ours, engine):
    async def streamed(prompt):
        deltas = [delta async for delta in ours.stream(prompt, **SAMPLING)]
        assert "".join(delta.text for delta in deltas) == deltas[-1].completion.text
        assert len(deltas) == 20
        return [deltas[-1].completion]

    await ours.sleep()  # So that all have arrived before any can finish.
    results = asyncio.gather(ours.generate(PROMPTS[:2], n=2, **SAMPLING), *map(streamed, PROMPTS))
    await queued(ours, 8)
    await ours.wake()
    expected = [engine.generate(PROMPTS[:2], n=2, **SAMPLING)]
    assert await results == expected + [engine.generate(p, **SAMPLING) for p in PROMPTS]
    assert (await ours.stats()).peak_running == 8


@on_an_event_loop
async def test_each_way_of_leaving_cancels_the_request(ours):
    await ours.sleep()
    task = asyncio.create_task(ours.generate(PROMPTS, ignore_eos=True))
    await queued(ours, 4)
    task.cancel()
    await queued(ours, 0)
    await ours.wake()

    async with contextlib.aclosing(ours.stream(PROMPTS[0], ignore_eos=True, n=32)) as stream:
        await anext(stream)
    assert (await ours.stats()).pages_in_use == 0

    stream = ours.stream(PROMPTS[0], ignore_eos=True, n=32)
    await ours.cancel((await anext(stream)).request_id)
    endings = [delta.completion.finish_reason async for delta in stream if delta.completion]
    assert (len(endings), endings[-1]) == (32, "cancelled")
    assert (await ours.stats()).pages_in_use == 0


@on_an_event_loop
async def test_a_stream_that_is_not_read_holds_nobody_up(ours):
    idle = ours.stream(PROMPTS[0], **SAMPLING)
    await anext(idle)
    await ours.generate(PROMPTS[1], **SAMPLING)
    assert (await ours.stats()).running == 0
    assert len([delta async for delta in idle]) == 19


@on_an_event_loop
async def test_bad_input_leaves_it_usable_and_new_weights_take_effect(llama, trained, ours):
    with pytest.raises(ValueError, match="prompt 1: it is empty"):
        await ours.generate([[3], []])
    assert await ours.generate([]) == []
    for reference in trained, llama:
        await ours.update_weights(reference.folder)
        reference.check_logprobs(await ours.generate(PROMPTS, **SAMPLING, logprobs=0))


@pytest.mark.parametrize("ending", ["failed: no more", "closed"])
@on_an_event_loop
async def test_every_waiter_learns_of_the_engines_end(llama, ending):
    async with cbjax.AsyncEngine(llama.folder, **ENGINE) as engine:
        await engine.sleep()
        waiters = [engine.generate(PROMPTS), anext(engine.stream(PROMPTS[0]))]
        outcomes = asyncio.gather(*waiters, return_exceptions=True)
        await queued(engine, 5)
        with mock.patch.object(Runner, "launch_forward", side_effect=OSError("no more")):
            await (engine.close() if ending == "closed" else engine.wake())
            for error in await outcomes:
                assert isinstance(error, RuntimeError)
                assert ending in str(error)
        with pytest.raises(RuntimeError, match=ending):
            await engine.generate(PROMPTS)


@on_an_event_loop
async def test_cancel_all_ends_every_call_and_they_resume(ours, engine):
    await ours.sleep()
    calls = [asyncio.create_task(ours.generate(prompt, **SAMPLING)) for prompt in PROMPTS]
    await queued(ours, len(PROMPTS))
    await ours.cancel_all()
    parts = [part for (part,) in await asyncio.gather(*calls)]
    await ours.wake()
    assert {x.finish_reason for x in parts} == {"cancelled"}
    expected = [engine.generate(prompt, **SAMPLING)[0] for prompt in PROMPTS]
    assert tokens(await ours.resume(parts, **SAMPLING)) == tokens(expected)
    (found,), (score,) = await ours.score(["a"], ["bc"]), engine.score(["a"], ["bc"])
    assert found.logprobs == pytest.approx(score.logprobs)
    assert ours.tokenizer.encode("a") == engine.tokenizer.encode("a")
