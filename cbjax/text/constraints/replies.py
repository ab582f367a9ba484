"""The grammar of a whole reply: free reasoning, and then an answer, tool calls or free text.

It is a grammar of the reply's text, in which the markup's special tokens are spelt out. So it sees
what `ConstrainedParser` sees, even if a model writes a marker in pieces.
"""

from collections.abc import Mapping

from cbjax.sampling import SamplingParams
from cbjax.text.constraints.arguments import arguments_rule
from cbjax.text.constraints.lark import ANY_BYTES, LarkRules, regex, string
from cbjax.text.constraints.references import Node, applicable
from cbjax.text.replies.calls import Tool
from cbjax.text.replies.formats import BLANKS
from cbjax.text.replies.reply_format import ReplyFormat, Start, with_names

NOTHING = '""'


class ReplyGrammar:
    """The grammar of a reply in some format.

    `schema` is the answer's, if it has one, and `parameters` are each tool's. All are narrowed.
    """

    def __init__(
        self,
        form: ReplyFormat,
        params: SamplingParams,
        schema: Node | None,
        parameters: Mapping[str, Node],
        is_parallel: bool,
    ) -> None:
        self._form, self._params, self._schema = form, params, schema
        self._parameters, self._is_parallel = parameters, is_parallel
        self._rules = LarkRules()
        self._arguments: dict[str, str] = {}  # The rule for each tool's.
        self._first_call = form.first_call() if form.calls else None
        # A reply that starts with this is reasoning.
        may_open = form.reasoning and form.start is Start.NEW_TURN
        self._opening = rf"\s*{form.reasoning.open}" if form.reasoning and may_open else None

    def text(self) -> str:
        form, rules = self._form, self._rules
        endings = [self._answer()] if form.has_answer else []
        lead = self._free_text() if form.allows_free_text else ""
        if lead:
            endings.append(lead)
        if form.calls:
            endings.append(self._calls(lead))
        rest = rules.rule(*endings)
        if form.reasoning is None:
            return rules.text(rest)

        thinking, close = self._thinking(), f"{form.reasoning.close}{form.reasoning.gap}"
        replies = [f"{rules.terminal(thinking, regex(close))} {rest}"]
        if self._opening:
            replies.append(rest)
        if form.allows_free_text:
            replies.append(thinking)
        if form.calls:
            replies.append(self._framed_calls(thinking))
        return rules.text(" | ".join(replies))

    def _thinking(self) -> str:
        """The reasoning up to its end. It may speak of the markup, but a call ends it."""
        form = self._form
        assert form.reasoning is not None
        ends = [form.reasoning.close, self._first_call]
        opening = regex(BLANKS + form.reasoning.open) if self._opening else ""
        return self._rules.terminal(opening, self._rules.without("|".join(filter(None, ends))))

    def _free_text(self) -> str:
        assert self._form.calls and self._form.calls.frame
        text = self._rules.without(self._form.calls.frame.trigger)
        return self._not_starting_with(text, self._opening)

    def _answer(self) -> str:
        form, params, rules = self._form, self._params, self._rules
        header = form.reasoning.answer_header if form.reasoning else ""
        if self._schema is not None:
            answer = rules.json(self._unlike_a_call(self._schema))
        elif params.choices is not None:
            answer = rules.terminal(" | ".join(map(string, params.choices)))
        else:
            markup = (
                [] if header else [self._opening, self._first_call and rf"\s*{self._first_call}"]
            )
            answer = self._not_starting_with(regex(params.regex or "") or NOTHING, *markup)
        return f"{rules.terminal(regex(header))} {answer}"

    def _unlike_a_call(self, schema: Node) -> Node:
        """An answer that may have any keys could otherwise be a call that evades its schema."""
        key = self._form.calls.arguments_key if self._form.calls else None
        parts = applicable([schema], schema)
        if not key or any(key in [*x.get("properties", ()), *x.get("required", ())] for x in parts):
            return schema
        return schema | {"properties": schema.get("properties", {}) | {key: False}}

    def _not_starting_with(self, terminal: str, *patterns: str | None) -> str:
        exclusions = (f"~({regex(x)} {ANY_BYTES})" for x in patterns if x)
        return self._rules.terminal(" & ".join([terminal, *exclusions]))

    def _calls(self, lead: str) -> str:
        """A call that starts as the answer does has to be JSON to the lexer too."""
        assert self._form.calls is not None
        key = self._form.calls.arguments_key
        if key is None or self._schema is None:
            return self._framed_calls(lead)
        options = []
        for name, schema in self._parameters.items():
            shared = {"$defs": schema["$defs"], "x-guidance": self._schema["x-guidance"]}
            arguments = {keyword: x for keyword, x in schema.items() if keyword not in shared}
            properties = {"name": {"const": name}, key: arguments}
            closed = {"required": list(properties), "additionalProperties": False}
            call = {"type": "object", "properties": properties} | closed
            options.append(self._rules.json(call | shared))
        return f"{self._rules.rule(*options)} {self._after_first_call()}"

    def _framed_calls(self, lead: str) -> str:
        """`lead` is the terminal for the text ahead of the first call."""
        assert self._form.calls and self._form.calls.frame
        first = self._form.calls.frame.first
        options = (self._call(tool, first, lead) for tool in self._form.tools)
        return f"{self._rules.rule(*options)} {self._after_first_call()}"

    def _after_first_call(self) -> str:
        assert self._form.calls and self._form.calls.frame
        frame = self._form.calls.frame
        end = self._rules.terminal(regex(frame.end))
        if not (self._is_parallel and frame.further):
            return end
        options = (self._call(tool, frame.further, "") for tool in self._form.tools)
        return f"{self._rules.rule(*options)}* {end}"

    def _call(self, tool: Tool, opening: str, lead: str) -> str:
        calls, rules = self._form.calls, self._rules
        assert calls and calls.frame
        if tool.name not in self._arguments:
            schema = self._parameters[tool.name]
            self._arguments[tool.name] = arguments_rule(rules, calls.syntax, schema)
        start = rules.terminal(lead, regex(with_names(opening, (tool,))))
        return f"{start} {self._arguments[tool.name]} {rules.terminal(regex(calls.frame.closing))}"
