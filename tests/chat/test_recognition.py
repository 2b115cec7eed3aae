"""Where a family comes from: a response template, the user, or Mistral's own files."""

import json
import pickle
import shutil
from dataclasses import asdict
from pathlib import Path

import mistral_common
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from trl import chat_template_utils as trl

from endstop import LLM, ChatWarning, Checkpoint, Conversation, Request, SettingError
from endstop.chat.families import FAMILIES
from endstop.diagnose.round_trip import round_trip
from tests.support.families import (
    TEMPLATES,
    TOOLS,
    USER,
    call,
    completion_of,
    folder_of,
    results_of,
)
from tests.support.scripted import ScriptedBackend

OWN = {"calls": {"opener": "<run>", "bodies": ["$name $arguments"], "closer": "</run>"}}


def with_response_template(tmp_path, probe_folder, template):
    shutil.copytree(probe_folder, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"response_template": template}))
    return Checkpoint.load(tmp_path)


def read(checkpoint, text):
    message = checkpoint.chat_format.parse(checkpoint.encode(text), tools=TOOLS)
    return message.reasoning, message.content, [(c.name, c.arguments) for c in message.tool_calls]


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *(("qwen3", "qwen2.5"), ("qwen3_5", "nemotron3"), ("glm4moe", "glm"), ("llama3", "llama3")),
        *(("gptoss", "gpt-oss"), ("gemma4", "gemma4"), ("deepseekv3", "deepseek-r1")),
        ("deepseekv3_v5", "deepseek-v3.1"),
    ],
)
def test_a_response_template_wins_over_the_chat_templates_markers(
    tmp_path, probe_folder, name, family
):
    checkpoint = with_response_template(tmp_path, probe_folder, getattr(trl, f"{name}_template"))
    assert checkpoint.chat_format.family.name == family


def test_a_response_template_of_no_known_family_is_read_through_transformers(
    tmp_path, probe_folder
):
    checkpoint = with_response_template(tmp_path, probe_folder, trl.lfm2_2_5_template)
    calls = "<|tool_call_start|>[look_up(text='7'), look_up(count=7)]<|tool_call_end|>"
    expected = [("look_up", {"text": "7"}), ("look_up", {"count": 7})]
    assert read(checkpoint, f"<think>hm</think>So{calls}") == ("hm", "So", expected)
    with LLM(checkpoint, ScriptedBackend(b"")) as llm:
        [error] = llm.generate(
            Request([USER], tools=[{"name": "f"}], tool_choice="required"), return_exceptions=True
        )
    assert "chat_format" in str(error)


def test_a_response_templates_own_markers_are_taken(tmp_path, probe_folder):
    fields = {
        "thinking": {"open": "<plan>", "close_pattern": r"</plan>\s*"},
        "tool_calls": {"open": "[[", "close": "]]", "content": "json", "repeats": True},
        "content": {},
    }
    checkpoint = with_response_template(
        tmp_path, probe_folder, {"start_anchor": "A:", "fields": fields}
    )
    text = '<plan>hm</plan>[[{"name": "look_up", "arguments": {"a": "]]"}}]]'
    assert read(checkpoint, text) == ("hm", "", [("look_up", {"a": "]]"})])
    assert checkpoint.chat_format.family.calls.bodies  # so its calls can be forced


def test_a_user_names_a_family_or_gives_one(probe_folder, endstop, tmp_path):
    assert (
        Checkpoint.load(probe_folder, chat_format="Qwen3 Coder").chat_format.family.name
        == "qwen3-coder"
    )
    for family in FAMILIES:  # each is plain data
        given = json.dumps(asdict(family))
        assert Checkpoint.load(probe_folder, chat_format=given).chat_format.family == family
    checkpoint = pickle.loads(pickle.dumps(Checkpoint.load(probe_folder, chat_format=OWN)))
    assert read(checkpoint, '<run>look_up {"a": 1}</run>')[2] == [("look_up", {"a": 1})]
    with LLM(checkpoint) as llm:
        tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}]
        [done] = llm.generate(
            Request([USER], tools=tools, tool_choice={"function": {"name": "f"}}), greedy=True
        )
    assert done.message.tool_calls[0].raw.startswith("<run>f ")
    (tmp_path / "family.json").write_text(json.dumps(OWN))
    done = endstop("doctor", probe_folder, "--chat-format", f"@{tmp_path / 'family.json'}")
    assert "render ok, parse fails" in done.out


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("qwen4", "Did you mean"),
        ("{", "Cannot read"),
        ({"calls": {"bodies": ["$name"]}}, "needs .name and .arguments"),
        (OWN | {"signz": []}, "signz"),
        ({"fields": {}}, "non-empty"),
    ],
)
def test_a_bad_family_is_named(probe_folder, given, message):
    with pytest.raises(SettingError, match=message):
        Checkpoint.load(probe_folder, chat_format=given)


