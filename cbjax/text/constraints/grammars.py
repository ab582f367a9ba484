"""Compiles a request's constraint into a grammar of llguidance's, within limits on its cost."""

import contextlib
import json
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from cbjax.sampling import ModelSchema, SamplingParams, constraint_of
from cbjax.text.constraints.constraint import Constraint, cause_of
from cbjax.text.constraints.lark import LarkRules
from cbjax.text.constraints.narrowing import narrowed
from cbjax.text.constraints.references import Node
from cbjax.text.constraints.replies import ReplyGrammar
from cbjax.text.constraints.trials import DEFAULT_FUEL, Trials
from cbjax.text.constraints.unique_items import ReplyGuard, needs_unique_items
from cbjax.text.constraints.vocabulary import Vocabulary
from cbjax.text.replies.calls import Tool
from cbjax.text.replies.reply_format import ReplyFormat
from cbjax.text.tokenizer import Tokenizer

MAX_CHARACTERS = {"json_schema": 2**21, "tools": 2**21, "choices": 2**21, "regex": 2**15}
MAX_TOOLS = 256
MAX_SECONDS_ONE_BY_ONE = 10
FUEL_PER_TOOL = 8000  # Until a call has a name, the lexer follows every tool's opening.
MAX_FUEL = 10 * DEFAULT_FUEL
CACHE_BYTES = 512 * 2**20
# Forced text would be tokenized like a prompt's, so that a literal "</s>" became the EOS.
PREAMBLE = '%llguidance {"no_forcing": true}\n'
ANY_OBJECT = {"type": "object"}


