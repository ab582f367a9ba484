"""What a checkpoint says about its model, short of the weights."""

import copy
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from huggingface_hub.errors import StrictDataclassError

from cbjax.checkpoints.adapters import Factors
from cbjax.checkpoints.checksums import Checksums
from cbjax.checkpoints.files import (
    ADAPTER,
    COMPANIONS,
    EXTRAS,
    VOCABULARY_FILES,
    Files,
    with_files_of_adapter,
)
from cbjax.checkpoints.generation_config import fields_in_config, read_defaults
from cbjax.checkpoints.heads import with_head
from cbjax.checkpoints.hf_format import Safetensors
from cbjax.checkpoints.kv_scales import read_kv_scales
from cbjax.checkpoints.names import DRAFT_ROOT, TOWER_ROOTS
from cbjax.checkpoints.orbax_format import OrbaxTensors
from cbjax.checkpoints.packed_tensors import PackedTensors
from cbjax.checkpoints.quantized import Quantization, declared_in_config, declared_in_files
from cbjax.checkpoints.tensors import Tensors, Unwrapped
from cbjax.checkpoints.tokenizer_files import load_tokenizer, tokenizer_in
from cbjax.checkpoints.vision_settings import read_vision_config, takes_images
from cbjax.models.config import FULL, SLIDING, DecoderConfig
from cbjax.models.families import ALIASES, MULTIMODAL, check_model_type, decoder_config
from cbjax.sampling import CheckpointDefaults
from cbjax.text.tokenizer import Tokenizer
from cbjax.utils import checks
from cbjax.utils.transformers_import import import_transformers

