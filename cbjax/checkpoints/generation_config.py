"""Reads a checkpoint's `generation_config.json` as transformers' `generate` does."""

from collections.abc import Mapping
from typing import Any

from cbjax.sampling import NEUTRAL, PENALTIES, CheckpointDefaults, SamplingParams
from cbjax.utils import checks

# Fields that change transformers' tokens and that cbjax lacks, each with the value that is off.
UNSUPPORTED = {
    "num_beams": 1,
    "min_length": 1,  # Every prompt is this long.
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "token_healing": None,
    "watermarking_config": None,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
}
UNSUPPORTED_IF_SAMPLING = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}
UNSUPPORTED_IF_GREEDY = {"penalty_alpha": 0}
FORCED_TOKENS = "forced_bos_token_id", "forced_eos_token_id"


def read_defaults(fields: Mapping[str, Any], vocab_size: int) -> CheckpointDefaults:
    """Checks the fields of a generation config, and returns what they mean for requests."""
    given = {name: value for name, value in fields.items() if value is not None}
    samples = bool(given.get("do_sample"))
    names = NEUTRAL if samples else PENALTIES
    distribution = {name: given[name] for name in names if name in given}
    if not samples:
        distribution["temperature"] = 0.0
    checked = SamplingParams(min_new_tokens=given.get("min_new_tokens"), **distribution)

    suppressed = checks.several(checks.integer())(
        "suppress_tokens", given.get("suppress_tokens", ())
    )
    stop_strings = checks.check_of(SamplingParams, "stop")(
        "stop_strings", given.get("stop_strings", ())
    )
    lacking = UNSUPPORTED | (UNSUPPORTED_IF_SAMPLING if samples else UNSUPPORTED_IF_GREEDY)
    unsupported = [name for name, off in lacking.items() if given.get(name) and given[name] != off]
    unsupported += [name for name in FORCED_TOKENS if name in given]
    return CheckpointDefaults(
        distribution=distribution,
        min_new_tokens=checked.min_new_tokens or 0,
        unsupported=tuple(unsupported),
        suppress_tokens=tuple(token for token in suppressed if 0 <= token < vocab_size),
        stop_strings=stop_strings,
    )


def fields_in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of a config.json that stand in for a missing generation config."""
    outer = {name: value for name, value in config.items() if value is not None}
    return (config.get("text_config") or {}) | outer
