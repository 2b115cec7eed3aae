"""The grammar of a whole output that holds tool calls, in the family's own format.

It is plain EBNF, so every backend and route can carry it. XGrammar's structural tags are not used:
they lack some families, and need macros that older engines can't compile.
"""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from endstop.chat.family import SLOT, Family
from endstop.chat.syntax import BARE_CALL
from endstop.chat.tools import FIRST_LINES, CallRule
from endstop.contract import limits
from endstop.contract.errors import SettingError
from endstop.contract.markers import split_marker
from endstop.contract.message import Message
from endstop.contract.names import quote
from endstop.contract.schema import check_size
from endstop.contract.support import Verdict
from endstop.grammar.json_schema import Notation, SchemaRules, converting
from endstop.grammar.json_schema.alternatives import Case
from endstop.grammar.json_schema.anchors import Condition
from endstop.grammar.json_schema.departures import Departures
from endstop.grammar.json_schema.notations import (
    QuoteMarkerValues,
    RawStrings,
    TaggedValues,
    matching,
    without,
)
from endstop.grammar.json_schema.rule_writer import RuleWriter, Symbols, text
from endstop.grammar.json_schema.values import Values

_LAYOUT = re.compile(r"\s*\n\s*|(?<=[:,]) ")
_MAX_LAYOUT = 4  # characters
_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}
_ID_LENGTH = 9  # as Mistral's are


class CallGrammar:
    """`reasoning` is "open" if the prompt ends inside it, "optional" or "none"."""

    def __init__(
        self, family: Family, special_ids: Mapping[str, int], rule: CallRule, reasoning: str
    ) -> None:
        if not family.calls.bodies:
            raise SettingError(
                "This model's calls are read by its response_template, which gives no grammar for "
                "tool_choice, strict or parallel_tool_calls. Describe them in a chat_format."
            )
        try:
            with converting() as rules:
                writer = _Writer(family, special_ids, rules)
                root = writer.output(rule, reasoning)
                alive = rules.alive()
                for name, schema in writer.schemas.items():
                    if schema.rule not in alive:
                        raise ValueError(f"for {quote(name)}, {schema.unsatisfiable()}")
                if writer.answer and writer.answer.rule not in alive:
                    raise ValueError(f"for the answer, {writer.answer.unsatisfiable()}")
                self.ebnf = f"{FIRST_LINES[rule.is_forced]}{rules.ebnf(root)}"
            if len(self.ebnf) > limits.MAX_GRAMMAR_BYTES:
                raise ValueError("it is over the limit of 1 MiB. Allow fewer tools.")
        except (ValueError, TypeError) as error:
            raise SettingError(f"The grammar of the tools cannot be compiled: {error}") from None
        self._schemas = {name: each for name, each in writer.schemas.items() if each.verdicts}
        self._answer = writer.answer
        checked = [*self._schemas.values(), *filter(None, [self._answer])]
        verdicts = (verdict for each in checked for verdict in each.verdicts)
        self.verdicts: list[Verdict] = list(dict.fromkeys(verdicts))

    def validates(self, message: Message) -> bool:
        if self._answer and not message.attempts:
            return self._answer.validates(message.content.encode())
        return all(
            self._schemas[call.name].validates(json.dumps(call.arguments).encode())
            for call in message.tool_calls
            if call.name in self._schemas
        )


