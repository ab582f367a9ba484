"""Maps a decoder's weights, some of them fused, to the tensors of a Hugging Face checkpoint."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable
from typing import Any, Self

import numpy as np

from cbjax.models.config import DecoderConfig


@dataclasses.dataclass(frozen=True)
class Source:
    """A stored tensor, and the indices of the parts of a weight that it fills, in order."""

    name: str
    shape: tuple[int, ...]
    parts: list[Any]
    transposed: bool

    def fill(self, weight: np.ndarray, tensor: np.ndarray) -> None:
        rest = tensor.T if self.transposed else tensor
        for part in (weight[index] for index in self.parts):
            rows = part.size // rest[0].size
            part[...], rest = rest[:rows].reshape(part.shape), rest[rows:]


@dataclasses.dataclass(frozen=True)
class Names:
    config: DecoderConfig
    root: str
    embedding: str
    head: str

    @classmethod
    def find(cls, config: DecoderConfig, stored: Collection[str]) -> Self:
        roots = config.storage.roots
        root = next((r for r in roots if any(name.startswith(r) for name in stored)), roots[-1])
        embedding = root + config.storage.name("embed_tokens", "weight")
        head = ("language_model." if root.startswith("language_model.") else "") + "lm_head.weight"
        if config.tied_head and head in stored and embedding not in stored:
            embedding = head  # As in transformers, either name will do.
        return cls(config, root, embedding, head)

    def sources(self, path: tuple[Any, ...], shape: tuple[int, ...]) -> list[Source]:
        """The tensors that make up the weight at `path` in a `Decoder`."""
        *parents, module, leaf = map(str, path)
        inputs = shape[-1:] if leaf == "weight" and len(shape) > 1 else ()
        tables = {"embed_tokens": self.embedding, "lm_head": self.head}
        storage = self.config.storage
        transposed = storage.transposed and path[0] == "layers"

        def source(stored_module: str, parts: list[Any]) -> Source:
            name = tables.get(module) or self.root + storage.name(*parents, stored_module, leaf)
            size = sum(np.broadcast_to(0, shape)[part].size for part in parts)
            stored = size // math.prod(inputs), *inputs
            return Source(name, stored[::-1] if transposed else stored, parts, transposed)

        return [source(*entry) for entry in self._parts(path).items()]

    def unexpected(self, unused: Iterable[str]) -> list[str]:
        """Leaves out other modalities, and tensors that checkpoints store to no purpose."""
        reusing = (i for i, layer in enumerate(self.config.layers) if layer.kv_from is not None)
        patterns = self.config.storage.idle, *(rf"\.{i}\.self_attn\.[kv]_" for i in reusing)
        idle = re.compile("|".join(patterns))
        return sorted(n for n in unused if n.startswith(self.root) and not idle.search(n))

    def _parts(self, path: tuple[Any, ...]) -> dict[str, list[Any]]:
        """The checkpoint's modules behind a weight, and the parts of it that each fills."""
        match path:
            case "layers", index, "self_attn", "qkv_proj", _:
                layer = self.config.layers[index]
                group = layer.attention.group
                parts = [np.s_[:, :group], np.s_[:, group], np.s_[:, group + 1]]
                if self.config.storage.stacked_qkv:
                    return {"qkv_proj": parts}
                return {name: [x] for name, x in zip(layer.projections, parts, strict=False)}
            case *_, "gate_up_proj", _:
                return {"gate_proj": [0], "up_proj": [1]}
        return {str(path[-2]): [...]}
