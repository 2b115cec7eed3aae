"""A request's tools, and what its `tool_choice` asks of the output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from endstop.chat.calls import Parameters
from endstop.chat.messages import as_mapping
from endstop.chat.nested import check_depth
from endstop.contract.errors import PromptError, SettingError
from endstop.contract.names import quote

Tool = dict[str, Any]
# How the grammar of calls begins. So it is known on any route, and in a stored completion.
FIRST_LINES = {False: "# Endstop: tool calls\n", True: "# Endstop: forced tool calls\n"}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}  # as OpenAI reads none


def is_call_grammar(grammar: str | None) -> bool:
    return grammar is not None and grammar.startswith(tuple(FIRST_LINES.values()))


def is_forced_call(grammar: str | None) -> bool:
    return grammar is not None and grammar.startswith(FIRST_LINES[True])


def clean_tools(tools: Sequence[Any] | None) -> list[Tool]:
    """As JSON schemas, without the nulls that SDKs write for what was left out."""
    if not isinstance(tools, Sequence | None) or isinstance(tools, str):
        raise PromptError(f"tools should be a list, not {quote(tools)}.")
    return [_clean(tool) for tool in tools or () if tool is not None]


def function_of(tool: Tool) -> Tool:
    function = tool.get("function", tool)
    return function if isinstance(function, dict) else {}


def parameters_by_name(tools: Sequence[Tool]) -> Parameters:
    functions = map(function_of, tools)
    named = (each for each in functions if isinstance(each.get("name"), str))
    return {f["name"]: f.get("parameters", f.get("input_schema")) for f in named}  # or Anthropic's


@dataclass(frozen=True)
class CallRule:
    """Which calls the output may hold. A function with no `parameters` here takes any."""

    functions: Parameters
    is_forced: bool
    at_most_one: bool
    answer_schema: str | None = None  # as JSON, what an output with no call must satisfy


def call_rule(
    tools: Sequence[Tool], choice: Any, parallel: bool | None, answer_schema: str | None = None
) -> CallRule | None:
    """None if nothing needs a grammar."""
    schemas = {
        name: _NO_PARAMETERS if each is None else each or {"type": "object"}
        for name, each in parameters_by_name(tools).items()
    }
    mode, names = _read_choice(choice, list(schemas))
    if mode == "none" or (mode == "auto" and not schemas):
        return None
    for name in names or [None]:
        if not (isinstance(name, str) and name in schemas):
            asked = f"names {quote(name)}, which is not" if name else "names no function that is"
            raise SettingError(f"tool_choice {asked} in tools. Add it there.")
    if mode != "auto":
        at_most_one = parallel is False or mode == "function"
        return CallRule({name: schemas[name] for name in names}, True, at_most_one)
    strict = [function_of(t).get("name") for t in tools if function_of(t).get("strict") is True]
    if not (strict or answer_schema or parallel is False or set(names) != set(schemas)):
        return None
    functions = {name: schemas[name] if name in strict else None for name in names}
    return CallRule(functions, False, parallel is False, answer_schema)


def _read_choice(choice: Any, every_name: list[str]) -> tuple[str, list[Any]]:
    match choice:
        case None | "auto" | "none" | "required":
            return choice or "auto", every_name
        case {"type": "allowed_tools"}:
            allowed = choice.get("allowed_tools", choice)
            match allowed:
                case {"mode": "auto" | "required" as mode, "tools": [*listed]}:
                    named = [function_of(dict(t)) for t in listed if isinstance(t, Mapping)]
                    return mode, [each.get("name") for each in named]
        case {"function": {"name": name}} | {"type": "function", "name": name}:
            return "function", [name]
    raise SettingError(
        "tool_choice should be none, auto, required, a function by name, or allowed_tools with a "
        f"mode and tools, not {quote(choice)}."
    )


def _clean(tool: Any) -> Tool:
    if callable(tool):
        from transformers.utils import get_json_schema

        try:
            return dict(get_json_schema(tool))
        except Exception as error:
            raise PromptError(f"The tool {quote(tool)} has no schema: {error}") from error
    if (given := as_mapping(tool)) is None:
        raise PromptError(f"A tool should be a JSON schema or a function, not {quote(tool)}.")
    check_depth(given, "A tool")
    return {
        key: {k: v for k, v in value.items() if v is not None}
        if key == "function" and isinstance(value, Mapping)
        else value
        for key, value in given.items()
        if value is not None
    }
