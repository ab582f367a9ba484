"""Times the host alone, with a GPU's settings and a device that answers at once.

On a CPU, real programs would share the host's cores and flush its caches, which a card does not.
"""

import argparse
import itertools
import subprocess
import sys
import threading
import time
from typing import Any
from unittest import mock

import numpy as np
from flax import nnx

import cbjax
from cbjax.bench.shapes import TINY, shape
from cbjax.engine import startup
from cbjax.engine.client import EngineClient
from cbjax.execution.placement import LastHidden
from cbjax.execution.runner import Runner
from cbjax.execution.steps import StepResult
from cbjax.models.decoder import Decoder
from cbjax.planning.defaults import GPU
from cbjax.server import access, app, listening

FIELDS = "page_size", "max_batch_tokens", "max_batch_requests", "async_batching"
VOCAB = 49152
RANDOM = np.random.default_rng(0)
TOKENS = itertools.cycle(RANDOM.zipf(1.1, (1000, GPU.max_batch_requests)) % (VOCAB - 1000) + 1000)
ENDS = StepResult(LastHidden(*np.zeros((3, 1))), None)
# The server's clients, in a process of their own.
READER = """
import asyncio, json, sys
port, streams, tokens = map(int, sys.argv[1:])
async def stream():
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps({"prompt": "Once upon a time", "max_tokens": tokens, "stream": True})
    head = f"POST /v1/completions HTTP/1.0\\r\\ncontent-length: {len(body)}\\r\\n\\r\\n"
    writer.write((head + body).encode())
    assert b"[DONE]" in await reader.read()
async def main():
    await asyncio.gather(*(stream() for _ in range(streams)))
asyncio.run(main())
"""


def prompts(count: int) -> list[list[int]]:
    return [RANDOM.integers(256, size=n).tolist() for n in RANDOM.integers(32, 129, count)]


def host_work(engine: cbjax.Engine, tokens: int, streaming: bool) -> tuple[float, int]:
    """Runs a full batch. Returns the host's milliseconds and the number of steps."""
    before = engine.stats()
    batch = prompts(GPU.max_batch_requests)
    if streaming:
        for prompt in batch:
            engine.add_request(prompt, max_new_tokens=tokens)
        while engine.has_unfinished():
            engine.step()
    else:
        engine.generate(batch, max_new_tokens=tokens)
    after = engine.stats()
    ms = 1e3 * (after.seconds["host"] - before.seconds["host"])
    steps = sum(after.steps.values()) - sum(before.steps.values())
    return ms, steps


def time_steps(engine: cbjax.Engine, tokens: int, streaming: bool) -> tuple[float, float]:
    """Returns the milliseconds of a mean step in steady decoding, and over a whole run."""
    short_ms, short_steps = host_work(engine, 16, streaming)
    long_ms, long_steps = host_work(engine, tokens, streaming)
    # Both runs admit and finish the same number of requests, so their difference is all decodes.
    steady = (long_ms - short_ms) / (long_steps - short_steps)
    return steady, long_ms / long_steps


def time_queue(engine: cbjax.Engine, count: int) -> float:
    queue = prompts(count)
    start = time.perf_counter()
    engine.generate(queue, max_new_tokens=32)
    return time.perf_counter() - start


def time_server(model: Decoder, tokens: int, **options: Any) -> float:
    """Returns the milliseconds from one step to the next while the server streams a full batch."""
    with (
        EngineClient(startup.prepare(model, None, **options), steps_itself=True) as client,
        listening.listen("127.0.0.1", 0) as listener,
    ):
        server = listening.build_server(
            app.build_app(client, "model", access.Access(), 10**6), 0, False
        )
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        arguments = listener.getsockname()[1], GPU.max_batch_requests, tokens
        reader = subprocess.Popen([sys.executable, "-c", READER, *map(str, arguments)])
        full = []
        while reader.poll() is None:
            time.sleep(0.1)
            stats = client.last_stats
            if stats.running == GPU.max_batch_requests:
                full.append((1e3 * time.perf_counter(), sum(stats.steps.values())))
        server.should_exit = True
        thread.join()
    first_ms, first_step = full[0]
    last_ms, last_step = full[-1]
    return (last_ms - first_ms) / (last_step - first_step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--queue", type=int, default=5120)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--server", action="store_true", help="Time the server's streams too.")
    arguments = parser.parse_args()
    model = Decoder(
        shape("Llama-3.1-8B", **TINY | {"vocab_size": VOCAB, "hidden_size": 32}),
        "float32",
        nnx.Rngs(0),
    )
    options = {name: getattr(GPU, name) for name in FIELDS} | {"tokenizer": arguments.tokenizer}
    with mock.patch.multiple(
        Runner, run=lambda *_: ENDS, _sample=lambda *_, **__: (next(TOKENS), None)
    ):
        with cbjax.Engine(model, **options) as engine:
            for streaming, calls in (False, "generate"), (True, "step"):
                runs = [time_steps(engine, arguments.tokens, streaming) for _ in range(5)]
                steady, whole_run = np.transpose(runs)
                report(f"{calls}, steady", steady)
                report(f"{calls}, whole run", whole_run)
            short = time_queue(engine, arguments.queue)
            long = time_queue(engine, 10 * arguments.queue)
        print(f"queue: {short:.2f} s, and {long / short:.1f} times that for ten times the requests")
        if arguments.server:
            report("server, steady", [time_server(model, 1024, **options) for _ in range(5)])


def report(what: str, times: Any) -> None:
    print(f"{what}: {np.median(times):.2f} ms a step, from {min(times):.2f} to {max(times):.2f}")


if __name__ == "__main__":
    main()
