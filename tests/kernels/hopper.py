"""Stand-ins for a Hopper card: the Pallas interpreter, and a compiler target."""

import contextlib
import faulthandler
import importlib
import importlib.util
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from cbjax import EngineConfig
from cbjax.execution.programs import Programs
from cbjax.models.decoder import abstract_decoder
from cbjax.parallel.meshes import factored
from cbjax.planning.resolve import resolve

needs_mosaic = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="Mosaic kernels need jax 0.11.2, on Python 3.12"
)
needs_cuda_compiler = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None,
    reason="compiling for sm_90 needs the packages in .ci/kernel-requirements.txt",
)

# These save time in code generation, after buffers and collectives are settled.
UNPOLISHED = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}

H100 = """
platform_name: "CUDA"
device_description_str: "H100"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 80000000000
  memory_bandwidth: 3000000000000
  l2_cache_size: 50000000
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


def described_h100s(count):
    """A mesh that can be compiled for, but not run on."""
    from jax.experimental import topologies

    node = topologies.get_topology_desc("", "cuda", target_config=H100, topology=f"1x1x{count}")
    return factored(jax.sharding.Mesh(node.devices, "devices"))


def described_h100():
    return described_h100s(1).devices.item()


def programs_for(mesh, model, free_bytes, **options):
    config = EngineConfig(tensor_parallel=mesh.size, **options)
    plan = resolve(config, model, mesh.devices.flat[0], free_bytes)
    return plan, Programs(abstract_decoder(model, plan.dtype), plan, mesh)


def on_device(arguments, device):
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )


def small_card():
    """Few multiprocessors keep the grid small enough to interpret."""
    from cbjax_kernels.mosaic import MosaicBackend

    return MosaicBackend(multiprocessors=4)


@contextlib.contextmanager
def interpreted(visible_products=True):
    """Runs Mosaic kernels on the CPU, in every thread, and fails on a data race.

    The race detector does not see what the tensor cores read. `visible_products` swaps their
    products for plain ones, which it does see.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from cbjax_kernels.mosaic import compute

    def product(a, b):
        result = jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)
        plgpu.commit_smem()
        return result

    def sum_of_products(lhs, rhs, meanwhile=lambda: None):
        meanwhile()
        return sum(map(product, lhs, rhs))

    def add_products(accs, factors):
        return [acc + product(*factors(i)) for i, acc in enumerate(accs)]

    # Each launch gets a new detector, and jax 0.11 only sets a flag on it.
    interpreter = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")
    new_detector, detectors = interpreter.GPURaceDetectionState, []

    def keep_detector(*arguments, **options):
        detectors.append(new_detector(*arguments, **options))
        return detectors[-1]

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(interpreter, "GPURaceDetectionState", keep_detector))
        stack.callback(interpreter.reset_gpu_interpret_mode_state)
        if visible_products:
            swaps = {"sum_of_products": sum_of_products, "add_products": add_products}
            stack.enter_context(mock.patch.multiple(compute, **swaps))
        jax.clear_caches()
        stack.callback(jax.clear_caches)
        plgpu.set_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
        stack.callback(plgpu.set_gpu_interpret_mode, None)
        faulthandler.dump_traceback_later(600, exit=True)  # A barrier mistake hangs for ever.
        stack.callback(faulthandler.cancel_dump_traceback_later)
        yield
        assert detectors, "no kernel was interpreted"
        assert not any(detector.races_found for detector in detectors), "a race was detected"
