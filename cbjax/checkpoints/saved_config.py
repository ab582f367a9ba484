"""The config.json of a saved model, which transformers 4 and 5 both have to read rightly."""

import json
from typing import Any

from cbjax.checkpoints.checkpoint import TIED, Checkpoint
from cbjax.checkpoints.hf_format import WEIGHTS_FIELD
from cbjax.checkpoints.quantized import CONFIG_FIELDS
from cbjax.models.config import FULL, SLIDING, DecoderConfig

Fields = dict[str, Any]

# transformers 4 has these beside `rope_scaling`, where 5 has them inside `rope_parameters`.
BESIDE_SCALING = "rope_theta", "partial_rotary_factor"


def saved_config(source: Checkpoint, config: DecoderConfig, dtype: str) -> Fields:
    """Returns the source's fields, with any overrides, for weights that are floats in `dtype`."""
    stored = json.loads(source.companions["config.json"])
    current = json.loads(source.settings.to_json_string())
    fields = stored | current
    fields.pop(WEIGHTS_FIELD, None)
    text_fields = fields
    if current.get("text_config"):
        text_fields = (stored.get("text_config") or {}) | current["text_config"]
        fields["text_config"] = text_fields

    for level in fields, text_fields:
        level[TIED] = config.tied_head
        level["dtype"] = dtype
        for name in CONFIG_FIELDS:
            level.pop(name, None)
    for alias, name in source.settings.get_text_config().attribute_map.items():
        # transformers 4 knows the number of Qwen3's experts only by its alias.
        if name in text_fields and (alias in text_fields or alias == "num_experts"):
            text_fields[alias] = text_fields[name]
    rope = text_fields.get("rope_parameters")
    # Gemma 4 is newer than transformers 4, and would take the older fields for all its layers.
    if rope and not text_fields["model_type"].startswith("gemma4"):
        if rope.get("rope_type") == "longrope" and source.has_long_factors:
            rope["short_factor"] = rope["long_factor"]  # The module used these at every length.
        text_fields |= _rope_for_transformers_4(rope, text_fields["model_type"])
    return with_dtype(fields, dtype)


def _rope_for_transformers_4(rope: Fields, model_type: str) -> Fields:
    """Spells `rope_parameters` in the older way, since transformers 4 ignores that field."""
    full = rope.get(FULL) or rope
    fields = {name: full[name] for name in BESIDE_SCALING if name in full}
    scaling = {name: value for name, value in full.items() if name not in BESIDE_SCALING}
    if model_type == "phi3" and full["rope_type"] == "longrope":  # It takes no other fields.
        scaling = {name: full[name] for name in scaling if name.endswith("factor")}
        scaling["type"] = "longrope"
    is_plain = full.get("rope_type", "default") == "default"
    needs_sections = model_type.startswith("qwen3_vl")  # Its code reads them from `rope_scaling`.
    fields["rope_scaling"] = None if is_plain and not needs_sections else scaling
    if model_type == "gemma3_text":
        fields["rope_local_base_freq"] = rope[SLIDING]["rope_theta"]
    return fields


def with_dtype(config: Any, dtype: str) -> Any:
    """Returns a config with this dtype wherever it names one, as for a vision tower."""
    if not isinstance(config, dict):
        return config
    return {
        name: dtype if name in ("dtype", "torch_dtype") else with_dtype(value, dtype)
        for name, value in config.items()
    }
