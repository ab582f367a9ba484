"""Times whole engine steps of Llama-3.1-8B's shape on random weights, host work included.

On an H200 it fails if a decode step takes over 5% longer than its target. It also shows how long
the device idles in steady decoding, there and for Qwen3-0.6B's shape.
`--only tuning` times the choices that were made with no card: the decode kernel's stages, and the
steps that are autotuned.
`--tiny` runs a small model instead, to check the script on any device.
"""

import argparse
import dataclasses
import statistics
import timeit
from unittest import mock

import jax
import numpy as np

import cbjax
from cbjax.bench import kernels
from cbjax.bench.shapes import TINY, random_model, shape
from cbjax.execution.runner import Runner
from cbjax.models.decoder import Decoder
from cbjax.planning.defaults import AUTOTUNE_LEVEL
from cbjax.planning.program_keys import StepKind, Variant
from cbjax_kernels import attention_backend

# Milliseconds by (rows, context), of a bare program that writes KV, attends and takes an argmax.
H200_TARGETS = {
    (8, 384): 4.40,
    (32, 384): 4.86,
    (64, 384): 5.37,
    (96, 384): 6.00,
    (128, 384): 7.87,
    (192, 384): 8.75,
    (256, 384): 10.50,
    (384, 384): 14.66,
    (512, 384): 19.03,
    (32, 1024): 5.57,
    (32, 8192): 12.68,
    (256, 1024): 14.95,
}
ALLOWANCE = 1.05
SETTLING_STEPS = 8
TIMED_STEPS = 40
RANDOM = np.random.default_rng(0)  # One for all calls: a repeated prompt would come from the cache.


def add_requests(engine: cbjax.Engine, count: int, length: int, new: int) -> list[int]:
    prompts = RANDOM.integers(0, 256, (count, length))
    return [engine.add_request(p, max_new_tokens=new, ignore_eos=True) for p in prompts]


def time_steps(engine: cbjax.Engine, kind: str, requests: list[int]) -> float:
    """Returns the median milliseconds of steady steps of this kind, and cancels the requests."""
    first = engine.stats().steps[kind]
    while engine.stats().steps[kind] < first + SETTLING_STEPS:
        engine.step()
    before = engine.stats()
    seconds = timeit.repeat(engine.step, repeat=TIMED_STEPS, number=1)
    after = engine.stats()
    steady = after.steps[kind] - before.steps[kind] == TIMED_STEPS
    disturbed = after.compiles != before.compiles or after.preemptions != before.preemptions
    if disturbed or not steady:
        raise RuntimeError(f"these were not steady {kind} steps: {before} became {after}")
    for request in requests:
        engine.cancel(request)
    engine.step()
    return statistics.median(seconds) * 1e3


def compile_side_by_side(engine: cbjax.Engine) -> None:
    """Compiles every step and the greedy sampler, which on first use would compile one by one."""
    programs = engine._client.call(lambda core: core.runner.programs)
    keys = [key for key in programs.all_keys if key.kind in (*StepKind, Variant.GREEDY)]
    seconds = timeit.timeit(lambda: programs.compile_together(keys), number=1)
    print(f"{len(keys)} programs compiled in {seconds:.0f} s")


def time_decodes(model: Decoder, targets: dict[tuple[int, int], float], on_h200: bool) -> bool:
    passed = True
    # Prompts go first and alone, so that all rows decode in step and end near `context`.
    with cbjax.Engine(model, scheduler="prefill_first", mixed_batches=False) as engine:
        print(
            f"attention: {engine.config.attention}, pool: {engine.config.kv_cache_bytes >> 20} MiB"
        )
        compile_side_by_side(engine)
        for (rows, context), target in targets.items():
            new = SETTLING_STEPS + TIMED_STEPS + 2
            ms = time_steps(engine, "decode", add_requests(engine, rows, context - new, new))
            verdict = f"{ms / target - 1:+.1%} on {target:.2f}" if on_h200 else "no target here"
            if on_h200 and ms > ALLOWANCE * target:
                passed = False
                verdict += " MISSED"
            print(f"decode {rows:3} x {context:4}: {ms:7.2f} ms, {verdict}")
    return passed


