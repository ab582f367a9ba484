"""PEFT's format for LoRA adapters: adapter_config.json, and one safetensors file."""

import dataclasses
import functools
import json
import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from cbjax.checkpoints import hf_format, peft_experts
from cbjax.checkpoints.adapters import Factors, Kind, Projection, factors_of, places_of, projections
from cbjax.checkpoints.checkpoint import Checkpoint, check_is_no_adapter
from cbjax.checkpoints.checksums import base_checksums
from cbjax.checkpoints.files import ADAPTER, ADAPTER_WEIGHTS, FORMAT_FILE, Files
from cbjax.checkpoints.names import SCORE, TOWER_ROOT, TOWER_ROOTS, Names
from cbjax.checkpoints.tensors import Unwrapped
from cbjax.checkpoints.vision_settings import takes_images
from cbjax.models.config import DecoderConfig
from cbjax.models.decoder import Decoder
from cbjax.models.families import MULTIMODAL
from cbjax.utils import checks

PREFIX = "base_model.model."
HALVES = ".lora_A.weight", ".lora_B.weight"
TABLE_HALVES = ".lora_embedding_A", ".lora_embedding_B"
LORA = re.compile(r"\.lora_.*")  # The end of an adapter's tensor's name.
PATCH_EMBEDDING = f"{TOWER_ROOT}patch_embed.proj"  # To PEFT, a convolution.
# With any of these, an adapter is more than a product that is added to a weight.
UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "velora_config",
    "monteclora_config",
    "layer_replication",
)
# Other ways to start, such as PiSSA, change the base's weights too.
PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"


