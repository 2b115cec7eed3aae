"""Checkpoints with each family's real chat template, as TRL ships it, on a small tokenizer."""

import json
import os
import tempfile
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken
from transformers import AutoTokenizer

from endstop import Checkpoint, Completion
from endstop.diagnose.probe_folder import write_probe

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_THINK, _QWEN = "<think> </think>", "<tool_call> </tool_call> <tool_response> </tool_response>"
_FOLDERS = tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Model:
    """`eos` and `special` tokens are flagged as special, and `plain` ones are only added."""

    family: str
    template: str
    eos: str = "<|im_end|>"
    bos: str = ""
    special: str = "<|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>"
    plain: str = f"{_THINK} {_QWEN}"
    arguments: dict = field(default_factory=dict, hash=False)  # for the template
    most_calls: int = 3
    content_beside_calls: bool = True
    text_arguments: bool = False


def _deepseek(family, template, **more):
    parts = [
        f"<｜tool▁{a}▁{b}｜>"
        for a in ("calls", "call", "outputs", "output")
        for b in ("begin", "end")
    ]
    plain = " ".join([_THINK, "<｜User｜> <｜Assistant｜> <｜tool▁sep｜> ｜DSML｜", *parts])
    ends = {"eos": "<｜end▁of▁sentence｜>", "bos": "<｜begin▁of▁sentence｜>"}
    return Model(
        family, template, special="", plain=plain, **ends | {"text_arguments": True} | more
    )


def _glm(template):
    eos, special = (
        "<|endoftext|> <|user|> <|observation|>",
        "[gMASK] <sop> <|system|> <|assistant|>",
    )
    plain = f"{_THINK} {_QWEN} <arg_key> </arg_key> <arg_value> </arg_value>"
    return Model("glm", template, eos, special=special, plain=plain)


def _gemma(template):
    special = "<|image> <|image|> <image|> <|turn> <|channel> <channel|> <|tool> <tool|>"
    special += ' <|tool_call> <tool_call|> <tool_response|> <|"|> <|think|>'
    eos, arguments = "<eos> <turn|> <|tool_response>", {"enable_thinking": True}
    return Model(
        "gemma4", template, eos, "<bos>", special, "", arguments, content_beside_calls=False
    )


def _mistral(template):
    pairs = ("INST", "SYSTEM_PROMPT", "AVAILABLE_TOOLS", "TOOL_RESULTS", "THINK", "MODEL_SETTINGS")
    special = " ".join(["[TOOL_CALLS] [ARGS]", *(f"[{each}] [/{each}]" for each in pairs)])
    return Model("mistral", template, "</s>", "<s>", special, "", {"reasoning_effort": "high"})


def _llama(template):
    special = "<|start_header_id|> <|end_header_id|> <|python_tag|> <|end_of_text|>"
    ends = "<|eot_id|> <|eom_id|>", "<|begin_of_text|>"
    return Model("llama3", template, *ends, special, "", most_calls=1, content_beside_calls=False)


_HARMONY = "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|startoftext|>"
MAIN = {
    each.template: each
    for each in [
        Model("qwen2.5", "qwen2_5", plain=_QWEN),
        Model("qwen3", "qwen3"),
        Model("qwen3-coder", "qwen3_coder"),
        Model("qwen3.5", "qwen3_5_think"),
        Model("nemotron3", "nemotron_3_nano"),
        _llama("llama3_1"),
        _deepseek("deepseek-r1", "deepseekv3"),
        _deepseek("deepseek-v3.1", "deepseekv3_v5"),
        _deepseek("deepseek-v4", "deepseekv4_1_flash", text_arguments=False),
        _glm("glm4moe"),
        Model("gpt-oss", "gptoss", "<|return|> <|call|>", "", _HARMONY, "", {}, 1, False),
        _mistral("mistral_medium_3_5"),
        _gemma("gemma4_v10"),
    ]
}
OTHERS = {
    each.template: each
    for each in [
        Model("qwen3", "qwen3_thinking_2507"),
        Model("qwen2.5", "qwen3_instruct_2507"),
        Model("qwen3-coder", "qwen3_coder_next"),
        *(Model("qwen3.5", name) for name in ("qwen3_6", "qwen3_8")),
        *(Model("nemotron3", f"nemotron_3_{each}") for each in ("super", "ultra", "5_lightning")),
        _llama("llama3_2"),
        _deepseek("deepseek-r1", "deepseekv3_v4"),
        _deepseek("deepseek-v3.1", "deepseekv3_v6"),
        *map(_glm, ("glm4_7", "glm5", "glm5_1", "glm5_2", "glm5_3")),
        *map(_mistral, ("mistral_medium_3_5_v2", "mistral_large_4")),
        *map(_gemma, ("gemma4", "gemma4_v5", "gemma4_v9")),
    ]
}
MODELS = MAIN | OTHERS

