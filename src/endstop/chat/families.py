"""The families that Endstop knows. Each is recognised by its template, never by a model's name."""

from dataclasses import replace

from endstop.chat.family import CallFormat, Family
from endstop.contract.reasoning import ReasoningFormat

_JSON = '{"name": "$name", "arguments": $arguments}'
_HERMES = CallFormat(opener="<tool_call>", bodies=(f"\n{_JSON}\n",), closer="</tool_call>")
_QWEN_XML = CallFormat(
    opener="<tool_call>",
    bodies=("\n<function=$name>\n$arguments</function>\n",),
    closer="</tool_call>",
    pair="<parameter=$key>\n$value\n</parameter>\n",
)
_XML_SIGNS = ("<tool_call>", "<function=", "<parameter=")
_DEEPSEEK = CallFormat(
    opener="<｜tool▁call▁begin｜>",
    bodies=("$name<｜tool▁sep｜>$arguments",),
    closer="<｜tool▁call▁end｜>",
    section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
)
_DSML_PAIR = '<｜DSML｜ parameter name="$key" string="{}">$value</｜DSML｜ parameter>\n'
_MISTRAL = CallFormat(opener="[TOOL_CALLS]", bodies=("$name[ARGS]$arguments",))
_MISTRAL_REASONING = ReasoningFormat("[THINK]", "[/THINK]")

# The first whose signs are all in a template is its family, so the narrower ones come first.
FAMILIES = (
    Family(
        name="gpt-oss",
        signs=("<|start|>", "<|channel|>", "<|message|>"),
        reasoning=ReasoningFormat(
            opener="<|channel|>analysis<|message|>",
            closer="<|end|>",
            after_closer="<|start|>assistant",
            answer_opener="<|channel|>final<|message|>",
        ),
        calls=CallFormat(
            bodies=(
                " to=functions.$name<|channel|>commentary json<|message|>$arguments",
                " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>$arguments",
                "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
                "<|channel|>commentary to=functions.$name<|message|>$arguments",
            ),
            header_end="<|message|>",
            preamble="<|channel|>commentary<|message|>",
            parallel=False,
        ),
    ),
    Family(
        name="gemma4",
        signs=("<|tool_call>", "<tool_call|>"),
        reasoning=ReasoningFormat("<|channel>thought\n", "<channel|>"),
        calls=CallFormat(
            opener="<|tool_call>",
            bodies=("call:$name$arguments",),
            closer="<tool_call|>",
            quote='<|"|>',
        ),
        results_opener="<|tool_response>",
    ),
    Family(
        name="mistral-v11",
        signs=("[TOOL_CALLS]", "[CALL_ID]"),
        reasoning=_MISTRAL_REASONING,
        calls=replace(_MISTRAL, bodies=("$name[CALL_ID]$id[ARGS]$arguments", *_MISTRAL.bodies)),
    ),
    Family(
        name="mistral",
        signs=("[TOOL_CALLS]", "[ARGS]"),
        reasoning=_MISTRAL_REASONING,
        calls=_MISTRAL,
    ),
    Family(
        name="mistral-v3",
        signs=("[TOOL_CALLS]",),
        calls=CallFormat(
            opener="[TOOL_CALLS]",
            bodies=(_JSON, '{"name": "$name", "arguments": $arguments, "id": "$id"}'),
            separator=",",
            in_list=True,
        ),
    ),
    Family(
        name="deepseek-v4",
        signs=("｜DSML｜",),
        calls=CallFormat(
            opener="<｜DSML｜ invoke",
            bodies=(' name="$name">\n$arguments\n',),
            closer="</｜DSML｜ invoke>",
            section=("<｜DSML｜ calls>", "</｜DSML｜ calls>"),
            pair=_DSML_PAIR.format("false"),
            string_pair=_DSML_PAIR.format("true"),
        ),
    ),
    Family(
        name="deepseek-r1",
        signs=(_DEEPSEEK.opener, "```json"),
        calls=replace(_DEEPSEEK, bodies=("function<｜tool▁sep｜>$name\n```json\n$arguments\n```",)),
    ),
    Family(name="deepseek-v3.1", signs=(_DEEPSEEK.opener,), calls=_DEEPSEEK),
    Family(
        name="glm",
        signs=("<tool_call>", "<arg_key>"),
        reasoning=ReasoningFormat(before_opener="\n"),
        calls=CallFormat(
            opener="<tool_call>",
            bodies=("$name\n$arguments",),
            closer="</tool_call>",
            pair="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
        ),
    ),
    Family(name="nemotron3", signs=(*_XML_SIGNS, "truncate_history_thinking"), calls=_QWEN_XML),
    Family(name="qwen3.5", signs=(*_XML_SIGNS, "<think>"), calls=_QWEN_XML),
    Family(name="qwen3-coder", signs=_XML_SIGNS, calls=_QWEN_XML),
    Family(name="qwen3", signs=("<tool_call>", "<think>"), calls=_HERMES),
    Family(name="qwen2.5", signs=("<tool_call>",), calls=_HERMES),
    Family(
        name="llama3",
        signs=("<|start_header_id|>", "<|eot_id|>"),
        calls=CallFormat(
            bodies=('{"name": "$name", "parameters": $arguments}',),
            section=("<|python_tag|>", ""),
            separator=";",
            parallel=False,
        ),
    ),
)
BY_NAME = {family.name: family for family in FAMILIES}

# With nothing known, the commonest format is read, and a forced call is bare JSON.
UNKNOWN = Family(name="unknown", calls=_HERMES, call_ends_reasoning=False)
UNKNOWN_FORCED = replace(UNKNOWN, calls=CallFormat(bodies=(_JSON,), parallel=False))
