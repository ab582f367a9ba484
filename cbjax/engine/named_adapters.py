"""An engine's adapters by name, each checked and laid out for the stacks on the host."""

import dataclasses
import os
import threading
from collections.abc import Iterable, Mapping

import numpy as np
from flax import nnx

from cbjax.checkpoints.adapters import (
    Factors,
    Kind,
    digest_of,
    factors_of,
    for_loaded_parts,
    linear_at,
    places_of,
)
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.files import Files
from cbjax.checkpoints.in_memory import check_arrays
from cbjax.checkpoints.peft_format import PeftFolder
from cbjax.checkpoints.peft_weights import replaced_tensors
from cbjax.config import EngineConfig
from cbjax.models.adapter_stacks import Stack
from cbjax.models.decoder import Decoder, abstract_decoder
from cbjax.models.lora import pieces
from cbjax.planning.adapter_room import DEFAULT_RANK, Room, adapter_rooms
from cbjax.request import NamedAdapter
from cbjax.utils import checks

AdapterSource = str | os.PathLike[str] | Decoder


class NamedAdapters:
    """The adapters that new requests can name. Any thread may add or remove one.

    A request holds on to the version that it was made with, so no change here reaches it.
    """

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, dtype: str) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._dtype = dtype
        self._rooms = {room.path: room for room in adapter_rooms(config, checkpoint.config)}
        self._model_adapts_tower = any(x.is_on_tower for x in checkpoint.adapters)
        self._by_name: dict[str, NamedAdapter] = {}
        self._lock = threading.Lock()

    @property
    def versions(self) -> dict[str, str]:
        """The version of each adapter, by its name."""
        return {name: adapter.version for name, adapter in self._by_name.copy().items()}

    def find(self, name: str) -> NamedAdapter:
        adapter = self._by_name.get(name)
        if adapter is None:
            names = ", ".join(map(repr, self.versions)) or "none; see add_adapter"
            raise ValueError(f"there is no adapter named {name!r:.200}; the engine has {names}")
        return adapter

    def add(self, name: str, source: AdapterSource) -> None:
        self._check_room_for(name)  # Ahead of any download.
        self.add_factors(name, read_adapter(source, self._checkpoint))

    def add_factors(self, name: str, factors: list[Factors]) -> None:
        on_text_model = [x for x in factors if not x.is_on_tower]
        changes_tower = any(x.is_on_tower and x.b.any() for x in factors)
        try:
            adapter = NamedAdapter(digest_of(factors), self._stacks(on_text_model), changes_tower)
        except ValueError as error:
            raise ValueError(f"adapter {name!r}: {error}") from error
        with self._lock:
            self._check_room_for(name)
            self._by_name[name] = adapter

    def remove(self, name: str) -> None:
        with self._lock:
            self.find(checks.text("name", name))
            del self._by_name[name]

    def check_takes_images(self, adapter: NamedAdapter) -> None:
        """Refuses images for an adapter that needs another vision tower than the engine's."""
        if adapter.changes_tower or self._model_adapts_tower:
            owner = "its adapter" if adapter.changes_tower else "the engine's own adapter"
            raise ValueError(
                f"it has an image, and {owner} changes the vision tower, which all requests share; "
                "give its adapter an engine of its own, as in Engine(adapter, vision=True)"
            )

    def check_model(self, model: object) -> None:
        """Refuses a module that lacks a linear map which its config describes."""
        if not self._rooms:
            return
        if not isinstance(model, Decoder):
            raise ValueError(
                f"max_adapters is set, but cbjax does not know the projections of a "
                f"{type(model).__name__}; select among its adapters with model_args"
            )
        if model.config.vision:
            self._model_adapts_tower = bool(nnx.state(model.visual, nnx.LoRAParam))
        for path, room in self._rooms.items():
            if linear_at(model, path).weight.shape != room.shape:
                raise ValueError(f"the model's {path} was edited; leave it out of adapter_targets")

    def _check_room_for(self, name: str) -> None:
        if not checks.text("name", name):
            raise ValueError("an adapter's name must not be empty")
        if self._checkpoint.replaced:
            raise ValueError(
                f"the engine's adapter replaced {self._checkpoint.replaced[0]}, which named "
                "adapters would share; build the engine from their base"
            )
        limit = self._config.max_adapters
        if name not in self._by_name and len(self._by_name) >= limit:
            remedy = "remove one, or build" if limit else "build"
            raise ValueError(
                f"there is no room for adapter {name!r}, since max_adapters is {limit}; "
                f"{remedy} the engine with a greater max_adapters"
            )

    def _stacks(self, factors: Iterable[Factors]) -> dict[str, Stack]:
        """Lays an adapter out as stacks of one, with zeros in the room that it leaves."""
        stacks = {}
        for path, room in self._rooms.items():
            stacks[path] = Stack._make(
                np.zeros(x.shape, x.dtype) for x in room.stack(1, self._dtype)
            )
        for x in factors:
            room = self._room_of(x)
            with np.errstate(over="ignore"):
                a = x.a.astype(self._dtype)
                b = (x.scale * x.b).astype(self._dtype)
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                raise ValueError(f"{x.name} has numbers that are not finite in {self._dtype}")
            _fill(stacks[x.path], room, x.key, a, b)
        return stacks

    def _room_of(self, factors: Factors) -> Room:
        room = self._rooms.get(factors.path)
        if room is None:
            raise ValueError(f"it adapts {factors.name}, which adapter_targets leaves out")
        if factors.rank > room.rank:
            limit = self._config.max_adapter_rank or DEFAULT_RANK
            raise ValueError(
                f"{factors.name} has rank {factors.rank}, and there is room for {room.rank}; "
                f"build the engine with a max_adapter_rank above {limit}"
            )
        return room