@dataclasses.dataclass(frozen=True)
class PeftFolder:
    """A PEFT folder whose `settings`, those of its adapter_config.json, have been checked."""

    files: Files
    settings: dict[str, Any]

    @classmethod
    def open(cls, files: Files) -> Self:
        with files.one_version():
            settings = files.read_json(ADAPTER)
        if settings is None:
            raise FileNotFoundError(f"{files.name} has no {ADAPTER}, so it is no PEFT adapter")
        if (kind := settings.get("peft_type")) != "LORA":
            raise ValueError(f"{files.name} is a PEFT adapter of type {kind!r}; only LORA loads")
        refused = [name for name in UNSUPPORTED if settings.get(name)]
        refused += ["init_lora_weights"] * (
            settings.get("init_lora_weights", True) not in PLAIN_STARTS
        )
        if refused:
            raise ValueError(
                f"{files.name} sets {refused[0]} to {settings[refused[0]]!r}, which is not "
                "supported; merge it with peft, and load the result"
            )
        return cls(files, settings)

    def base(self) -> Files:
        """Finds its base. As in transformers, a local folder's own weights come first."""
        weights = FORMAT_FILE, hf_format.weights_file(self.files)
        is_whole_model = self.files.has("config.json") and any(map(self.files.has, weights))
        if is_whole_model and not self.files.on_hub:
            return self.files
        advice = "give the base, as in load_model(BASE, adapter=...)"
        if (
            not isinstance(source := self.settings.get("base_model_name_or_path"), str)
            or not source
        ):
            raise ValueError(f"{self.files.name} is a PEFT adapter that names no base; {advice}")
        try:
            revision = None if Path(source).is_dir() else self.settings.get("revision")
            files = Files.find(source, revision)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"the base of {self.files.name}: {error}; or {advice}"
            ) from error
        check_is_no_adapter(files)
        return files

    @functools.cached_property
    def tensors(self) -> dict[str, np.ndarray]:
        stored = Unwrapped(hf_format.Safetensors(self.files, ADAPTER_WEIGHTS))
        arrays = zip(stored.headers, stored.read(list(stored.headers)), strict=True)
        return {name.removeprefix(PREFIX): array for name, array in arrays}

    def names(self, config: DecoderConfig) -> Names:
        """Returns the names that the folder has for a decoder's weights."""
        weights = {LORA.sub(".weight", name) for name in self.tensors}
        # A tied head's adapter says nothing of the embedding's name.
        return Names.find(dataclasses.replace(config, tied_head=False), weights)

    def of_decoder(self, names: Names) -> dict[str, np.ndarray]:
        """Returns the tensors, less those of any modality that the decoder lacks."""
        if "language_model" not in names.root:
            return self.tensors
        roots = [names.root, names.head.removesuffix("weight"), SCORE.removesuffix("weight")]
        if names.config.vision:
            roots += TOWER_ROOTS
        return {name: x for name, x in self.tensors.items() if name.startswith(tuple(roots))}

    def left_out(self, config: DecoderConfig) -> tuple[str, ...]:
        """Names the tensors with which the folder may change a modality that the decoder lacks."""
        taken = self.of_decoder(self.names(config))
        others = {name: x for name, x in self.tensors.items() if name not in taken}
        # Training on text alone leaves another modality's `lora_B` at zero.
        return tuple(name for name, x in others.items() if x.any() and not name.endswith(HALVES[0]))

    def to_read_against(self, base: Checkpoint) -> Checkpoint:
        """Returns the base, with its vision tower if the folder has tensors for that."""
        has_tower = any(name.startswith(TOWER_ROOTS) for name in self.tensors)
        return base.with_vision() if has_tower and takes_images(base.settings) else base

    def read(self, model: Decoder) -> list[Factors]:
        """Reads the adapters, and refuses any that does not fit the shapes of this model."""
        names = self.names(model.config)
        unread = {name: x for name, x in self.of_decoder(names).items() if LORA.search(name)}
        read_linear = functools.partial(self._read_linear, unread)
        is_interleaved = model.config.storage.interleaved_experts
        found = []
        for projection in projections(model, names):
            if projection.kind != Kind.EXPERTS:
                factors = read_linear(projection)
            elif projection.layers:
                factors = peft_experts.from_each_expert(projection, read_linear)
            else:
                factors = self._read_fused(unread, projection, is_interleaved)
            if factors:
                found.append(factors)
        if unread:
            name = min(unread)
            raise self.misfit(f"the model has no projection for {name}, of {unread[name].shape}")
        if not found:
            raise self.misfit("it adapts none of the model's projections")
        return found

    def _read_linear(self, unread: dict[str, np.ndarray], projection: Projection) -> Factors | None:
        """Takes the adapter of a linear layer or a table out of the `unread` tensors."""
        name = projection.name
        is_table = projection.kind == Kind.TABLE
        a, b = (unread.pop(name + half, None) for half in (TABLE_HALVES if is_table else HALVES))
        if a is None and b is None:
            return None
        outputs, inputs = projection.matrix_shape
        shapes = [getattr(half, "shape", None) for half in (a, b)]
        if a is not None and b is not None and projection.path == PATCH_EMBEDDING:
            a = a.reshape(len(a), -1)
            b = b.reshape(len(b), -1)
        if a is not None and b is not None and a.ndim == 2:
            if is_table:
                a, b = b.T, a.T
            rank = len(a)
            if rank and (a.shape, b.shape) == ((rank, inputs), (outputs, rank)):
                return projection.factors(a, b, self._alpha(name, rank))
        raise self.misfit(f"{name} is {outputs} by {inputs}, and it has {shapes}")

    def _read_fused(
        self, unread: dict[str, np.ndarray], projection: Projection, is_interleaved: bool
    ) -> Factors | None:
        """Takes an adapter of fused experts. Only its shapes say which projection it is for."""
        for has_both in True, False:
            names = [peft_experts.fused_module(projection, has_both) + half for half in HALVES]
            shapes = [unread[name].shape if name in unread else () for name in names]
            if peft_experts.is_stored_as(projection, *shapes):
                a, b = map(unread.pop, names)
                a, b = peft_experts.from_fused(projection, a, b, is_interleaved)
                return projection.factors(a, b, self._alpha(projection.name, a.shape[1]))
        return None

    def _alpha(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        # A router's adapter is on a parameter, whose name the patterns may spell out.
        matching = (
            alpha
            for pattern, alpha in patterns.items()
            for name in (module, f"{module}.weight")
            if re.fullmatch(rf"(.*\.)?({pattern})", name)
        )
        check = checks.real("a finite number", math.isfinite)
        alpha = check(
            f"{self.files.name}: lora_alpha", next(matching, self.settings.get("lora_alpha", 8))
        )
        return alpha * math.sqrt(rank) if self.settings.get("use_rslora") else alpha

    def misfit(self, cause: str) -> ValueError:
        base = self.settings.get("base_model_name_or_path")
        return ValueError(
            f"{self.files.name} does not fit this model: {cause}; its base is {base!r}"
        )


def check_base_is_stored(model: Decoder) -> None:
    """Refuses a model whose adapters, on the base that they would name, would be another model."""
    source: Checkpoint = model.checkpoint
    files = source.files
    assert files is not None and source.checksums is not None
    checksums = base_checksums(model)
    changed = [name for name, value in checksums.items() if value != source.checksums.get(name)]
    as_stored = Checkpoint.describe(json.loads(source.companions["config.json"]), None).config
    has_other_config = (
        dataclasses.replace(source.config, draft_layer=None, vision=None) != as_stored
    )
    if source.replaced:
        cause = f"the adapter that it was loaded with replaced {source.replaced[0]}"
    elif changed:
        cause = f"{changed[0]} has changed since the load, as by training or merge_lora"
    elif has_other_config:
        cause = "config_overrides or max_model_len changed the model"
    elif files.has(ADAPTER):
        cause = "that folder has an adapter of its own"
    elif files.folder.exists() and not files.has_same_weights:
        cause = "that folder has been overwritten"
    else:
        return
    raise ValueError(
        f"{source.name} is not the base of these adapters: {cause}; "
        "save the whole model with format='hf'"
    )


def write(folder: Path, model: Decoder, cast: Callable[[str, np.ndarray], np.ndarray]) -> None:
    """Writes the adapters of a loaded model, under the names of transformers' modules."""
    checkpoint: Checkpoint = model.checkpoint
    files, storage = checkpoint.files, model.config.storage
    assert files is not None
    is_plain = "model." in storage.roots and checkpoint.settings.model_type not in MULTIMODAL
    names = Names.find(model.config, ["model." if is_plain else storage.roots[0]])
    adapters = factors_of(model, names)
    places = places_of(model, adapters)
    adapted = Counter(x.path.rpartition(".")[0] for x in places if x.kind == Kind.EXPERTS)
    tensors: dict[str, np.ndarray] = {}
    modules: dict[str, Factors] = {}
    parameters: dict[str, Factors] = {}  # Weights that transformers has in no linear layer.
    for place, factors in zip(places, adapters, strict=True):
        name = factors.name
        stored_names = [name + half for half in HALVES]
        arrays = factors.a, factors.b
        if place.kind == Kind.EXPERTS:
            has_both = adapted[place.path.rpartition(".")[0]] == 2
            module = peft_experts.fused_module(place._replace(name=name), has_both)
            stored_names = [module + half for half in HALVES]
            arrays = peft_experts.to_fused(factors, storage.interleaved_experts)
            parameters[name] = factors
        elif place.key == "gate":
            parameters[f"{name}.weight"] = factors
        else:
            modules[name] = factors
        if place.kind == Kind.TABLE:
            stored_names = [name + half for half in TABLE_HALVES]
            arrays = factors.b.T, factors.a.T
        if place.path == PATCH_EMBEDDING:
            (kernel,) = names.sources(f"{PATCH_EMBEDDING}.weight", place.matrix_shape)
            arrays = factors.a.reshape(-1, *kernel.shape[1:]), factors.b[..., None, None, None]
        tensors |= {PREFIX + x: cast(name, y) for x, y in zip(stored_names, arrays, strict=True)}
    hf_format.save_file(folder / ADAPTER_WEIGHTS, tensors)

    targets = modules | parameters
    [((rank, alpha), _)] = Counter((x.rank, x.alpha) for x in adapters).most_common(1)
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": files.name if files.on_hub else str(files.folder),
        "revision": files.folder.name if files.on_hub else None,  # A snapshot's name is its commit.
        "target_modules": list(modules),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: x.rank for name, x in targets.items() if x.rank != rank},
        "alpha_pattern": {name: x.alpha for name, x in targets.items() if x.alpha != alpha},
        "fan_in_fan_out": storage.transposed,
    }
    if parameters:
        settings["target_parameters"] = list(parameters)
    if checkpoint.settings.model_type in MULTIMODAL:
        # For CAUSAL_LM, peft may build the text model alone, whose modules have other names.
        base_class = type(checkpoint.settings).__name__.replace(
            "Config", "ForConditionalGeneration"
        )
        settings["task_type"] = None
        settings["auto_mapping"] = {
            "base_model_class": base_class,
            "parent_library": "transformers",
        }
    (folder / ADAPTER).write_text(json.dumps(settings, indent=2) + "\n")