TIED = "tie_word_embeddings"
# These say which numbers of a head rotate, so a new kind of RoPE leaves them as they are.
ROPE_LAYOUT = "partial_rotary_factor", "mrope_section", "mrope_interleaved"
OF_WHOLE_MODEL = "architectures", "id2label", "label2id"  # And not only of its text model.


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's config and generation settings, with its tokenizer and tensors on demand.

    Attributes:
        settings: transformers' config. A model built in memory has neither this nor `files`.
        overrides: The `config_overrides` that it was opened with.
        adapter_files: An adapter's folder, if that has a tokenizer, a template or a processor.
        has_long_factors: Whether `config` has the rotary factors of a `longrope` for long texts.
        checksums: Of a module's base weights, as `load_model` gave them.
        unused_tensors: Those that such a module has no weight for, such as a vision tower's.
        adapters: Those of a PEFT folder, for a model that is yet to be loaded.
        replaced: The tensors that such a folder has in place of the base's.
        left_out: Its tensors that change a modality which `config` lacks.
    """

    config: DecoderConfig
    files: Files | None = None
    settings: Any = None
    eos_ids: tuple[int, ...] = ()
    defaults: CheckpointDefaults = dataclasses.field(default_factory=CheckpointDefaults)
    quantization: Quantization | None = None
    adapter_files: Files | None = None
    overrides: Mapping[str, Any] | None = None
    has_long_factors: bool = False
    checksums: Checksums | None = dataclasses.field(default=None, repr=False)
    unused_tensors: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    adapters: Sequence[Factors] = dataclasses.field(default=(), repr=False)
    replaced: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.files.name if self.files else "a model built in memory"

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        files = self.files
        if files is None:
            return None
        if self.adapter_files:
            has_vocabulary = any(map(self.adapter_files.has, VOCABULARY_FILES))
            owner = self.adapter_files if has_vocabulary else files
            return tokenizer_in(self.companions, owner.name, self.settings)
        if not (files.folder.is_dir() and files.is_unchanged):  # `load_model` kept a copy.
            return tokenizer_in(self.companions, files.name, self.settings)
        with files.one_version():
            return load_tokenizer(files, self.settings)

    @functools.cached_property
    def companions(self) -> dict[str, bytes]:
        """The contents of the files that go with the weights, by their names in the folder."""
        assert self.files is not None
        if self.adapter_files:
            return with_files_of_adapter(self.files, self.adapter_files)
        return self.files.read([*COMPANIONS, *EXTRAS])

    @functools.cached_property
    def tensors(self) -> Tensors:
        """For a Hub model, this is what downloads the weights."""
        assert self.files is not None
        return Unwrapped((OrbaxTensors if self.files.is_converted() else Safetensors)(self.files))

    @functools.cached_property
    def kv_scales(self) -> dict[str, np.ndarray]:
        return read_kv_scales(self.tensors) if self.files else {}

    def packed(self, tensors: Tensors | None = None) -> PackedTensors:
        """Its tensors, or others in its format, with each quantized one as a packed weight."""
        blocks = self.quantization.blocks if self.quantization else ()
        return PackedTensors(tensors or self.tensors, blocks)

    def changed(self, **fields: Any) -> Self:
        """Returns a copy with other fields. It keeps what has been read: the files may be gone."""
        other = copy.copy(self)
        vars(other).update(fields)
        return other

    def for_length(self, max_model_len: int | None) -> Self:
        config = self.config.for_length(max_model_len)
        return self if config is self.config else self.changed(config=config, has_long_factors=True)

    def with_draft_layer(self) -> Self:
        """With the layer for multi-token prediction in its config, if its tensors have one."""
        config = self.config.with_draft_layer()
        if self.files and DRAFT_ROOT + "fc.weight" not in self.tensors.headers:
            raise ValueError(
                f"{self.name} has no draft layer, which would be its tensors {DRAFT_ROOT}*; "
                "use speculation='ngram'"
            )
        return self.changed(config=config)

    def with_vision(self) -> Self:
        """With the vision tower in its config."""
        if self.config.vision:
            return self
        if not takes_images(self.settings):
            raise ValueError(f"vision is for Qwen3.5 and Qwen3-VL, and {self.name} is neither")
        try:
            tower = read_vision_config(self.settings, self.companions if self.files else {})
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{self.name}: its settings for images: {error}") from error
        config = dataclasses.replace(self.config, vision=tower)
        left_out = tuple(name for name in self.left_out if not name.startswith(TOWER_ROOTS))
        return self.changed(config=config, left_out=left_out)

    @classmethod
    def describe(cls, fields: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> Self:
        """A model with no files, from the fields of a config.json."""
        try:
            settings, quantization = _read_settings(copy.deepcopy(dict(fields)), overrides or {})
            config = with_head(decoder_config(settings), settings)
            return cls(config, settings=settings, quantization=quantization)
        except (ValueError, TypeError, KeyError, StrictDataclassError) as error:
            raise ValueError(" ".join(str(error).split())) from error

    @classmethod
    def open(
        cls,
        source: str | os.PathLike[str],
        revision: str | None = None,
        config_overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        files = Files.find(source, revision)
        check_is_no_adapter(files)
        return cls.of_files(files, config_overrides)

    @classmethod
    def of_files(cls, files: Files, config_overrides: Mapping[str, Any] | None = None) -> Self:
        with files.one_version():
            return cls._read(files, config_overrides)

    @classmethod
    def _read(cls, files: Files, config_overrides: Mapping[str, Any] | None) -> Self:
        files.is_converted()  # A later format may not mean the same by its other files.
        stored = files.read_json("config.json")
        if stored is None:
            raise FileNotFoundError(
                f"{files.name} has no config.json; give a Hugging Face or converted checkpoint "
                "(GGUF is not supported)"
            )
        try:
            described = cls.describe(stored, config_overrides)
        except ValueError as error:
            raise ValueError(f"{files.name}: config.json: {error}") from error

        quantization = declared_in_files(files, described.quantization)
        settings = described.settings
        generation = files.read_json("generation_config.json")
        origin = "config.json" if generation is None else "generation_config.json"
        sources = generation or {}, settings.to_dict(), settings.get_text_config().to_dict()
        eos = next((x["eos_token_id"] for x in sources if x.get("eos_token_id") is not None), ())
        if generation is None:
            generation = fields_in_config(stored)
        try:
            eos_ids = checks.several(checks.integer(0))("eos_token_id", eos)
            defaults = read_defaults(generation, described.config.vocab_size)
        except ValueError as error:
            raise ValueError(f"{files.name}: {origin}: {error}") from error
        return described.changed(
            files=files,
            eos_ids=eos_ids,
            defaults=dataclasses.replace(defaults, origin=origin),
            quantization=quantization,
            overrides=config_overrides,
        )


def check_is_no_adapter(files: Files) -> None:
    if files.has(ADAPTER):
        raise ValueError(
            f"{files.name} has {ADAPTER}, so it is a PEFT adapter; "
            "load it with cbjax.load_model, and use that, or merge it with cbjax.save_model"
        )


def _read_settings(
    stored: dict[str, Any], overrides: Mapping[str, Any]
) -> tuple[Any, Quantization | None]:
    """transformers' config object, which fills in defaults and unifies the spellings of RoPE."""
    stored["model_type"] = _model_type(stored)
    kind = overrides.get("model_type", stored.get("model_type"))
    check_model_type(kind)
    auto_config = import_transformers().AutoConfig
    known = auto_config.for_model(kind).get_text_config().to_dict()
    if kind in MULTIMODAL:
        text = _overridden(stored.get("text_config") or {}, overrides, known)
        fields: dict[str, Any] = stored | {"text_config": text}
    else:
        fields = _overridden(stored, overrides, known)

    fields |= {name: overrides[name] for name in OF_WHOLE_MODEL if name in overrides}
    quantization = declared_in_config(fields)
    if fields.get("text_config") and kind not in MULTIMODAL:
        raise ValueError(f"it has a text_config, but {kind!r} is the model_type of a text model")
    settings = auto_config.for_model(**fields)
    if not all(getattr(x, "is_causal", True) for x in (settings, settings.get_text_config())):
        raise ValueError("is_causal is false, so this model does not generate text")
    if TIED in overrides or TIED not in stored:  # The outer default may not suit the text model.
        setattr(
            settings,
            TIED,
            getattr(settings.get_text_config(), TIED, getattr(settings, TIED, False)),
        )
    return settings, quantization