def time_idling(name: str, model: Decoder, rows: int) -> None:
    """Compares an engine's decode step with its two programs, replayed back to back."""
    with cbjax.Engine(model, scheduler="prefill_first", mixed_batches=False) as engine:
        requests = add_requests(engine, rows, 64, SETTLING_STEPS + TIMED_STEPS + 8)
        while not engine.stats().steps["decode"]:
            engine.step()
        with mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as spy:
            engine.step()
        before = engine.stats()
        ms = time_steps(engine, "decode", requests)
        after = engine.stats()

        def replay() -> None:  # Only now, since it writes to pages that are free.
            for call in spy.call_args_list * TIMED_STEPS:
                result = Runner.run(*call.args)
            jax.block_until_ready(result)

        bare = min(timeit.repeat(replay, repeat=2, number=1)) / TIMED_STEPS * 1e3
        spy.reset_mock()  # It holds the pool.
    steps = after.steps["decode"] - before.steps["decode"]
    host = 1e3 * (after.seconds["host"] - before.seconds["host"]) / steps
    dispatch = 1e3 * (after.seconds["dispatch"] - before.seconds["dispatch"]) / steps
    print(
        f"idle {1 - bare / ms:.1%} for {name} at {rows} rows: {ms:.2f} ms a step, "
        f"{bare:.2f} replayed; the host works for {host:.2f} and dispatches for {dispatch:.2f}"
    )


def time_prompts(model: Decoder, tokens: int, decodes: int) -> None:
    steps = SETTLING_STEPS + TIMED_STEPS + 2
    with cbjax.Engine(model, max_batch_tokens=tokens) as engine:
        ms = time_steps(engine, "prefill", add_requests(engine, steps, tokens, 1))
        print(f"prefill of {tokens} tokens: {ms:.2f} ms")
        requests = add_requests(engine, decodes, 1, 2 * steps)
        requests += add_requests(engine, steps, tokens - decodes, 1)
        ms = time_steps(engine, "mixed", requests)
        print(f"mixed, {decodes} decodes among {tokens} tokens: {ms:.2f} ms")


def time_growth(model: Decoder, pool_bytes: int) -> None:
    """Times a step with a larger pool and a higher length limit. Neither should slow it."""
    for pool, limit in (1, 1), (16, 1), (16, 16):
        options = {"kv_cache_bytes": pool * pool_bytes, "max_model_len": limit * 8192}
        with cbjax.Engine(model, **options) as engine:
            ms = time_steps(engine, "decode", add_requests(engine, 8, 64, 64))
        print(f"growth, pool x {pool:2} and max_model_len x {limit:2}: {ms:.2f} ms")


def time_stages(model: Decoder, device: jax.Device) -> None:
    backend = attention_backend("mosaic", device)
    spec = model.config.attentions[0]
    decode_cases = [case for case in kernels.cases(shrink=1) if case.kind == "decode"]
    for case in decode_cases:
        for stages in 1, 2:
            staged = dataclasses.replace(backend, decode_stages=stages)
            seconds = kernels.time_attention(spec, case, "bfloat16", 64, staged)
            print(f"stages {stages}, {case.name}: {case.work(spec, 2) / seconds / 1e12:.2f} TB/s")


def time_autotuning(model: Decoder, row_counts: list[int], context: int) -> None:
    new = SETTLING_STEPS + TIMED_STEPS + 2
    for level in 0, 4:
        options = {"mixed_batches": False, "compiler_options": {AUTOTUNE_LEVEL: level}}
        with cbjax.Engine(model, scheduler="prefill_first", **options) as engine:
            for rows in row_counts:
                ms = time_steps(engine, "decode", add_requests(engine, rows, context - new, new))
                print(f"autotuning level {level}, decode {rows:3} x {context}: {ms:7.2f} ms")


def time_other_steps(model: Decoder, tiny: bool) -> None:
    """Times prompts, larger pools and the device's idle share."""
    if tiny:
        time_prompts(model, tokens=32, decodes=4)
        time_growth(model, pool_bytes=2**27)
        time_idling("a tiny model", model, rows=8)
    else:
        time_prompts(model, tokens=2048, decodes=64)
        time_growth(model, pool_bytes=2**31)
        time_idling("Llama-3.1-8B", model, rows=16)
        time_idling("Llama-3.1-8B", model, rows=512)
        time_idling("Qwen3-0.6B", random_model(shape("Qwen3-0.6B"), "bfloat16"), rows=16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only", choices=["decodes", "tuning"])
    arguments = parser.parse_args()
    device = jax.devices()[0]
    tiny = arguments.tiny
    print(f"jax {jax.__version__} on {device.device_kind}")
    changes = TINY if tiny else {}
    model = random_model(shape("Llama-3.1-8B", **changes), "bfloat16")
    if arguments.only == "tuning":
        if tiny:
            time_autotuning(model, [8], context=64)
        else:
            time_stages(model, device)  # The kernel needs a card.
            time_autotuning(model, [64, 96, 128, 192, 256, 384], context=384)
        return

    targets = {(8, 64): np.nan} if tiny else H200_TARGETS
    passed = time_decodes(model, targets, on_h200="H200" in device.device_kind)
    if arguments.only != "decodes":
        time_other_steps(model, tiny)
    if not passed:
        raise SystemExit("A target was MISSED.")


if __name__ == "__main__":
    main()
