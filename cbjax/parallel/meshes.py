"""An engine's mesh, and the way onto it.

It has an axis for each prime factor of the device count. So anything can be split as far as its
size allows, and is repeated along the other axes: two KV heads on eight devices, say.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from cbjax.utils.device import check_not_forked, default_device

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Axes = tuple[str, ...]
AnyMesh = Mesh | AbstractMesh


def choose_mesh(mesh: Mesh | None, tensor_parallel: int | None) -> Mesh:
    """From the user's, or else this process's devices if they suffice, or else everyone's."""
    if mesh is None:
        first, count = default_device(), tensor_parallel or 1
        devices = [first, *(x for x in jax.local_devices(backend=first.platform) if x != first)]
        devices = devices if count <= len(devices) else jax.devices(first.platform)
        if count > len(devices):
            raise ValueError(
                f"tensor_parallel is {count}, but JAX has only {len(devices)} "
                f"{first.platform.upper()} device{'s' * (len(devices) > 1)}; lower it"
            )
        mesh = Mesh(devices[:count], "devices")
    check_mesh(mesh)
    if tensor_parallel not in (None, mesh.size):
        raise ValueError(f"tensor_parallel is {tensor_parallel}, but mesh has {mesh.size} devices")
    return factored(mesh)


def check_mesh(mesh: Any) -> None:
    check_not_forked()
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    if not mesh.local_devices:
        raise ValueError(f"process {jax.process_index()} has none of the {mesh.size} devices")


def factored(mesh: Mesh) -> Mesh:
    """The same devices in the same order."""
    sizes = [prime for size in mesh.axis_sizes for prime in _primes(size)] or [1]
    return Mesh(mesh.devices.reshape(sizes), _names(len(sizes)))


def described_mesh(devices: int) -> AbstractMesh:
    sizes = _primes(devices) or [1]
    return AbstractMesh(tuple(sizes), _names(len(sizes)))


def axes_for(size: int, mesh: AnyMesh, taken: Axes = ()) -> tuple[Axes, int]:
    """The axes that `size` things can be split along, and how many a device then has."""
    axes = []
    for name, devices in mesh.shape.items():
        if devices > 1 and size % devices == 0 and name not in taken:
            axes.append(name)
            size //= devices
    return tuple(axes), size


def spec_on(mesh: Mesh, sharding: Any) -> jax.P:
    """How `mesh` spells a sharding over its own devices. Any other becomes replication."""
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
        return jax.P()
    if factored(sharding.mesh) != mesh:
        return jax.P()
    ours = iter(mesh.axis_names)
    factors = {
        name: [*itertools.islice(ours, len(_primes(size)))]
        for name, size in sharding.mesh.shape.items()
    }
    theirs = (names if isinstance(names, tuple) else (names,) for names in sharding.spec)
    return jax.P(*(tuple(x for name in names if name for x in factors[name]) for names in theirs))


def replicated(sharding: Any) -> Any:
    """The sharding that gives each of the same devices a whole array."""
    return sharding.update(spec=jax.P()) if isinstance(sharding, NamedSharding) else sharding


def put(array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Each device gets only its shard. On a CPU, it may share a NumPy array's memory."""
    if _goes_there_by_default(array, sharding):
        # Committed weights would commit an optimizer's counters in a trainer's first step, and
        # so make the second step compile again.
        return jax.device_put(array)
    if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
        # So would a shorter spec than the one that the step's results have.
        unnamed = [None] * (np.ndim(array) - len(sharding.spec))
        sharding = sharding.update(spec=jax.P(*sharding.spec, *unnamed))
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    # Every process has the whole of it, which `device_put` would check over the network.
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def from_all_processes(mesh: Mesh, number: int) -> list[int]:
    """The number that each device's process gives, in the mesh's order."""
    if not mesh.is_multi_process:
        return [number] * mesh.size
    words = np.full((mesh.size, 1), number, np.int64).view(np.int32)
    own = put(words, NamedSharding(mesh, jax.P(mesh.axis_names)))
    gathered = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, jax.P()))(own)
    return np.array(gathered).view(np.int64).ravel().tolist()


def outside_any_mesh(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Under a trainer's `jax.set_mesh`, JAX would refuse programs for any other."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Result:
        with jax.set_mesh(None):
            return function(*arguments, **keywords)

    return call


def _goes_there_by_default(array: Any, sharding: jax.sharding.Sharding) -> bool:
    """Says whether JAX would keep an array on this one device without being told to."""
    if isinstance(sharding, NamedSharding) or jax.default_device.value is not None:
        return False
    is_there_or_on_host = not isinstance(array, jax.Array) or array.sharding == sharding
    return is_there_or_on_host and sharding.device_set == {default_device()}


def _primes(number: int) -> list[int]:
    prime = next((x for x in range(2, number + 1) if number % x == 0), None)
    return [prime, *_primes(number // prime)] if prime else []


def _names(count: int) -> tuple[str, ...]:
    return tuple(f"tp{index}" for index in range(count))
