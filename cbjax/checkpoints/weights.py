"""Loads a checkpoint's tensors into a decoder, one weight at a time."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.mxfp4 import Expanded
from cbjax.checkpoints.names import Names
from cbjax.checkpoints.quantized import check_names
from cbjax.checkpoints.sources import StoredTensor, fuse_on_host
from cbjax.checkpoints.tensors import FLOATS
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import Decoder, abstract_decoder, initial_state
from cbjax.parallel.meshes import choose_mesh, outside_any_mesh, put
from cbjax.parallel.splits import device_bytes, shapes_on
from cbjax.utils.allocator import make_room
from cbjax.utils.device import default_device

logger = logging.getLogger("cbjax")


@outside_any_mesh
def make_room_for(config: DecoderConfig, dtype: DTypeLike, mesh: Mesh | None = None) -> None:
    """Keeps a decoder's weights from splitting the memory that an engine's pool will need."""
    mesh = choose_mesh(mesh, None)
    size = device_bytes(shapes_on(mesh, abstract_decoder(config, dtype)))
    for device in mesh.local_devices:
        make_room(device, size)


@outside_any_mesh
def load_weights(checkpoint: Checkpoint, dtype: DTypeLike, mesh: Mesh | None = None) -> Decoder:
    loader = Loader(checkpoint, dtype, mesh)
    loader.warn_of_unused()
    loader.load()
    return loader.model


class Loader:
    """The loader of a decoder's weights. It checks every tensor's header first.

    `model` has only shapes, until its weights are loaded.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: DTypeLike, mesh: Mesh | None = None) -> None:
        self._name, self._tensors = checkpoint.name, Expanded(checkpoint.tensors)
        config, stored = checkpoint.config, self._tensors.headers.keys()
        check_names(self._name, stored)
        names = Names.find(config, stored)
        # As in transformers, what is stored decides: a head unlike the embedding unties them.
        if config.tied_head and names.head in stored - {names.embedding}:
            self._check(names.head, (config.vocab_size, config.hidden_size))
            head, embedding = self._tensors.read([names.head, names.embedding])
            config = dataclasses.replace(config, tied_head=np.array_equal(head, embedding))

        self.model = abstract_decoder(config, dtype)
        if mesh is not None:
            self.model = shapes_on(mesh, self.model)
        if others := nnx.state(self.model, nnx.Not(nnx.Param)):
            values = initial_state(config, dtype)
            nnx.update(self.model, jax.tree.map(_like, values, others))
        self.model.checkpoint = checkpoint
        self._weights: dict[tuple[Any, ...], tuple[nnx.Param, list[StoredTensor]]] = {
            path: (weight, names.sources(".".join(map(str, path)), weight.shape))
            for path, weight in nnx.iter_graph(self.model)
            if isinstance(weight, nnx.Param)
        }
        needed = {x.name: x.shape for _, sources in self._weights.values() for x in sources}
        for name, shape in needed.items():
            self._check(name, shape)
        self._unused = names.unexpected(stored - needed.keys())

    def warn_of_unused(self) -> None:
        if self._unused:
            details = self._name, len(self._unused), self._unused[0]
            logger.warning("%s: %d tensors are unused, such as %s", *details)

    def load(self, wanted: Callable[[tuple[Any, ...]], bool] = any) -> None:
        """Loads the weights whose paths are `wanted`, fusing one at a time on the host."""
        weights = [entry for path, entry in self._weights.items() if wanted(path)]
        tensors = self._tensors.read([x.name for _, sources in weights for x in sources])
        for weight, sources in weights:
            value = fuse_on_host(sources, tensors, weight)
            weight.set_value(_like(value, weight).block_until_ready())

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        header = self._tensors.headers.get(name)
        if header is None:
            raise ValueError(f"{self._name} lacks the tensor {name}, which config.json calls for")
        if header.dtype not in FLOATS:
            raise ValueError(
                f"{self._name}: {name} is {header.dtype}; use an unquantized checkpoint"
            )
        if header.shape != shape:
            raise ValueError(
                f"{self._name}: {name} has shape {header.shape}, and config.json implies {shape}"
            )


def _like(value: Any, shape: Any) -> jax.Array:
    """Puts it where the abstract `shape` says."""
    return put(value, shape.sharding or jax.sharding.SingleDeviceSharding(default_device()))