class Key(NamedTuple):
    """A grammar, the special tokens that are text to it, and the work that a mask may take."""

    grammar: str
    printed: frozenset[int]
    fuel: int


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
        self._cache: OrderedDict[Key, Compiled] = OrderedDict()  # Least recently used first.
        self._cache_lock = threading.Lock()
        self._vocabularies: dict[frozenset[int], Vocabulary] = {}
        self._vocabulary_lock = threading.Lock()

    def checked(self, params: SamplingParams, form: ReplyFormat) -> Callable[[], Constraint]:
        """Returns a function that makes each sample's `Constraint`, or raises `ValueError`."""
        name = constraint_of(params) if form.has_answer else None
        if not self._eos_ids:
            raise ValueError(
                f"{name or 'a strict tool'} needs an EOS token, and the model has none"
            )
        if params.ignore_eos:
            raise ValueError("a strict or forced call ends with an EOS; leave ignore_eos off")
        with _enforcing(name):
            schema = _enforceable_schema(name, params) if name else None
        with _enforcing("tools"):
            _check_tools(form.tools if form.calls else ())
        try:
            parameters = self._parameters(form, one_by_one=False)
            return self._constraints(params, form, schema, parameters)
        except ValueError:
            if not form.calls:
                raise
        # Each part is tried alone, to name the one at fault or to loosen one that is not strict.
        if name:
            self._constraints(params, ReplyFormat(has_answer=True), schema, {})
        return self._constraints(params, form, schema, self._parameters(form, one_by_one=True))

    def vocabulary(self, printed: frozenset[int]) -> Vocabulary:
        """The one in which these special tokens are text like any other."""
        with self._vocabulary_lock:
            if printed not in self._vocabularies:
                tokenizer = self._tokenizer.printing(printed)
                self._vocabularies[printed] = Vocabulary(tokenizer, self._vocab_size, self._eos_ids)
            return self._vocabularies[printed]

    def _parameters(self, form: ReplyFormat, one_by_one: bool) -> dict[str, Node]:
        """Each tool's narrowed schema. Only a strict tool's has to be one that can be enforced."""
        parameters, deadline = {}, time.monotonic() + MAX_SECONDS_ONE_BY_ONE
        for tool in form.tools if form.calls else ():
            if one_by_one and time.monotonic() > deadline:
                raise ValueError("tools cannot be enforced: their schemas take too long to compile")
            try:
                with _enforcing(f"the parameters of the strict tool {tool.name!r:.60}"):
                    schema = parameters[tool.name] = _of_an_object(tool.parameters)
                    if one_by_one:
                        rules = LarkRules()
                        self._trials.bytes_to_compile(PREAMBLE + rules.text(rules.json(schema)))
            except ValueError:
                if tool.is_strict:
                    raise
                parameters[tool.name] = narrowed(ANY_OBJECT)
        return parameters

    def _constraints(
        self,
        params: SamplingParams,
        form: ReplyFormat,
        schema: Node | None,
        parameters: dict[str, Node],
    ) -> Callable[[], Constraint]:
        with_sets = {name: x for name, x in parameters.items() if needs_unique_items(x)}
        schema_with_sets = schema if schema and needs_unique_items(schema) else None
        # The guard against repeated items follows one call.
        is_parallel = form.choice.is_parallel and not with_sets
        with _enforcing("tools" if form.calls else constraint_of(params)):
            rules = ReplyGrammar(form, params, schema, parameters, is_parallel).text()
            fuel = min(DEFAULT_FUEL + FUEL_PER_TOOL * len(parameters), MAX_FUEL)
            key = Key(PREAMBLE + rules, form.tokens, fuel)
            cached = self._cache.get(key)
            nbytes = cached.nbytes if cached else self._trials.bytes_to_compile(key.grammar, fuel)
            self._matcher(key, nbytes)
        model = params.json_schema.model if isinstance(params.json_schema, ModelSchema) else None
        vocabulary = self.vocabulary(form.tokens)

        # Requests keep only the text: a compiled grammar for each of many would be too large.
        def constraint() -> Constraint:
            guard = None
            if schema_with_sets or with_sets:
                guard = ReplyGuard(form, schema_with_sets, with_sets, vocabulary)
            return Constraint(
                self._matcher(key, nbytes).deep_copy(), vocabulary, form, guard, model
            )

        return constraint

    def _matcher(self, key: Key, nbytes: int) -> Any:
        compiled = self._cache.get(key) or Compiled(self._compile(key), nbytes)
        with self._cache_lock:
            self._cache[key] = compiled
            self._cache.move_to_end(key)
            while sum(entry.nbytes for entry in self._cache.values()) > CACHE_BYTES:
                self._cache.popitem(last=False)
        return compiled.matcher

    def _compile(self, key: Key) -> Any:
        import llguidance

        limits = llguidance.LLParserLimits(step_lexer_fuel=key.fuel, verbose_errors=False)
        trie = self.vocabulary(key.printed).trie
        matcher = llguidance.LLMatcher(trie, key.grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only now, such as a schema that is a loop.
        if matcher.is_error():
            raise ValueError(cause_of(matcher.get_error()))
        return matcher


@contextlib.contextmanager
def _enforcing(what: str | None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{what} cannot be enforced: {error}") from error


def _check_size(name: str, value: Any) -> None:
    size = len(value if name == "regex" else json.dumps(value, ensure_ascii=False))
    if size > MAX_CHARACTERS[name]:
        raise ValueError(f"it has {size:,} characters, and the limit is {MAX_CHARACTERS[name]:,}")


def _check_tools(tools: Sequence[Tool]) -> None:
    if len(tools) > MAX_TOOLS:
        raise ValueError(f"there are {len(tools):,}, and the limit is {MAX_TOOLS}")
    try:
        _check_size("tools", tools)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"they are not JSON: {error}") from error


def _enforceable_schema(name: str, params: SamplingParams) -> Node | None:
    """None for a constraint that is no schema."""
    _check_size(name, getattr(params, name))
    given: Any = params.json_schema
    return None if given is None else narrowed(enforced_schema(given))


def enforced_schema(schema: Node) -> Node:
    """Adds to a pydantic model's schema what the model demands and the schema leaves out."""
    if not isinstance(schema, ModelSchema):
        return schema
    from cbjax.text.constraints.pydantic_models import strict_schema

    return dict(strict_schema(schema.model, schema))


def _of_an_object(parameters: Node) -> Node:
    if parameters.get("type", "object") != "object":
        raise ValueError(f"their type must be 'object', not {parameters['type']!r:.60}")
    return narrowed(ANY_OBJECT | parameters)
