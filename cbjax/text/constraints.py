"""Structured output: which tokens a JSON schema, a regex or a list of choices allows next.

llguidance is imported on first use, so a checkout runs everything else where it is not installed.
"""

import functools
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from cbjax.sampling import SamplingParams, constraint_of
from cbjax.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 256
# Forced text would be tokenized like a prompt's, so that a literal "</s>" became the EOS.
PREAMBLE = '%llguidance {"no_forcing": true}\n'
# Without a bound, a model that is at a loss writes blanks until its length limit.
JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
# In an error, a place in the grammar and the lines around it, which the user has never seen.
GRAMMARS_SOURCE = re.compile(r"^at \d+\(\d+\): |\n( +\d+ \||<non-verbose/>).*", re.DOTALL)


class Constraint:
    """One sample's way through a grammar."""

    def __init__(self, matcher: Any, width: int) -> None:
        self.matcher, self.width = matcher, width
        self._consumed = 0

    @property
    def failure(self) -> str | None:
        """After one, such as a limit on its work, llguidance allows only an EOS."""
        cause = _error_of(self.matcher)
        return f"the constraint could not be followed: {cause}" if cause else None

    def follow(self, token_ids: list[int], output_start: int) -> None:
        new = token_ids[output_start + self._consumed :]
        self.matcher.consume_tokens(new)
        self._consumed += len(new)


class Grammars:
    """Compiles constraints for one vocabulary. Output that is complete goes on with an EOS."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_ids = sorted(token for token in eos_ids if token < vocab_size)
        # Requests keep only the text: a compiled grammar for each of many would be too large.
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def checked(self, params: SamplingParams) -> Callable[[], Constraint]:
        """What makes each sample's `Constraint`."""
        if not self._eos_ids:
            raise ValueError(f"{constraint_of(params)} needs an EOS token, and the model has none")
        grammar = PREAMBLE + _rules(params)
        if cause := _error_of(self._compiled(grammar)):
            raise ValueError(f"{constraint_of(params)} cannot be enforced: {cause}")
        return lambda: Constraint(self._compiled(grammar).deep_copy(), self.vocabulary.vocab_size)

    @functools.cached_property
    def vocabulary(self) -> Any:
        import llguidance

        size = max(self._vocab_size, self._tokenizer.size)
        return llguidance.LLTokenizer(self._tokenizer.to_json(), size, self._eos_ids or None)

    def _compile(self, grammar: str) -> Any:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self.vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only now, such as a schema that is a loop.
        return matcher


def allowed_tokens(by_slot: Mapping[int, Constraint], shape: tuple[int, ...]) -> np.ndarray:
    """A bit for each token, in the rows of these slots. The other rows mean nothing."""
    import llguidance.numpy

    width = next(iter(by_slot.values())).width
    masks = np.zeros(llguidance.numpy.get_bitmask_shape(shape[0], width), np.int32)
    matchers = [(constraint.matcher, slot) for slot, constraint in by_slot.items()]
    llguidance.numpy.fill_next_token_bitmask_par(_threads(), matchers, masks)
    return masks[:, : shape[1]]


def _error_of(matcher: Any) -> str:
    return GRAMMARS_SOURCE.sub("", matcher.get_error())[:500]


@functools.cache
def _threads() -> Any:
    import llguidance

    return llguidance.LLExecutor()


def _rules(params: SamplingParams) -> str:
    """In llguidance's dialect of Lark."""
    import llguidance

    if params.regex is not None:
        return f"start: /{llguidance.regex_to_lark(params.regex, use_ascii='d')}/"
    if params.choices is not None:
        literals = (json.dumps(choice, ensure_ascii=False) for choice in params.choices)
        return f"start: CHOICE\nCHOICE: {' | '.join(literals)}"
    schema: Any = params.json_schema
    return f"start: %json {json.dumps({'x-guidance': JSON_OPTIONS} | schema)}"
