"""Runs engines on simulated devices, which only a new process can have, and prints what they made.

Usage: python -m tests.parallel.on_devices SCENARIO FOLDER [ARGUMENT...]
"""

import dataclasses
import json
import sys
from unittest import mock

import jax
import numpy as np
from flax import nnx

import cbjax
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.parallel.splits import device_bytes
from cbjax.planning.program_keys import ProgramKey, StepKind
from cbjax.utils.allocator import FreeMemory
from examples.alibi import AlibiTransformer
from examples.steering import steer
from tests.helpers import compilations, completion, exactly, random_prompts, runner_of
from tests.speculation.scripted import eagerly

PROMPTS, LENGTHS = random_prompts([5, 1, 30, 17]), [34, 36, 6, 12]
OPTIONS = {"page_size": 4, "token_buckets": (16,), "max_batch_requests": 8}
SAMPLING = {"temperature": 0.8, "seed": 0, "logprobs": 0, "prompt_logprobs": 1}


def rollouts(engine, **changes):
    completions = engine.generate(PROMPTS, exactly(LENGTHS), **SAMPLING | changes)
    return [dataclasses.asdict(c) | {"timing": None} for c in completions]


def cramped(folder, **options):
    """Room for one and a half requests, whatever a device's share of a token is."""
    probe = cbjax.engine.startup.prepare(folder, None, **OPTIONS, **options).forecast()
    pool = probe.layout.blocks_for(56) * probe.layout.block_bytes
    sizes = {"kv_cache_bytes": pool, "host_cache_bytes": 2**20, "async_batching": True}
    return cbjax.Engine(folder, **OPTIONS, **options, **sizes)


def sharded(folder, devices):
    with cramped(folder, tensor_parallel=int(devices)) as engine:
        runner = runner_of(engine)
        engine.update_weights(folder)
        return {
            "rollouts": rollouts(engine),
            "swaps": engine.stats().swaps,
            "share": device_bytes(runner.weights.arrays)
            / sum(x.nbytes for x in runner.weights.arrays),
            "pool": device_bytes(runner.state.pool) == engine.config.kv_cache_bytes,
            "program": runner.programs[ProgramKey(StepKind.DECODE, 8)].as_text(),
        }


def packed(folder, floats=None):
    """Then, if there are `floats`, an update with them from a module on one device."""
    with cbjax.Engine(folder, tensor_parallel=4, **OPTIONS) as engine:
        runner, results = runner_of(engine), [rollouts(engine)]
        if floats:
            engine.update_weights(cbjax.load_model(floats))
            results.append(rollouts(engine))
        values = [x for x in runner.weights.arrays if x.dtype.itemsize == 1]
        return {
            "rollouts": results,
            "share": device_bytes(values) / sum(x.nbytes for x in values),
            "program": runner.programs[ProgramKey(StepKind.DECODE, 8)].as_text(),
        }


def packed_on_an_explicit_mesh(folder):
    """A trainer's module, and then its tensors as pairs that are sharded along their inputs."""
    mesh = jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Explicit,))
    models = [cbjax.load_model(folder, mesh=mesh, quantization=x) for x in ("stored", "none")]
    dense = [jax.jit(cbjax.dense_logits)(x, np.array(PROMPTS[2])).tolist() for x in models]
    stored, by_input = (
        Checkpoint.open(folder).tensors,
        jax.NamedSharding(mesh, jax.P(None, "model")),
    )
    names = [name for name in stored.headers if "up_proj" in name]
    pairs = [
        (
            name,
            jax.device_put(x, by_input if "scale" not in name else by_input.update(spec=jax.P())),
        )
        for name, x in zip(names, stored.read(names), strict=True)
    ]
    with cbjax.Engine(models[0], mesh=mesh, **OPTIONS) as engine:
        engine.update_weights(pairs)
        return {"dense": dense, "rollouts": rollouts(engine)}


def drafting(folder):
    model = cbjax.load_model(folder, mtp=True)
    with eagerly(), cramped(model, tensor_parallel=2, speculation="mtp") as engine:
        return {"rollouts": rollouts(engine), "drafted": engine.stats().drafted_tokens}


def trainer(folder, trained):
    """Works under a trainer's mesh, with weights that it has sharded in a way of its own."""
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
    with jax.set_mesh(mesh):
        model = cbjax.load_model(folder, mesh=mesh)
        dense = jax.jit(cbjax.dense_logits)(model, np.array(PROMPTS[2]))
        with cbjax.Engine(model, mesh=mesh, **OPTIONS) as engine:
            pairs = zip(runner_of(engine).weights.arrays, jax.tree.leaves(model), strict=True)
            shared = all(_address(ours) == _address(theirs) for ours, theirs in pairs)
            before = rollouts(engine)
            new = jax.tree.map(np.asarray, nnx.state(cbjax.load_model(trained)))
            new = jax.tree.map(
                lambda x: jax.device_put(x, jax.P(*[None] * (x.ndim - 1), "data")), new
            )
            engine.sleep()
            engine.update_weights(new)
            engine.wake()
            after = rollouts(engine)
            engine.update_weights(folder)
            again = rollouts(engine)
    return {"dense": dense.tolist(), "shared": shared, "rollouts": [before, after, again]}


