"""Names the programs that an engine can ever need."""

from typing import NamedTuple

from cbjax.config import EngineConfig
from cbjax.execution.sampler.options import Variant
from cbjax.planning.buckets import Buckets


class Key(NamedTuple):
    """A kind of step and its padded token count, or a sampler variant and its padded rows."""

    kind: str | Variant
    size: int = 0


SET_PAGES = Key("set_pages")  # For more table entries than a step has room for.
SCORE = Key("score")  # Prompt logprobs.
LOAD_TOKEN_TABLES, LOAD_HISTORY = Key("load_token_tables"), Key("load_history")
SAVE_BLOCKS, RESTORE_BLOCKS = Key("save_blocks"), Key("restore_blocks")


def all_keys(config: EngineConfig, buckets: Buckets) -> list[Key]:
    return [
        *(Key(kind, size) for kind in ("mixed", "prefill") for size in buckets.tokens),
        *(Key("decode", size) for size in buckets.decodes if config.decode_fast_path),
        *(Key(variant, size) for variant in Variant for size in buckets.sampled),
        SCORE,
        SET_PAGES,
        LOAD_TOKEN_TABLES,
        *([LOAD_HISTORY] if config.logits_processors else []),
        *([SAVE_BLOCKS, RESTORE_BLOCKS] if config.host_cache_bytes else []),
    ]
