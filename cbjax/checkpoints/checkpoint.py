"""What a checkpoint says about its model, short of the weights."""

import copy
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, Self

from huggingface_hub.errors import StrictDataclassError

from cbjax._transformers import import_transformers
from cbjax.checkpoints.files import Files
from cbjax.models import FAMILIES
from cbjax.models.config import DecoderConfig
from cbjax.sampling import NEUTRAL, SamplingParams
from cbjax.text.tokenizer import Tokenizer

GREEDY = {"temperature": 0.0}


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """`settings` is transformers' config. A model built in memory has neither that nor `files`."""

    config: DecoderConfig
    files: Files | None = None
    settings: Any = None
    eos_ids: tuple[int, ...] = ()
    sampling_defaults: Mapping[str, Any] = dataclasses.field(default_factory=GREEDY.copy)

    @property
    def name(self) -> str:
        return self.files.name if self.files else "a model built in memory"

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self.files, self.settings) if self.files else None

    @classmethod
    def open(
        cls,
        source: str | os.PathLike[str],
        revision: str | None = None,
        config_overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        files = Files.find(source, revision)
        stored = files.read_json("config.json")
        if stored is None:
            raise FileNotFoundError(
                f"{files.name} has no config.json; give a Hugging Face checkpoint"
            )
        try:
            settings = _read_settings(stored, config_overrides or {})
            config = FAMILIES[settings.model_type](settings)
        except (ValueError, TypeError, KeyError, StrictDataclassError) as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"{files.name}: config.json: {cause}") from error

        generation = files.read_json("generation_config.json") or {}
        eos = generation.get("eos_token_id")
        defaults = {name: generation[name] for name in NEUTRAL if generation.get(name) is not None}
        if not generation.get("do_sample"):
            defaults = {
                name: value for name, value in defaults.items() if "penalty" in name
            } | GREEDY
        try:
            checked = SamplingParams(
                stop_token_ids=settings.eos_token_id if eos is None else eos, **defaults
            )
        except ValueError as error:
            raise ValueError(f"{files.name}: generation_config.json: {error}") from error
        return cls(config, files, settings, tuple(checked.stop_token_ids), defaults)


def _read_settings(stored: dict[str, Any], overrides: Mapping[str, Any]) -> Any:
    """transformers' config object, which fills in defaults and unifies the spellings of RoPE."""
    # RoPE has two spellings, and an override in one must not lose what is stored in the other.
    if "rope_theta" in (stored.get("rope_parameters") or {}):
        stored["rope_theta"] = stored["rope_parameters"].pop("rope_theta")
    if overrides.keys() & {"rope_parameters", "rope_scaling"}:
        stored |= {"rope_parameters": None, "rope_scaling": None}
    fields = stored | copy.deepcopy(dict(overrides))

    kind, classes = fields.get("model_type"), fields.get("architectures") or []
    if kind not in FAMILIES:
        raise ValueError(
            f"model_type {kind!r} is not supported; use a {' or '.join(FAMILIES)} model"
        )
    if classes and not any(name.endswith("ForCausalLM") for name in classes):
        raise ValueError(f"{classes[0]} does not generate text; use a ...ForCausalLM checkpoint")
    if fields.get("quantization_config"):
        raise ValueError("quantized checkpoints are not supported; use the unquantized one")
    auto_config = import_transformers().AutoConfig
    known = (
        stored.keys()
        | auto_config.for_model(kind).to_dict().keys()
        | {"rope_theta", "rope_scaling"}
    )
    if unknown := overrides.keys() - known:
        raise ValueError(f"config_overrides names {sorted(unknown)}, which {kind} does not have")
    return auto_config.for_model(**fields)