def test_an_unknown_format_warns_with_the_way_out(endstop):
    template = (TEMPLATES / "olmo3_instruct.jinja").read_text()
    checkpoint = Checkpoint.load(folder_of("qwen3"), chat_template=template)
    with pytest.warns(ChatWarning, match="chat_format"):
        checkpoint.render(Request([USER], tools=TOOLS))
    done = endstop("doctor", folder_of("qwen3"), "--chat-template", template, "--json")
    found = json.loads(done.out)
    assert (found["family"], found["round_trip"]["render"]) == ("unknown", "ok")
    assert "<function_calls>" in found["round_trip"]["parse"]


@pytest.mark.parametrize(("name", "marker"), [("gptoss", "<|call|>"), ("qwen3", "<|im_end|>")])
def test_an_end_marker_that_no_file_declares_warns_when_it_is_used(tmp_path, name, marker, recwarn):
    shutil.copytree(folder_of(name), tmp_path, dirs_exist_ok=True)
    eos = {"eos_token": "<|return|>" if name == "gptoss" else "<|endoftext|>"}
    for file, change in [("config.json", {"eos_token_id": None}), ("tokenizer_config.json", eos)]:
        (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    backend = ScriptedBackend(b"ab")
    backend.context_length = 4096
    with LLM(tmp_path, backend, params={"max_tokens": 1}) as llm:
        tools = [{"type": "function", "function": {"name": "look_up"}}]
        request = Conversation(llm.checkpoint, [USER], tools=tools).request()
        llm.generate(request, stop_token_ids=llm.checkpoint.encode(marker))
        llm.generate("no chat")
        assert [each for each in recwarn if each.category is ChatWarning] == []
        with pytest.warns(ChatWarning, match="no file declares") as seen:
            llm.generate(request)
    assert marker in str(seen[0].message)


@pytest.fixture(scope="module")
def tekken(tmp_path_factory):
    folder, data = (
        tmp_path_factory.mktemp("tekken"),
        Path(mistral_common.__file__).with_name("data"),
    )
    shutil.copy(data / "tekken_240718.json", folder / "tekken.json")
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral", "eos_token_id": 2}))
    return folder


@pytest.mark.parametrize("has_tokenizer_json", [False, True])
def test_tekken_gives_the_ids_of_mistrals_own_library(tekken, tmp_path, has_tokenizer_json):
    checkpoint, theirs = (
        Checkpoint.load(tekken),
        MistralTokenizer.from_file(str(tekken / "tekken.json")),
    )
    if has_tokenizer_json:
        checkpoint.tokenizer.save_pretrained(tmp_path)
        shutil.copytree(tekken, tmp_path, dirs_exist_ok=True)
        checkpoint = Checkpoint.load(tmp_path)
    text = "'The' 1234 é界/\n\n  x"
    assert checkpoint.render(text) == theirs.instruct_tokenizer.tokenizer.encode(text, True, False)
    assert checkpoint.chat_format.family.name == "mistral-v3"
    assert round_trip(checkpoint) == {"render": None, "parse": None, "bridge": None}

    turn = {"role": "assistant", "tool_calls": [call('{"text": "é"}'), call("{}", number=1)]}
    asked = ChatCompletionRequest.from_openai([USER, turn, *results_of(turn)], tools=TOOLS[:1])
    whole = theirs.encode_chat_completion(asked).tokens
    chat = Conversation(checkpoint, [USER], tools=TOOLS[:1])
    sampled = whole[len(chat.token_ids) : whole.index(2) + 1]
    chat.extend(
        completion_of(checkpoint, chat.token_ids, checkpoint.text_of(sampled)), results_of(turn)
    )
    assert [each["id"] for each in chat.messages[1]["tool_calls"]] == ["call00000", "call00001"]
    assert chat.token_ids == whole


@pytest.mark.parametrize(
    ("version", "family"), [("v7", "mistral-v3"), ("v11", "mistral-v11"), ("v13", "mistral")]
)
def test_mistrals_templates_of_each_tokenizer_version(version, family):
    from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
    from mistral_common.tokens.tokenizers.base import TokenizerVersion

    options = False, False, False, None, False, True, None, None, None
    template = generate_chat_template(False, TokenizerVersion(version), *options)
    checkpoint = Checkpoint.load(folder_of("mistral_large_4"), chat_template=template)
    assert checkpoint.chat_format.family.name == family
    assert round_trip(checkpoint) == {"render": None, "parse": None, "bridge": None}
