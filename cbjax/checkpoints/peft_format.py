"""PEFT's format for LoRA adapters: adapter_config.json, and one safetensors file."""

import dataclasses
import json
import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from cbjax.checkpoints import hf_format
from cbjax.checkpoints.adapters import Projection, on_host, projections
from cbjax.checkpoints.checkpoint import Checkpoint, check_is_no_adapter
from cbjax.checkpoints.checksums import base_checksums
from cbjax.checkpoints.files import ADAPTER, ADAPTER_WEIGHTS, FORMAT_FILE, Files
from cbjax.checkpoints.names import Names
from cbjax.checkpoints.tensors import Unwrapped
from cbjax.models.decoder import Decoder
from cbjax.models.families import MULTIMODAL
from cbjax.utils import checks

PREFIX = "base_model.model."
HALVES = ".lora_A.weight", ".lora_B.weight"
# With any of these, an adapter is more than a product that is added to a weight.
UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
)
# Other ways to start, such as PiSSA, change the base's weights too.
PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"


class StoredAdapter(NamedTuple):
    """The adapter that a PEFT folder has for one projection."""

    projection: Projection
    a: np.ndarray
    b: np.ndarray
    alpha: float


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
        refused += ["bias"] * (settings.get("bias", "none") != "none")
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

    def read(self, model: Decoder) -> list[StoredAdapter]:
        """Refuses what does not fit this model, of which only the shapes matter."""
        stored = Unwrapped(hf_format.Safetensors(self.files, ADAPTER_WEIGHTS))
        arrays = zip(stored.headers, stored.read(list(stored.headers)), strict=True)
        tensors = {name.removeprefix(PREFIX): array for name, array in arrays}
        names, found = Names.find(model.config, tensors), []
        for x in projections(model, names):
            a, b = (tensors.pop(x.name + half, None) for half in HALVES)
            if a is None and b is None:
                continue
            shapes = [getattr(half, "shape", None) for half in (a, b)]
            rank = len(a) if a is not None and a.ndim else 0
            if (
                a is None
                or b is None
                or not rank
                or shapes != [(rank, x.inputs), (x.outputs, rank)]
            ):
                raise self._misfit(f"{x.name} is {x.outputs} by {x.inputs}, and it has {shapes}")
            found.append(StoredAdapter(x, a, b, self._alpha(x.name, rank)))
        # What lies outside a multimodal model's decoder is another modality's.
        is_nested = "language_model" in names.root
        for name, tensor in tensors.items():
            if not is_nested or name.startswith((names.root, names.head.removesuffix("weight"))):
                self._check_copy_of_base(model, names, name, tensor)
        if not found:
            raise self._misfit("it adapts none of the model's projections")
        return found

    def _alpha(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        own = (x for pattern, x in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        check = checks.real("a finite number", math.isfinite)
        alpha = check(
            f"{self.files.name}: lora_alpha", next(own, self.settings.get("lora_alpha", 8))
        )
        return alpha * math.sqrt(rank) if self.settings.get("use_rslora") else alpha

    def _check_copy_of_base(self, model: Decoder, names: Names, name: str, tensor: Any) -> None:
        """Beside an adapter on the head, PEFT saves the embedding and the head as they are."""
        if ".lora_" in name:
            raise self._misfit(f"the model has no projection for {name}")
        base = model.checkpoint.tensors
        own = Names.find(model.config, base.headers)
        head = own.embedding if model.config.tied_head else own.head
        source = {names.embedding: own.embedding, names.head: head}.get(
            name.replace(".base_layer", "")
        )
        if source is None or not np.array_equal(
            next(base.read([source])).astype(tensor.dtype), tensor
        ):
            raise ValueError(
                f"{self.files.name} replaces {name}, and only adapters load; "
                "merge it with peft, and load the result"
            )

    def _misfit(self, cause: str) -> ValueError:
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
    has_other_config = dataclasses.replace(source.config, draft_layer=None) != as_stored
    if changed:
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
    adapters = {x.name: x.adapter for x in projections(model, names) if x.adapter}
    tensors = {
        PREFIX + name + half: cast(name, on_host(weight[...]))
        for name, adapter in adapters.items()
        for half, weight in zip(HALVES, (adapter.a, adapter.b), strict=True)
    }
    hf_format.save_file(folder / ADAPTER_WEIGHTS, tensors)
    [((rank, alpha), _)] = Counter((x.rank, x.alpha) for x in adapters.values()).most_common(1)
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": files.name if files.on_hub else str(files.folder),
        "revision": files.folder.name if files.on_hub else None,  # A snapshot's name is its commit.
        "target_modules": list(adapters),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: x.rank for name, x in adapters.items() if x.rank != rank},
        "alpha_pattern": {name: x.alpha for name, x in adapters.items() if x.alpha != alpha},
        "fan_in_fan_out": storage.transposed,
    }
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