class _Writer:
    def __init__(self, family: Family, special_ids: Mapping[str, int], rules: RuleWriter) -> None:
        self._calls, self._reasoning = family.calls, family.reasoning
        self._special_ids, self._rules = special_ids, rules
        self._gap = rules.repeat((r"[\u0020\u000a]",), 0, _MAX_LAYOUT)
        self.schemas: dict[str, SchemaRules] = {}
        self.answer: SchemaRules | None = None

    def output(self, rule: CallRule, reasoning: str) -> str:
        form, rules = self._reasoning, self._rules
        calls = self._all_calls(rule)
        ways: list[Symbols] = [(self._gap, calls)]
        if rule.answer_schema:
            self.answer = SchemaRules(rule.answer_schema, rules)
            ways.append((self._gap, *self._marker(form.answer_opener), self.answer.rule))
        elif not rule.is_forced:
            ways = self._free_answer(calls)
        answer = rules.define(ways)
        closed = (
            self._text(without([form.closer])),
            *self._marker(form.closer + form.after_closer),
        )
        if reasoning == "open":
            return rules.define([(*closed, answer)])
        opened = (self._gap, *self._marker(form.opener), *closed, answer)
        return rules.define([(answer,), *([opened] if reasoning == "optional" else [])])

    def _free_answer(self, calls: str) -> list[Symbols]:
        """Content, and perhaps calls after it."""
        form, reasoning = self._calls, self._reasoning
        if form.header_end:
            content = self._text(without([reasoning.closer]))
            ended = self._marker(reasoning.closer + reasoning.after_closer)
            preamble = (*self._marker(form.preamble), content, *ended)
            return [(*self._marker(reasoning.answer_opener), content), (calls,), (*preamble, calls)]
        if form.is_bare:
            # The parser would take these for the start of the answer, and look for a call after.
            markers = filter(None, [form.section[0], reasoning.closer])
            content = self._text(matching(BARE_CALL, negated=True), without(markers))
            return [(content,), (self._gap, calls)]
        content = self._text(without(filter(None, [form.opener, form.section[0]])))
        return [(content,), (content, calls)]

    def _all_calls(self, rule: CallRule) -> str:
        form, rules = self._calls, self._rules
        one = rules.either(self._call(name, schema) for name, schema in rule.functions.items())
        another = (self._gap, *self._marker(form.separator), self._gap, one)
        another = another if form.separator else (self._gap, one)
        more = rules.repeat(another, 0, None if form.parallel and not rule.at_most_one else 0)
        opener, closer = map(self._marker, form.section)
        if form.in_list:
            opener, closer = (*self._marker(form.opener), self._gap, text("[")), (text("]"),)
        elif form.is_bare:  # Llama's tag, which its own template leaves out
            opener = (rules.define([(), opener]),)
        inside = (self._gap,) if any(form.section) and not form.is_bare else ()
        return rules.define([(*opener, *inside, one, more, self._gap, *closer)])

    def _call(self, name: str, parameters: Any) -> str:
        form, rules = self._calls, self._rules
        schema = _ANY_ARGUMENTS if parameters is None else parameters
        if not isinstance(schema, Mapping):
            raise ValueError(f"the parameters of {quote(name)} are not a JSON schema.")
        check_size(schema)
        source = json.dumps({"type": "object", **schema}, allow_nan=False)
        try:
            arguments = self.schemas[name] = SchemaRules(source, rules, self._notation())
        except ValueError as error:
            raise ValueError(f"for {quote(name)}, {error}") from None
        slots = {
            "name": text(json.dumps(name, ensure_ascii=False)[1:-1] if form.is_json else name),
            "arguments": arguments.rule,
            "id": rules.repeat(("[0-9A-Za-z]",), _ID_LENGTH, _ID_LENGTH),
        }
        opener = () if form.in_list else self._marker(form.opener)
        closer = self._marker(form.closer)
        return rules.define((*opener, *self._form(body, slots), *closer) for body in form.bodies)

    def _notation(self) -> Notation:
        form = self._calls
        if form.quote:
            return partial(QuoteMarkerValues, marker=form.quote, quote=self._marker(form.quote))
        if not form.pair:
            return Values

        def tagged(rule: str, is_string: bool) -> Symbols:
            pair = form.string_pair if is_string and form.string_pair else form.pair
            before, _, after = pair.partition("$key")[2].partition("$value")
            # The layout next to a value is exact, since the parser takes just that much off it.
            head, tail = before.rstrip(), after.lstrip()
            value = (text(before[len(head) :]), rule, text(after[: -len(tail)]))
            return (*self._form(head, {}), *value, *self._form(tail, {}))

        before_name = self._marker(form.pair.partition("$key")[0])
        closer = form.string_ends[1]
        return partial(TaggedValues, before_name=before_name, value_closer=closer, tagged=tagged)

    def _form(self, form: str, slots: Mapping[str, str]) -> Symbols:
        symbols: list[str] = []
        for number, piece in enumerate(SLOT.split(form)):
            if number % 2:
                symbols.append(slots[piece])
                continue
            for count, word in enumerate(_LAYOUT.split(piece)):
                symbols += (*([self._gap] if count else []), *self._marker(word))
        return tuple(symbols)

    def _marker(self, marker: str) -> Symbols:
        """A special token has to be named by its id. Any other is text, which travels further."""
        pieces = split_marker(marker, self._special_ids)
        return tuple(f"Token({each})" if isinstance(each, int) else text(each) for each in pieces)

    def _text(self, *conditions: Condition) -> str:
        return RawStrings(self._rules, Departures(), conditions).rule(Case())