def read_adapter(source: AdapterSource, base: Checkpoint) -> list[Factors]:
    """Copies an adapter to the host, and refuses one that does not fit the base."""
    if isinstance(source, Decoder):
        return _of_module(source, abstract_decoder(base.config, "float32"))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "an adapter must be a PEFT folder, a Hub id, or a loaded model with adapters, "
            f"not {type(source).__name__}"
        )
    folder = PeftFolder.open(Files.find(source))
    base = folder.to_read_against(base)
    if replaced := replaced_tensors(folder, base):
        raise _replaces_weights(
            f"{folder.files.name} replaces {min(replaced)} of {base.name}",
            "; or if that is only peft's copy of a weight from update_weights, "
            "save the adapter with save_embedding_layers=False",
        )
    return folder.read(abstract_decoder(base.config, "float32"))


def with_room_for(config: EngineConfig, adapters: Mapping[str, list[Factors]]) -> EngineConfig:
    """Fills in the room that a config leaves unset, for an engine with only these adapters."""
    if not adapters:
        return config
    config = dataclasses.replace(config, max_adapters=config.max_adapters or len(adapters))
    factors = [x for adapter in adapters.values() for x in adapter if not x.is_on_tower]
    if not factors:
        return config
    rank = max(
        -(-x.rank // 2) if x.path.endswith("experts.gate_up_proj") else x.rank for x in factors
    )
    targets = sorted({".".join(x.path.split(".")[-2:]) for x in factors})
    return dataclasses.replace(
        config,
        max_adapter_rank=config.max_adapter_rank or rank,
        adapter_targets=config.adapter_targets or targets,
    )


def _of_module(model: Decoder, shapes: Decoder) -> list[Factors]:
    check_arrays(nnx.state(model, nnx.LoRAParam))
    if model.checkpoint and model.checkpoint.replaced:
        raise _replaces_weights(f"the model's adapter replaced {model.checkpoint.replaced[0]}")
    if shapes.config.vision and model.checkpoint and model.checkpoint.left_out:
        raise ValueError("the model lacks its adapter on the vision tower; load with vision=True")
    factors = factors_of(model)
    if not factors:
        raise ValueError("the model has no adapters; call add_lora")
    places_of(shapes, for_loaded_parts(shapes, factors))
    return factors


def _replaces_weights(cause: str, other_remedy: str = "") -> ValueError:
    return ValueError(
        f"{cause}, and named adapters share the engine's weights; "
        f"give it an engine of its own, as in Engine(adapter){other_remedy}"
    )


def _fill(stack: Stack, room: Room, key: str, a: np.ndarray, b: np.ndarray) -> None:
    """Writes one projection's adapter into its part of a stack of one."""
    stack_a, stack_b = map(np.asarray, stack)
    rank = a.shape[-2]
    if room.kind == Kind.EXPERTS:
        stack_a[:, :rank] = a
        stack_b[..., :rank] = b.reshape(*stack_b.shape[:-1], rank)
        return
    if room.kind == Kind.TABLE:
        stack_a[:, :rank] = b
        stack_b[:rank] = a
        return
    parts = dict(room.projections)
    start = list(parts).index(key) * room.rank
    stack_a[start : start + rank] = a
    outputs = room.shape[:-1]
    by_output = stack_b[start : start + rank].reshape(rank, *outputs)
    for ranges, piece in pieces(parts[key], b.T, outputs):
        by_output[:, *(slice(x.start, x.stop) for x in ranges)] = piece
