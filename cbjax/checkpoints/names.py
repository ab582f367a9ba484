"""Maps a decoder's weights, some of them fused, to the tensors of a Hugging Face checkpoint."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, Self

from cbjax.models.config import DecoderConfig


class Part(NamedTuple):
    """A slice of a weight along one axis; by default, all of it."""

    axis: int = 0
    start: int = 0
    stop: int | None = None

    @property
    def slices(self) -> tuple[slice, ...]:
        return *[slice(None)] * self.axis, slice(self.start, self.stop)

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        size = (self.stop or whole[self.axis]) - self.start
        return *whole[: self.axis], size, *whole[self.axis + 1 :]


@dataclasses.dataclass(frozen=True)
class Source:
    """A stored tensor, and the parts of a weight that it fills. Those of like layers are equal."""

    name: str = dataclasses.field(compare=False)
    shape: tuple[int, ...]
    parts: tuple[Part, ...] = (Part(),)
    transposed: bool = False

    def pieces(self, tensor: Any, weight: tuple[int, ...]) -> Iterator[tuple[Any, Any]]:
        """Each part's index into a weight of this shape, and its values."""
        rest = tensor.T if self.transposed else tensor
        for part in self.parts:
            rows = math.prod(part.shape(weight)) // math.prod(rest.shape[1:])
            yield part.slices, rest[:rows].reshape(part.shape(weight))
            rest = rest[rows:]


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

    def sources(self, weight: str, shape: tuple[int, ...]) -> list[Source]:
        """The tensors that make up the weight of this name in a `Decoder`."""
        *parents, module, leaf = path = weight.split(".")
        inputs = shape[-1:] if leaf == "weight" and len(shape) > 1 else ()
        tables = {"embed_tokens": self.embedding, "lm_head": self.head}
        storage = self.config.storage
        transposed = storage.transposed and path[0] == "layers"

        def source(stored_module: str, parts: list[Part]) -> Source:
            name = tables.get(module) or self.root + storage.name(*parents, stored_module, leaf)
            size = sum(math.prod(part.shape(shape)) for part in parts)
            stored = size // math.prod(inputs), *inputs
            return Source(name, stored[::-1] if transposed else stored, tuple(parts), transposed)

        return [source(*entry) for entry in self._parts(path).items()]

    def unexpected(self, unused: Iterable[str]) -> list[str]:
        """Leaves out other modalities, and tensors that checkpoints store to no purpose."""
        reusing = (i for i, layer in enumerate(self.config.layers) if layer.kv_from is not None)
        patterns = self.config.storage.idle, *(rf"\.{i}\.self_attn\.[kv]_" for i in reusing)
        idle = re.compile("|".join(patterns))
        return sorted(n for n in unused if n.startswith(self.root) and not idle.search(n))

    def _parts(self, path: list[str]) -> dict[str, list[Part]]:
        """The checkpoint's modules behind a weight, and the parts of it that each fills."""
        match path:
            case "layers", index, "self_attn", "qkv_proj", _:
                layer = self.config.layers[int(index)]
                group = layer.attention.group
                parts = [Part(1, 0, group), Part(1, group, group + 1), Part(1, group + 1)]
                if self.config.storage.stacked_qkv:
                    return {"qkv_proj": parts}
                return {name: [x] for name, x in zip(layer.projections, parts, strict=False)}
            case *_, "gate_up_proj", _:
                return {"gate_proj": [Part(0, 0, 1)], "up_proj": [Part(0, 1)]}
        return {path[-2]: [Part()]}
