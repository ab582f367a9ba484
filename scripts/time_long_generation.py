"""Shows what the host spends on each quarter of a long generation: time a step, memory a token.

Four requests stream from a tiny model with a windowed and a full layer.
"""

import argparse
import tracemalloc
from collections.abc import Callable

from flax import nnx

import cbjax
from cbjax.bench.shapes import TINY, shape
from cbjax.models.config import FULL, SLIDING
from cbjax.models.decoder import Decoder

REQUESTS, PARTS = 4, 4
CHANGES = TINY | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "vocab_size": 4096}
CHANGES |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def generate(engine: cbjax.Engine, tokens: int, after_each_part: Callable[[], None]) -> None:
    for _ in range(REQUESTS):
        engine.add_request([5, 6], max_new_tokens=tokens + 1, temperature=1, ignore_eos=True)
    for _ in range(PARTS):
        for _ in range(tokens // PARTS):
            engine.step()
        after_each_part()
    while engine.has_unfinished():
        engine.step()


def microseconds_a_step(engine: cbjax.Engine, tokens: int) -> list[float]:
    totals = [0.0]
    generate(engine, tokens, lambda: totals.append(engine.stats().seconds["host"]))
    return [1e6 * (totals[i + 1] - totals[i]) / (tokens / PARTS) for i in range(PARTS)]


def bytes_a_token(engine: cbjax.Engine, tokens: int) -> list[float]:
    """In a run of its own, since tracing slows Python down."""
    totals = [0]
    tracemalloc.start()
    generate(engine, tokens, lambda: totals.append(tracemalloc.get_traced_memory()[0]))
    tracemalloc.stop()
    return [(totals[i + 1] - totals[i]) / (REQUESTS * tokens / PARTS) for i in range(PARTS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--tokenizer", help="A Hub id or a folder, to stream text as well.")
    arguments = parser.parse_args()
    model = Decoder(shape("Gemma 3 27B", **CHANGES), "float32", nnx.Rngs(0))
    tokens = arguments.tokens
    with cbjax.Engine(model, tokenizer=arguments.tokenizer, max_batch_requests=REQUESTS) as engine:
        times, sizes = microseconds_a_step(engine, tokens), bytes_a_token(engine, tokens)
    for part, (us, size) in enumerate(zip(times, sizes, strict=True), 1):
        reached = tokens * part // PARTS
        print(f"up to {reached:6} tokens: {us:4.0f} us a step, {size:4.0f} bytes a token")


if __name__ == "__main__":
    main()
