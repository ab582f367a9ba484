"""Times mixtures of experts on random weights, and fails if a target is missed.

`layer` takes one layer of Qwen3-30B-A3B's widths from 8 experts to 128, with 2 chosen and 4,096
tokens. `step` holds a decode step of that model, with 64 rows, to the time that reading its
weights and KV takes. `--tiny` runs small shapes instead, to check the script on any device.
"""

import argparse
import functools
import timeit
from unittest import mock

import jax
import numpy as np
from flax import nnx

import cbjax
from benchmarks.time_steps import SETTLING_STEPS, TIMED_STEPS, time_steps
from cbjax.bench.roofline import Machine, layer_weights
from cbjax.bench.shapes import TINY, random_model, shape
from cbjax.execution import layer_ops
from cbjax.models.decoder import Decoder
from cbjax.models.experts import SparseMLP, mix_in_xla
from cbjax.utils.device import default_dtype
from cbjax_kernels import mix_experts

MODEL = "Qwen3-30B-A3B"
MOST_GROWTH = 3
LEAST_SHARE = 0.7
NEW_TOKENS = SETTLING_STEPS + TIMED_STEPS + 2


def time_layer(dtype: str, tokens: int, **changes: int) -> bool:
    """Times one layer with its router, in XLA. Returns whether the time grows slowly enough."""

    @jax.jit
    def forward(layer: SparseMLP, x: jax.Array) -> jax.Array:
        return layer(x, mix_in_xla)

    def run(layer: SparseMLP, x: jax.Array) -> None:
        forward(layer, x).block_until_ready()

    seconds = []
    for count in 8, 32, 128:
        config = shape(MODEL, **changes, num_experts=count, num_experts_per_tok=2)
        layer = SparseMLP(config, config.layers[0], dtype, nnx.Rngs(0))
        x = jax.random.normal(jax.random.key(1), (tokens, config.hidden_size), dtype)
        timings = timeit.repeat(functools.partial(run, layer, x), repeat=6, number=1)
        seconds.append(float(np.median(timings[1:])))  # The first call compiles.
        print(
            f"{count:3} experts: {seconds[-1] * 1e3:.1f} ms, {seconds[-1] / seconds[0]:.2f} times"
        )
    return seconds[-1] <= MOST_GROWTH * seconds[0]


def decode(model: Decoder, prompts: np.ndarray) -> float:
    """Returns the milliseconds of a decode step. The same prompts always give the same steps."""
    options = {"max_batch_requests": len(prompts), "max_model_len": prompts.shape[1] + NEW_TOKENS}
    with cbjax.Engine(model, scheduler="prefill_first", mixed_batches=False, **options) as engine:
        print(f"attention: {engine.config.attention}, experts: {engine.config.experts}")
        sampling = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 1, "seed": 0}
        requests = [engine.add_request(prompt, **sampling) for prompt in prompts]
        return time_steps(engine, "decode", requests)


def experts_touched(model: Decoder, prompts: np.ndarray) -> float:
    """Counts the experts that a layer uses in a mean step. Random weights may route unevenly."""
    counts = []

    def counting(backend, spec, x, routes, weights):
        if len(x) == len(prompts):
            jax.debug.callback(lambda chosen: counts.append(len(np.unique(chosen))), routes.experts)
        return mix_experts(backend, spec, x, routes, weights)

    with mock.patch.object(layer_ops, "mix_experts", counting):
        decode(model, prompts)
    return float(np.mean(counts[-TIMED_STEPS * len(model.layers) :]))


def time_step(dtype: str, rows: int, context: int, **changes: int) -> bool:
    machine = Machine.measure(dtype, None, 1)
    config = shape(MODEL, **changes)
    model = random_model(config, dtype)
    size = rows, context - SETTLING_STEPS - TIMED_STEPS // 2
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=size)
    ms = decode(model, prompts)
    touched = experts_touched(model, prompts)

    layer = config.layers[0]
    hidden = config.hidden_size
    kv = rows * context * 2 * layer.attention.kv_heads * layer.attention.head_dim
    kv_and_experts = len(config.layers) * (kv + touched * 3 * hidden * layer.experts.inner)
    other_weights = layer_weights(config, np.zeros(1)).item() + config.vocab_size * hidden
    numbers = kv_and_experts + other_weights
    share = numbers * model.dtype.itemsize / machine.bandwidth / (ms / 1e3)
    print(
        f"decode {rows} x {context}: {ms:.2f} ms with {touched:.1f} of {layer.experts.count} "
        f"experts a layer, {share:.0%} of the limit at {machine.bandwidth / 1e9:,.0f} GB/s"
    )
    return share >= LEAST_SHARE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["layer", "step"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    device = jax.devices()[0]
    dtype = arguments.dtype or default_dtype(device)
    tiny = arguments.tiny
    changes = TINY | {"moe_intermediate_size": 16} if tiny else {}
    print(f"jax {jax.__version__}, {dtype} on {device.device_kind}")
    if arguments.what == "layer":
        passed = time_layer(dtype, 64 if tiny else 4096, **changes)
    elif tiny:
        passed = time_step(dtype, rows=8, context=32, **changes)
    else:
        passed = time_step(dtype, rows=64, context=384)
    if not passed and not tiny:
        raise SystemExit("The target was MISSED.")


if __name__ == "__main__":
    main()
