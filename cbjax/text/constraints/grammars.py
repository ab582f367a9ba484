"""Compiles a request's constraint into a grammar of llguidance's, within limits on its cost."""

import functools
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from cbjax.sampling import ModelSchema, SamplingParams, constraint_of
from cbjax.text.constraints.constraint import Constraint, cause_of
from cbjax.text.constraints.narrowing import narrowed
from cbjax.text.constraints.trials import Trials
from cbjax.text.constraints.unique_items import UniqueItems, needs_unique_items
from cbjax.text.constraints.vocabulary import Vocabulary
from cbjax.text.tokenizer import Tokenizer

MAX_CHARACTERS = {"json_schema": 2**21, "choices": 2**21, "regex": 2**15}
CACHE_BYTES = 512 * 2**20
# Forced text would be tokenized like a prompt's, so that a literal "</s>" became the EOS.
PREAMBLE = '%llguidance {"no_forcing": true}\n'
# Without a bound, a model that is at a loss writes blanks until its length limit.
JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
# With "\u0061" for "a", a further key could stand for a listed one, and evade its schema.
SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}


class Compiled(NamedTuple):
    """A grammar's matcher at its start, and a bound on its size."""

    matcher: Any
    nbytes: int


class Grammars:
    """The constraints of one model. Output that is complete goes on with an EOS."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_ids = sorted(token for token in eos_ids if token < vocab_size)
        self._trials = Trials()
        self._cache: OrderedDict[str, Compiled] = OrderedDict()  # Least recently used first.
        self._cache_lock = threading.Lock()

    def checked(self, params: SamplingParams) -> Callable[[], Constraint]:
        """Returns a function that makes each sample's `Constraint`, or raises `ValueError`."""
        name = constraint_of(params)
        assert name is not None
        if not self._eos_ids:
            raise ValueError(f"{name} needs an EOS token, and the model has none")
        try:
            _check_size(name, getattr(params, name))
            schema = _enforceable_schema(params)
            grammar = PREAMBLE + _rules(params, schema)
            cached = self._cache.get(grammar)
            nbytes = cached.nbytes if cached else self._trials.bytes_to_compile(grammar)
            self._matcher(grammar, nbytes)
        except ValueError as error:
            raise ValueError(f"{name} cannot be enforced: {error}") from error
        has_sets = schema is not None and needs_unique_items(schema)
        model = params.json_schema.model if isinstance(params.json_schema, ModelSchema) else None

        # Requests keep only the text: a compiled grammar for each of many would be too large.
        def constraint() -> Constraint:
            unique_items = UniqueItems(schema, self.vocabulary) if schema and has_sets else None
            matcher = self._matcher(grammar, nbytes).deep_copy()
            return Constraint(matcher, self.vocabulary, unique_items, model)

        return constraint

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._vocab_size, self._eos_ids)

    def _matcher(self, grammar: str, nbytes: int) -> Any:
        compiled = self._cache.get(grammar) or Compiled(self._compile(grammar), nbytes)
        with self._cache_lock:
            self._cache[grammar] = compiled
            self._cache.move_to_end(grammar)
            while sum(entry.nbytes for entry in self._cache.values()) > CACHE_BYTES:
                self._cache.popitem(last=False)
        return compiled.matcher

    def _compile(self, grammar: str) -> Any:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self.vocabulary.trie, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only now, such as a schema that is a loop.
        if matcher.is_error():
            raise ValueError(cause_of(matcher.get_error()))
        return matcher


def _check_size(name: str, value: Any) -> None:
    size = len(value if name == "regex" else json.dumps(value, ensure_ascii=False))
    if size > MAX_CHARACTERS[name]:
        raise ValueError(f"it has {size:,} characters, and the limit is {MAX_CHARACTERS[name]:,}")


def _enforceable_schema(params: SamplingParams) -> dict[str, Any] | None:
    given: Any = params.json_schema
    if isinstance(given, ModelSchema):
        from cbjax.text.constraints.pydantic_models import strict_schema

        given = strict_schema(given.model, given)
    return None if given is None else narrowed(given)


def _rules(params: SamplingParams, schema: dict[str, Any] | None) -> str:
    """The grammar, in llguidance's dialect of Lark."""
    import llguidance

    if params.regex is not None:
        return f"start: /{llguidance.regex_to_lark(params.regex, use_ascii='d')}/"
    if params.choices is not None:
        literals = (json.dumps(choice, ensure_ascii=False) for choice in params.choices)
        return f"start: CHOICE\nCHOICE: {' | '.join(literals)}"
    assert schema is not None
    text = json.dumps(schema, ensure_ascii=False).replace("\\\\", "")
    has_control_characters = "\\u00" in text or "\x7f" in text
    options = JSON_OPTIONS | ({} if has_control_characters else SHORT_ESCAPES)
    own = schema.get("x-guidance", {})
    if isinstance(own, dict) and own.get("whitespace_flexible") is False:
        del options["whitespace_pattern"]  # It would win over that.
    options |= own
    return f"start: %json {json.dumps(schema | {'x-guidance': options}, allow_nan=False)}"
