"""Loads a checkpoint's tensors into a decoder, one weight at a time."""

import dataclasses
import logging
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from cbjax.checkpoints.adapters import attach
from cbjax.checkpoints.assembly import assemble, is_in_tail, place, row_packing
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.names import Names
from cbjax.checkpoints.narrow import narrowed
from cbjax.checkpoints.packed_tensors import read_floats
from cbjax.checkpoints.quantized import check_names
from cbjax.checkpoints.sources import StoredTensor
from cbjax.checkpoints.tensors import FLOATS
from cbjax.models.decoder import Decoder, abstract_decoder, initial_state
from cbjax.models.layers import Frozen
from cbjax.models.packing import Packings, packable, repacked
from cbjax.parallel.meshes import choose_mesh, outside_any_mesh
from cbjax.parallel.splits import device_bytes, shapes_on
from cbjax.utils.allocator import make_room
from cbjax.utils.device import default_device
from cbjax_kernels import Packing

logger = logging.getLogger("cbjax")


def declared_shapes(checkpoint: Checkpoint, dtype: DTypeLike, quantization: str) -> Decoder:
    """The shapes that a checkpoint's decoder will have, by its config alone."""
    model, declared = abstract_decoder(checkpoint.config, dtype), checkpoint.quantization
    attach(model, checkpoint.adapters)
    if declared is None:
        return repacked(model, quantization)
    names = Names.find(model.config, ())

    def packing(source: StoredTensor, inputs: int) -> Packing | None:
        module = source.name.removeprefix(names.root).removesuffix(".weight")
        roots = "", *model.config.storage.roots
        return declared.packing([root + x for root in roots for x in names.aliases(module)], inputs)

    return repacked(model, quantization, _stored_packings(model, names, packing))


@outside_any_mesh
def make_room_for(shapes: Decoder, mesh: Mesh | None = None) -> None:
    """Keeps a decoder's weights from splitting the memory that an engine's pool will need."""
    mesh = choose_mesh(mesh, None)
    size = device_bytes(shapes_on(mesh, shapes))
    for device in mesh.local_devices:
        make_room(device, size)


@outside_any_mesh
def load_weights(
    checkpoint: Checkpoint,
    dtype: DTypeLike,
    mesh: Mesh | None = None,
    quantization: str = "none",
    narrow: bool = False,
) -> Decoder:
    loader = Loader(checkpoint, dtype, mesh, quantization, narrow)
    loader.warn_of_unused()
    loader.load()
    attach(loader.model, checkpoint.adapters)
    return loader.model


class Loader:
    """The loader of a decoder's weights. It checks every tensor's header first.

    `model` has only shapes, until its weights are loaded. With `narrow`, matrices that are stored
    in 16 bits stay so.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: DTypeLike,
        mesh: Mesh | None = None,
        quantization: str = "none",
        narrow: bool = False,
    ) -> None:
        self._name = checkpoint.name
        check_names(self._name, checkpoint.tensors.headers, checkpoint.quantization)
        self._tensors = checkpoint.packed()
        config, stored = checkpoint.config, self._tensors.headers.keys()
        check_names(self._name, stored, declared=None)  # Scales of what is not FP8 are left.
        names = Names.find(config, self._tensors.headers)
        # As in transformers, what is stored decides: a head unlike the embedding unties them.
        if config.tied_head and names.head in stored - {names.embedding}:
            self._check(names.head, (config.vocab_size, config.hidden_size))
            head, embedding = read_floats(self._tensors, [names.head, names.embedding])
            config = dataclasses.replace(config, tied_head=np.array_equal(head, embedding))

        floats = abstract_decoder(config, dtype)
        self._sources = {
            path: names.sources(".".join(map(str, path)), weight.shape)
            for path, weight in nnx.iter_graph(floats)
            if isinstance(weight, nnx.Param)
        }
        needed = {x.name: x.shape for sources in self._sources.values() for x in sources}
        for name, shape in needed.items():
            self._check(name, shape)
        unused = stored - needed.keys()
        self._unused = names.unexpected(unused) + names.beside_decoder(unused)
        # A tied head's copy would be stale after training.
        self._passed_on = unused - {names.head} if config.tied_head else unused
        if checkpoint.overrides:
            depth = len(config.layers)
            self._passed_on -= {x for x in self._unused if _layer_number(x) >= depth}

        packings = _stored_packings(
            floats, names, lambda x, _: self._tensors.headers[x.name].packing
        )
        self.model = _located(repacked(floats, quantization, packings), mesh)
        if narrow:
            self.model = narrowed(self.model, self._tensors.headers)
        if others := nnx.state(self.model, nnx.Not(nnx.Any(nnx.Param, Frozen))):
            nnx.update(self.model, jax.tree.map(place, initial_state(config, dtype), others))
        self.model.checkpoint = checkpoint
        self._weights = {path: x for path, x in nnx.iter_graph(self.model) if path in self._sources}

    def warn_of_unused(self) -> None:
        if self._unused:
            details = self._name, len(self._unused), self._unused[0]
            logger.warning("%s: %d tensors are unused, such as %s", *details)

    def unused_tensors(self) -> dict[str, Any]:
        """Reads the tensors that a save has to pass on, less the layers that overrides cut off."""
        names = sorted(self._passed_on)
        return dict(zip(names, self._tensors.read(names), strict=True))

    def load(self, wanted: Callable[[tuple[Any, ...]], bool] = any) -> None:
        """Loads the weights whose paths are `wanted`, one at a time."""
        paths = [path for path in self._sources if wanted(path)]
        stream = self._tensors.read([x.name for path in paths for x in self._sources[path]])
        for path in paths:
            weight, sources = self._weights[path], self._sources[path]
            value = assemble(sources, [next(stream) for _ in sources], weight.get_value())
            weight.set_value(jax.block_until_ready(value))

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        header = self._tensors.headers.get(name)
        if header is None:
            raise ValueError(f"{self._name} lacks the tensor {name}, which config.json calls for")
        if header.dtype not in FLOATS:
            raise ValueError(
                f"{self._name}: {name} is {header.dtype}, and not FP8 with scales; "
                "use an unquantized checkpoint"
            )
        if header.shape != shape:
            raise ValueError(
                f"{self._name}: {name} has shape {header.shape}, and config.json implies {shape}"
            )


def _stored_packings(
    model: Decoder, names: Names, packing: Callable[[StoredTensor, int], Packing | None]
) -> Packings:
    """A weight stays packed if all its tensors are, other than its tail's, by `packing`."""
    packings: dict[str, Packing | None] = {}
    for name, linear in packable(model).items():
        *_, rows, inputs = shape = linear.weight.shape
        sources, tail = names.sources(name, shape), linear.float_tail
        body = [x for x in sources if not (tail and is_in_tail(x, rows - tail))]
        own = [found for x in body if (found := row_packing(x, packing(x, inputs)))]
        packings[name] = None
        if len(own) == len(body):
            packings[name] = Packing(own[0].format, math.gcd(*(x.group for x in own)), tail)
    return packings


def _layer_number(tensor_name: str) -> int:
    """Returns -1 for a tensor outside the layers."""
    number = re.search(r"\.(\d+)\.", tensor_name)
    return int(number[1]) if number else -1


def _located(shapes: Decoder, mesh: Mesh | None) -> Decoder:
    if mesh is not None:
        return shapes_on(mesh, shapes)
    sharding = jax.sharding.SingleDeviceSharding(default_device())
    return jax.tree.map(lambda x: x.update(sharding=sharding), shapes)
