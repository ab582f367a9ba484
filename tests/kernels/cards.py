"""Ways to run and compile for a card that is not there."""

import contextlib
import dataclasses
import faulthandler
import importlib
from unittest import mock

import jax
import pytest

from cbjax import EngineConfig
from cbjax.execution.programs import Programs
from cbjax.models.decoder import abstract_decoder
from cbjax.planning import defaults
from cbjax.planning.backends import PackedWeights
from cbjax.planning.resolve import resolve
from cbjax.utils.allocator import FreeMemory
from cbjax.utils.device import default_dtype
from cbjax_kernels.cards import ARCHITECTURES, Card

# The architectures of each family of kernels: mma with cp.async, wgmma with TMA, and mma with TMA.
FAMILIES = ("sm_80", "sm_86", "sm_89"), ("sm_90",), ("sm_100", "sm_120")
# These save time in code generation, after buffers and collectives are settled.
UNPOLISHED = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}


def programs_for(mesh, model, free_bytes, faults=None, **options):
    config = EngineConfig(tensor_parallel=mesh.size, **options)
    free = FreeMemory.unsplit(free_bytes)
    device = mesh.devices.flat[0]
    shapes = abstract_decoder(model, config.dtype or default_dtype(device))
    plan = resolve(config, model, device, free, None, faults, PackedWeights.of(shapes, mesh))
    return plan, Programs(shapes, plan, mesh)


def small_card(architecture):
    """With few multiprocessors, a split is long enough to go round a kernel's ring many times."""
    return dataclasses.replace(ARCHITECTURES[architecture], multiprocessors=4)


def simulated(architecture, **options):
    """`tests.ptx.bridge.simulated`, which only the tests that are marked `simulates` can import."""
    from tests.ptx import bridge

    return bridge.simulated(architecture, **options)


@contextlib.contextmanager
def posing_as(architecture):
    """Engines on the CPU take this card's defaults and kernels, which run in the simulator."""
    with (
        simulated(architecture) as simulation,
        mock.patch("cbjax_kernels.cards.Card.of", return_value=ARCHITECTURES[architecture]),
        mock.patch("cbjax.planning.backends.mosaic_obstacle", return_value=None),
        mock.patch("cbjax.execution.trial.HANG_SECONDS", 600),  # The simulator is slow.
        mock.patch("cbjax.planning.resolve.for_device", return_value=defaults.GPU),
        mock.patch("cbjax.planning.resolve.default_dtype", return_value="bfloat16"),
        mock.patch("cbjax.engine.startup.default_dtype", return_value="bfloat16"),
    ):
        yield simulation


def _arrive_in_turn(counter, ticket):
    """The interpreter has no atomics, and runs one thread block after another."""
    earlier = counter[0]
    counter[0] = earlier + 1
    return earlier


@contextlib.contextmanager
def interpreted():
    """Runs Hopper's kernels in Pallas's interpreter, which has neither mma nor cp.async.

    PTX has only addresses, so the interpreter alone sees a slice that leaves its own buffer.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter has too little of wgmma before jax 0.12")
    interpreter = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")
    jax.clear_caches()
    plgpu.set_gpu_interpret_mode(plgpu.InterpretGPUParams())
    faulthandler.dump_traceback_later(600, exit=True)  # A barrier mistake hangs for ever.
    try:
        with (
            mock.patch.object(Card, "has_dependent_launch", False),
            mock.patch("cbjax_kernels.mosaic.handoff.arrive", _arrive_in_turn),
        ):
            yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        plgpu.set_gpu_interpret_mode(None)
        interpreter.reset_gpu_interpret_mode_state()
        jax.clear_caches()
