"""Stand-ins for a card: the Pallas interpreter, and a compiler target."""

import contextlib
import dataclasses
import faulthandler
import importlib
from unittest import mock

import jax
import jax.numpy as jnp

from cbjax import EngineConfig
from cbjax.execution.programs import Programs
from cbjax.models.decoder import abstract_decoder
from cbjax.planning.resolve import resolve
from cbjax.utils.allocator import FreeMemory
from cbjax_kernels.cards import ARCHITECTURES

# One architecture for each family of kernels: mma with cp.async, wgmma with TMA, and mma with TMA.
FAMILIES = "sm_89", "sm_90", "sm_120"
# These save time in code generation, after buffers and collectives are settled.
UNPOLISHED = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}


def programs_for(mesh, model, free_bytes, **options):
    config = EngineConfig(tensor_parallel=mesh.size, **options)
    plan = resolve(config, model, mesh.devices.flat[0], FreeMemory.unsplit(free_bytes))
    return plan, Programs(abstract_decoder(model, plan.dtype), plan, mesh)


def small_card(architecture):
    """Few multiprocessors keep the grid small enough to interpret."""
    return dataclasses.replace(ARCHITECTURES[architecture], multiprocessors=4)


@contextlib.contextmanager
def posing_as(architecture):
    """Engines on the CPU take this card's kernels, and interpret them.

    Looking for races would double the time, and the kernels' own cases do that.
    """
    with (
        mock.patch("cbjax.planning.backends.mosaic_obstacle", return_value=None),
        mock.patch("cbjax_kernels.cards.Card.of", return_value=small_card(architecture)),
        interpreted(detect_races=False),
    ):
        yield


@contextlib.contextmanager
def interpreted(own_wgmma=False, detect_races=True):
    """Runs Mosaic kernels on the CPU, in every thread, and fails on a data race.

    The interpreter has neither mma nor cp.async, so a plain product and a plain copy stand in for
    them; test_copies.py checks the waits for cp.async. It has wgmma, but its race detector does not
    see what that reads. So a plain product stands in for it too, unless `own_wgmma` is set.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from cbjax_kernels.mosaic import products

    tma_copy, real = plgpu.copy_gmem_to_smem, dict(vars(products))

    def dot(a, b):
        return jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)

    def copy(source, target, barrier=None, oob_mode=None):
        if barrier is None:
            target[...] = source[...]  # This raises past the array's end, as cp.async must not go.
        else:
            tma_copy(source, target, barrier)

    def wgmma(a, b):
        result = dot(a, b)
        plgpu.commit_smem()
        return result

    def sum_of_products(card, factors, meanwhile=lambda: None):
        if not card.has_wgmma:
            return real["sum_of_products"](card, factors, meanwhile)
        meanwhile()
        return sum(wgmma(*pair) for pair in factors)

    def add_products(card, accs, pair):
        if not card.has_wgmma:
            return real["add_products"](card, accs, pair)
        return [acc + wgmma(*pair(i)) for i, acc in enumerate(accs)]

    # Each launch gets a new detector, and jax 0.11 only sets a flag on it.
    interpreter = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")
    new_detector, detectors = interpreter.GPURaceDetectionState, []

    def keep_detector(*arguments, **options):
        detectors.append(new_detector(*arguments, **options))
        return detectors[-1]

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(interpreter, "GPURaceDetectionState", keep_detector))
        stack.callback(interpreter.reset_gpu_interpret_mode_state)
        stack.enter_context(
            mock.patch.multiple(
                plgpu,
                mma=lambda acc, a, b: acc + dot(a, b),
                copy_gmem_to_smem=copy,
                wait_gmem_to_smem=lambda n: None,
            )
        )
        if not own_wgmma:
            swaps = {"sum_of_products": sum_of_products, "add_products": add_products}
            stack.enter_context(mock.patch.multiple(products, **swaps))
        jax.clear_caches()
        stack.callback(jax.clear_caches)
        plgpu.set_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=detect_races))
        stack.callback(plgpu.set_gpu_interpret_mode, None)
        faulthandler.dump_traceback_later(600, exit=True)  # A barrier mistake hangs for ever.
        stack.callback(faulthandler.cancel_dump_traceback_later)
        yield
        assert detectors, "no kernel was interpreted"
        assert not any(detector.races_found for detector in detectors), "a race was detected"
