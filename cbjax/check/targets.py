"""Cards that are only described, so that programs can be compiled for them on any machine."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from cbjax.parallel.meshes import factored
from cbjax_kernels.cards import ARCHITECTURES, KIB

# XLA's description of a card. The rates only guide its choice of fusions.
DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "{name}"
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
  core_count: {card.multiprocessors}
  shared_memory_per_block_optin: {card.shared_memory}
  shared_memory_per_core: {per_multiprocessor}
  shared_memory_per_block: 49152
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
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
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}}
"""


@contextlib.contextmanager
def absent_cards(target: str, count: int = 1) -> Iterator[Mesh]:
    """Yields a mesh of cards of this architecture, which can be compiled for but not run on.

    Mosaic GPU asks the default device for its architecture and its shared memory, and JAX has no
    public way to name others. So this patches JAX, and does not belong in a user's process.
    JAX has to be started on the CPU alone, or its CUDA plugin looks for a card.
    """
    card = ARCHITECTURES[target]
    major, minor = card.capability
    description = DESCRIPTION.format(
        name=target,
        major=major,
        minor=minor,
        extension="feature_extension: ACCELERATED_FEATURES" if major >= 9 else "",
        card=card,
        per_multiprocessor=card.shared_memory + KIB,
    )
    node = topologies.get_topology_desc(
        "", "cuda", target_config=description, topology=f"1x1x{count}"
    )
    utils, core = (
        importlib.import_module(f"jax.experimental.mosaic.gpu.{name}") for name in ("utils", "core")
    )
    with (
        mock.patch.object(utils, "_infer_arch", lambda: card.capability),
        mock.patch.object(core, "_SMEM_SIZE_BOUND", card.shared_memory),
    ):
        yield factored(jax.sharding.Mesh(node.devices, "devices"))


def shapes_like(arrays: Any, mesh: Mesh) -> Any:
    """Stand-ins for arrays on described cards, to lower a program with."""
    everywhere = jax.NamedSharding(mesh, jax.P())
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), arrays
    )