def training(folder, target):
    """A gradient with adapters under each kind of mesh, with the batch sharded too."""
    ids, results = np.array(random_prompts([24] * 4)), []

    samples = [completion(row[:9], row[start:]) for row in ids.tolist() for start in (17, 20)]
    packed = cbjax.pack(samples, length=24, share_prompts=True)

    def loss(model, ids, packed):
        logprobs = cbjax.token_logprobs(model, ids, segment_ids=ids % 7 > 0)
        candidates = packed.token_ids[..., None] // np.array([2, 3])
        shared, others = cbjax.token_logprobs(model, packed, candidates=candidates)
        return logprobs.sum() + (shared * packed.is_output).sum() + others.sum(), logprobs

    for kind in None, jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
        mesh = kind and jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)
        with jax.set_mesh(mesh):
            model = cbjax.load_model(folder)
            if mesh:
                model = jax.tree.map(
                    lambda x: jax.device_put(x, jax.P(*[None] * (x.ndim - 1), "model")), model
                )
            cbjax.add_lora(model, ["all-linear", "lm_head"], rank=2, alpha=2)
            nnx.update(model, jax.tree.map(lambda x: x + 0.05, nnx.state(model, nnx.LoRAParam)))
            batch = jax.device_put((ids, packed), jax.P("data")) if mesh else (ids, packed)
            gradient, logprobs = jax.jit(jax.grad(loss, has_aux=True))(model, *batch)
            norms = [float(np.linalg.norm(x)) for x in jax.tree.leaves(gradient)]
            results.append([*np.ravel(logprobs).tolist(), *norms])
    with jax.set_mesh(mesh):
        cbjax.save_model(model, target)
        with cbjax.Engine(model, mesh=mesh, **OPTIONS) as engine:
            return {"results": results, "rollouts": rollouts(engine)}


def adapted(folder, adapter):
    with cbjax.Engine(folder, tensor_parallel=4, max_adapters=2, **OPTIONS) as engine:
        engine.add_adapter("named", adapter)
        return [rollouts(engine), rollouts(engine, adapter="named")]


def training_twice(folder):
    """How often a step that returns its weights compiles, under each kind of mesh."""
    counts = []
    for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
        mesh = jax.make_mesh((4,), ("model",), (kind,))
        model = cbjax.load_model(folder, mesh=mesh)
        cbjax.add_lora(model, "q_proj", rank=2, alpha=2)
        step = jax.jit(lambda model: jax.tree.map(lambda x: x / 2, model))
        with compilations() as compiled:
            step(step(model))
        counts.append(len(compiled))
    return counts


def own_module(folder):
    from examples.custom_model import ParallelTransformer

    model, mesh = ParallelTransformer(272, nnx.Rngs(0)), jax.make_mesh((4,), ("model",))
    with cbjax.Engine(model, **OPTIONS) as engine:
        alone = rollouts(engine)
    kernel = model.blocks[0].up.kernel
    kernel.set_value(jax.device_put(kernel[...], jax.NamedSharding(mesh, jax.P(None, "model"))))
    with cbjax.Engine(model, mesh=mesh, **OPTIONS) as engine:
        split = [x for x in runner_of(engine).weights.arrays if not x.is_fully_replicated]
        return {"rollouts": [alone, rollouts(engine)], "split": [x.shape for x in split]}


def steered(folder):
    """With a hook, and the draft layer."""
    model = cbjax.load_model(folder, mtp=True)
    cbjax.add_hook(model, steer)
    defaults = {"vector": np.zeros(48), "layer": 0}
    options = {"tensor_parallel": 2, "speculation": "mtp", "model_args": defaults}
    with eagerly(), cramped(model, **options) as engine:
        rows = rollouts(engine, model_args={"vector": np.linspace(-1, 1, 48), "layer": 1})
        rows = [row | {"sampling": None} for row in rows]
        return {"rollouts": rows, "drafted": engine.stats().drafted_tokens}


def alibi(folder):
    model = AlibiTransformer(272, nnx.Rngs(0))
    with cbjax.Engine(model, tensor_parallel=4, **OPTIONS) as engine:
        return rollouts(engine)


def process(folder, trained):
    """One of two, which find unlike amounts of memory free."""
    free = FreeMemory.unsplit(2**24 * (1 + 3 * jax.process_index()))
    with mock.patch("cbjax.engine.device_memory.free_memory", return_value=free):
        plan = cbjax.engine.startup.prepare(folder, None, tensor_parallel=2).forecast()
    with cramped(folder, tensor_parallel=2) as engine:
        seeded, unseeded, swaps = (
            rollouts(engine),
            rollouts(engine, seed=None),
            engine.stats().swaps,
        )
        engine.sleep()
        engine.update_weights(trained)
        engine.update_weights(cbjax.load_model(trained))
        engine.wake()
        results = [seeded, unseeded, rollouts(engine)]
    return {"rollouts": results, "swaps": swaps, "budget": plan.budget}


def _address(array):
    return array.addressable_shards[-1].data.unsafe_buffer_pointer()


if __name__ == "__main__":
    scenario, *arguments = sys.argv[1:]
    if scenario == "process":
        *arguments, address, rank = arguments
        jax.distributed.initialize(
            address,
            2,
            int(rank),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    else:
        jax.config.update("jax_num_cpu_devices", 4)
    print(json.dumps(globals()[scenario](*arguments)))