TYPES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "note": {"type": ["string", "null"]},
    "options": {"$ref": "#/$defs/Options"},
    "ratio": {"type": "number"},
}
PARAMETERS = {
    "type": "object",
    "properties": dict(sorted(TYPES.items())),
    "$defs": {"Options": {"type": "object"}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "d", "parameters": PARAMETERS}}
    for name in ("look_up", "fs.read-file")
]
USER = {"role": "user", "content": "Hi"}


@cache
def folder_of(name, has_ids=True):
    """Without `has_ids`, only the EOS tokens have ids, and every other marker is text."""
    model, folder = MODELS[name], Path(_FOLDERS.name) / f"{name}-{has_ids}"
    tokenizer = AutoTokenizer.from_pretrained(_probe())
    special = [*model.eos.split(), *model.bos.split(), *(model.special.split() if has_ids else ())]
    tokenizer.add_tokens([AddedToken(t, special=True, normalized=False) for t in special], True)
    plain = model.plain.split() if has_ids else ()
    tokenizer.add_tokens([AddedToken(t, special=False, normalized=False) for t in plain])
    tokenizer.eos_token, tokenizer.bos_token = special[0], model.bos or None
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    eos = tokenizer.convert_tokens_to_ids(model.eos.split())
    config = {"model_type": "llama", "vocab_size": len(tokenizer), "eos_token_id": eos}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 20}))
    return folder


@cache
def checkpoint_of(name, has_ids=True):
    return Checkpoint.load(folder_of(name, has_ids))


@cache
def _probe():
    return write_probe(Path(_FOLDERS.name) / "probe")


def call(arguments, name="look_up", number=0):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def results_of(turn, text="Found"):
    return [
        {"role": "tool", "tool_call_id": c["id"], "content": text}
        for c in turn.get("tool_calls", ())
    ]


def by_the_template(name, messages, tools=TOOLS, add_generation_prompt=True):
    """The text that transformers gives, with no part of Endstop."""
    model, messages = MODELS[name], json.loads(json.dumps(messages))
    for each in (c["function"] for m in messages for c in m.get("tool_calls", ())):
        if model.text_arguments:
            each["arguments"] = json.dumps(each["arguments"], ensure_ascii=False)
    options = {"add_generation_prompt": add_generation_prompt, **model.arguments}
    tokenizer = checkpoint_of(name).tokenizer
    return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)


def as_sampled(name, turn, prompt=None):
    """What a model that follows the template would write for this turn, through its EOS."""
    form = checkpoint_of(name).chat_format.family.reasoning
    first = by_the_template(name, [USER])
    whole = by_the_template(name, [USER, turn, *results_of(turn)], add_generation_prompt=False)
    text = whole[len(os.path.commonprefix([first, whole])) :]  # noqa: RUF071
    if not whole.startswith(first):  # the prompt opens reasoning, and a history has none
        start = first.rindex(form.opener.strip())
        text = whole[start:].removeprefix(form.opener).removeprefix(form.closer)
        text = f"{turn.get('reasoning_content', '')}{form.closer}{text}"
    eos = MODELS[name].eos.split()
    ends = [text.index(each) + len(each) for each in eos if each in text]
    text = text[: min(ends)] if ends else text + "<|user|>"  # GLM's turns have no closer

    def opens(prompt):
        return prompt.rstrip().endswith(form.opener.strip())

    if prompt is None or opens(prompt) == opens(first):
        return text
    if opens(first):
        return form.opener + text
    return text.removeprefix(form.opener) if text.startswith(form.opener) else form.closer + text


def completion_of(checkpoint, prompt, text):
    token_ids = checkpoint.encode(text)
    is_eos = token_ids[-1] in checkpoint.eos_token_ids
    return Completion(
        text=text,
        token_ids=token_ids,
        prompt_token_ids=list(prompt),
        finish_reason="stop" if is_eos else "length",
        stop_reason=token_ids[-1] if is_eos else None,
    )