def _model_type(stored: Mapping[str, Any]) -> Any:
    """Some tools give a multimodal model its text model's type. Its class still names the whole."""
    kind, classes = stored.get("model_type"), str(stored.get("architectures")).lower()
    if not stored.get("text_config") or kind in MULTIMODAL:
        return ALIASES.get(str(kind), kind)
    return next((x for x in MULTIMODAL if f"'{x}forconditionalgeneration'" in classes), kind)


def _overridden(
    stored: dict[str, Any], overrides: Mapping[str, Any], known: Mapping[str, Any]
) -> dict[str, Any]:
    if unknown := overrides.keys() - {*stored, *known, "rope_theta", "rope_scaling"}:
        raise ValueError(f"config_overrides names {sorted(unknown)}, which the model does not have")
    # RoPE has two spellings, and an override in one must not lose what is stored in the other.
    rope, changes = stored.get("rope_parameters") or {}, copy.deepcopy(dict(overrides))
    given = changes.get("rope_parameters")
    if given and FULL in known["rope_parameters"]:
        if given.keys() & {FULL, SLIDING}:
            changes["rope_parameters"] = rope | given
        else:  # One set of parameters is meant for the full layers, as in the older spelling.
            changes["rope_scaling"] = changes.pop("rope_parameters")
    if FULL in rope:
        older = {"rope_theta": changes.pop("rope_theta", None)}
        older |= changes.pop("rope_scaling", None) or {}
        older["rope_type"] = older.pop("type", older.get("rope_type"))
        rope[FULL] |= {name: value for name, value in older.items() if value is not None}
    elif "rope_theta" in rope:
        stored["rope_theta"] = rope.pop("rope_theta")
    if replaced := changes.keys() & {"rope_parameters", "rope_scaling"}:
        old = rope | (stored.get("rope_scaling") or {})
        if layout := {name: old[name] for name in ROPE_LAYOUT if name in old}:
            for spelling in replaced:
                changes[spelling] = layout | (changes[spelling] or {"rope_type": "default"})
        stored = {k: v for k, v in stored.items() if k not in ("rope_parameters", "rope_scaling")}
    return stored | changes
