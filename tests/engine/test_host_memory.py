"""The host memory that each new token keeps does not grow with the length of the output."""

import tracemalloc

import numpy as np
import pytest
from flax import nnx

import cbjax
from cbjax.bench.shapes import TINY, shape
from cbjax.models.config import FULL, SLIDING
from cbjax.models.decoder import Decoder

REQUESTS = 4
PARTS = 4
STEPS_PER_PART = 512
WINDOWED_AND_FULL = TINY | {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "vocab_size": 4096,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def stream(engine):
    """Streams long outputs. Returns the bytes that tracemalloc counts after each part."""
    new_tokens = PARTS * STEPS_PER_PART + 1
    for _ in range(REQUESTS):
        engine.add_request([5, 6], max_new_tokens=new_tokens, temperature=1, ignore_eos=True)
    totals = []
    for _ in range(PARTS):
        for _ in range(STEPS_PER_PART):
            engine.step()
        totals.append(tracemalloc.get_traced_memory()[0])
    while engine.has_unfinished():
        engine.step()
    return totals


@pytest.mark.slow
def test_host_memory_for_each_token_stays_flat():
    model = Decoder(shape("Gemma 3 27B", **WINDOWED_AND_FULL), "float32", nnx.Rngs(0))
    with cbjax.Engine(model, max_batch_requests=REQUESTS) as engine:
        stream(engine)  # Compiles the programs.
        tracemalloc.start()
        try:
            totals = stream(engine)
        finally:
            tracemalloc.stop()
    second_part, *later_parts = np.diff(totals) / (REQUESTS * STEPS_PER_PART)
    assert max(later_parts) < 1.5 * second_part < 300
