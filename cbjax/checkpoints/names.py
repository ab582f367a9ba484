"""Maps a decoder's weights, some of them fused, to the tensors of a Hugging Face checkpoint."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Self

from cbjax.checkpoints.sources import Part, StoredTensor, part_shape, side_by_side
from cbjax.models.config import DecoderConfig
from cbjax.models.recurrent import projected_widths

Shape = tuple[int, ...]
Spelling = dict[str, str]

HALVES = "gate_proj", "up_proj"
DRAFT_ROOT = "mtp."
TOWER_ROOT = "visual."  # In a decoder.
TOWER_ROOTS = TOWER_ROOT, f"model.{TOWER_ROOT}"  # In a checkpoint.
# The root of another modality, such as visual., embed_audio. or multi_modal_projector.
OTHER_MODALITY = re.compile(r"(model\.)?\w*(visual|vision|audio|modal)\w*\.")
SCORE = "score.weight"  # A classifier's head, both in a checkpoint and in a decoder.
# A bare backbone's tensors lack the "model." that a class with a head puts ahead of them.
BARE_NAME = re.compile(r"((?:language_model\.)?)(?:embed_tokens|layers|norm)\.")


@dataclasses.dataclass(frozen=True)
class Names:
    """The names that one checkpoint has for a decoder's weights.

    `stored` has its tensors' names. To read or write tensors, it has to map those to their headers.
    """

    config: DecoderConfig
    stored: Collection[str]
    root: str
    embedding: str
    head: str

    @classmethod
    def find(cls, config: DecoderConfig, stored: Collection[str]) -> Self:
        root = _root_of(stored, config.storage.roots)
        embedding = root + _spelled(config.storage.spellings[0], "embed_tokens", "weight")
        head = ("language_model." if root.startswith("language_model.") else "") + "lm_head.weight"
        if config.tied_head and head in stored and embedding not in stored:
            embedding = head  # As in transformers, either name will do.
        return cls(config, stored, root, embedding, head)

    def sources(self, weight: str, shape: Shape) -> list[StoredTensor]:
        """The tensors that make up the weight of this name in a `Decoder`.

        Of the ways to store it, this is the first of which there is any trace.
        """
        if weight.startswith(DRAFT_ROOT) and self.config.draft_layer:
            own = dataclasses.replace(self.config, layers=(self.config.draft_layer,))
            names = dataclasses.replace(self, config=own, root=DRAFT_ROOT)
            return names.sources(weight.removeprefix(DRAFT_ROOT), shape)
        if weight.startswith(TOWER_ROOT):
            return [self._tower_tensor(weight, shape)]
        path = weight.split(".")
        for way in self._ways(path, shape):
            if any(x.name in self.stored for x in way):
                return way
        return next(self._ways(path, shape))

    def aliases(self, module: str) -> list[str]:
        """A module's names in any checkpoint. For fused experts, also those of the first alone."""
        *parents, last = path = module.split(".")
        paths = [path]
        if "experts" in parents:
            paths.append([*parents, "0", HALVES[0] if last == "gate_up_proj" else last])
        return [_spelled(spelling, *x) for spelling in self.config.storage.spellings for x in paths]

    def unexpected(self, unused: Iterable[str]) -> list[str]:
        """Leaves out other modalities, and tensors that checkpoints store to no purpose."""
        reusing = (i for i, layer in enumerate(self.config.layers) if layer.kv_from is not None)
        patterns = self.config.storage.idle, *(rf"\.{i}\.self_attn\.[kv]_" for i in reusing)
        idle = re.compile("|".join(patterns))
        return sorted(n for n in unused if n.startswith(self.root) and not idle.search(n))

    def beside_decoder(self, unused: Iterable[str]) -> list[str]:
        """Finds those of a head that transformers' class lacks, such as a custom reward head."""
        known = self.root, self.head, DRAFT_ROOT
        return sorted(x for x in unused if not (x.startswith(known) or OTHER_MODALITY.match(x)))

    def _tower_tensor(self, weight: str, shape: Shape) -> StoredTensor:
        tower = self.config.vision
        if tower and weight.endswith("patch_embed.proj.weight"):  # A convolution's kernel.
            shape = shape[0], 3, tower.frames, tower.patch_size, tower.patch_size
        return StoredTensor(weight if weight in self.stored else f"model.{weight}", shape)

    def _is_transposed(self, name: str, shape: Shape) -> bool:
        """Says whether fused experts are stored in another shape, in a family that allows it."""
        header = self.stored.get(name) if isinstance(self.stored, Mapping) else None
        return bool(self.config.storage.may_transpose_experts and header and header.shape != shape)

    def _ways(self, path: list[str], shape: Shape) -> Iterator[list[StoredTensor]]:
        for spelling in self.config.storage.spellings:
            if "experts" in path:
                yield [self._all_experts(spelling, path, shape)]
            yield [
                self._source(spelling, path, shape, *x) for x in self._parts(path, shape).items()
            ]

    def _source(
        self, spelling: Spelling, path: list[str], shape: Shape, module: str, parts: list[Part]
    ) -> StoredTensor:
        *parents, ours, leaf = path
        tables = {"embed_tokens": self.embedding, "lm_head": self.head, "score": SCORE}
        name = tables.get(ours) or self.root + _spelled(
            spelling, *parents, *module.split("."), leaf
        )
        inputs = shape[-1:] if leaf == "weight" and len(shape) > 1 else ()
        inputs = (1, *inputs) if ours == "conv1d" else inputs
        size = sum(math.prod(part_shape(part, shape)) for part in parts)
        stored = size // math.prod(inputs), *inputs
        if self.config.storage.transposed and path[0] == "layers" and inputs:
            return StoredTensor(name, stored[::-1], tuple(parts), view=stored[::-1], axes=(1, 0))
        return StoredTensor(name, stored, tuple(parts))

    def _all_experts(self, spelling: Spelling, path: list[str], shape: Shape) -> StoredTensor:
        """One tensor for them all, with the gate's outputs and the up projection's on one axis."""
        is_bias = path[-1] == "bias"
        name = self.root + _spelled(spelling, *path[:-1]) + "_bias" * is_bias
        outputs, inputs = (shape[1:], ()) if is_bias else (shape[1:-1], shape[-1:])
        if not self.config.storage.interleaved_experts:
            usual = shape[0], math.prod(outputs), *inputs
            if not self._is_transposed(name, usual):
                return StoredTensor(name, usual)
            stored = shape[0], *inputs, math.prod(outputs)
            axes = 0, *range(2, len(shape)), 1
            return StoredTensor(name, stored, view=(shape[0], *inputs, *outputs), axes=axes)
        stored, axes = (shape[0], *inputs, math.prod(outputs)), (0, *range(len(shape) - 1, 0, -1))
        return StoredTensor(name, stored, view=tuple(shape[axis] for axis in axes), axes=axes)

    def _parts(self, path: list[str], shape: Shape) -> dict[str, list[Part]]:
        """The checkpoint's modules behind a weight, and the parts of it that each fills."""
        match path:
            case "layers", index, "self_attn", "qkv_proj", _:
                projections = self.config.layers[int(index)].projections
                others = len(projections) - 1
                parts = side_by_side(shape[0], [shape[1] - others, *[1] * others])
                if self.config.storage.stacked_qkv:
                    return {"qkv_proj": parts}
                return {name: [x] for name, x in zip(projections, parts, strict=True)}
            case "layers", index, "linear_attn", "in_proj" | "conv1d" as module, _:
                spec = self.config.recurrences[int(index)]
                qkv = spec.key_dim, spec.key_dim, spec.group * spec.value_dim
                if module == "conv1d":
                    return {module: side_by_side(shape[0], qkv)}
                widths = projected_widths(spec)
                if self.config.storage.in_proj_by_head:
                    qkvz, ba = side_by_side(shape[0], [shape[1] - 2 * spec.group, 2 * spec.group])
                    return {"in_proj_qkvz": [qkvz], "in_proj_ba": [ba]}
                own = zip(widths, side_by_side(shape[0], widths.values()), strict=True)
                return {name: [x] for name, x in own} | {"in_proj_qkv": side_by_side(shape[0], qkv)}
            case *_, "experts", "gate_up_proj", _:
                return {
                    f"{expert}.{name}": [(range(expert, expert + 1), range(half, half + 1))]
                    for expert in range(shape[0])
                    for half, name in enumerate(HALVES)
                }
            case *_, "experts", "down_proj", _:
                return {f"{n}.down_proj": [(range(n, n + 1),)] for n in range(shape[0])}
            case *_, "gate_up_proj", _ if not self.config.storage.stacked_gate_up:
                return {name: [(range(half, half + 1),)] for half, name in enumerate(HALVES)}
        return {path[-2]: [()]}


def _root_of(stored: Collection[str], roots: tuple[str, ...]) -> str:
    """Returns what the names of the decoder's tensors start with."""
    for root in roots:
        if any(name.startswith(root) for name in stored):
            return root
    bare = next(filter(None, map(BARE_NAME.match, stored)), None)
    return bare[1] if bare else roots[-1]


def _spelled(spelling: Spelling, *modules: str) -> str:
    return ".".join(spelling.get(module, module) for module in modules)
