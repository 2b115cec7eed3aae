"""Prime Intellect's `renderers` writes and reads these families by hand, and is the oracle here."""

import pytest
from renderers import configs, create_renderer

from endstop import Conversation
from tests.chat.test_round_trip import rounds
from tests.support.families import MODELS, TOOLS, as_sampled, checkpoint_of, completion_of

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ChatWarning")
CONFIGS = {
    "qwen3": configs.Qwen3RendererConfig(),
    "qwen3_5_think": configs.Qwen35RendererConfig(enable_thinking=True),
    "qwen3_6": configs.Qwen36RendererConfig(enable_thinking=True),
    "nemotron_3_nano": configs.Nemotron3RendererConfig(),
    "llama3_1": configs.Llama3RendererConfig(),
    "deepseekv3": configs.DeepSeekR1RendererConfig(),
    "glm4moe": configs.GLM45RendererConfig(),
    "glm5": configs.GLM5RendererConfig(),
    "glm5_1": configs.GLM51RendererConfig(),
    "qwen3_8": configs.Qwen38RendererConfig(enable_thinking=True),
    "glm5_3": configs.GLM53RendererConfig(),
    "nemotron_3_ultra": configs.Nemotron3UltraRendererConfig(),
    "nemotron_3_5_lightning": configs.Nemotron35RendererConfig(),
    "gemma4_v10": configs.Gemma4RendererConfig(enable_thinking=True),
}


def is_read_otherwise(name, turn):
    """Where it differs, the template's own text does not come back as the message that gave it."""
    values = [
        each for c in turn.get("tool_calls", ()) for each in c["function"]["arguments"].items()
    ]
    has_bare_values = not name.startswith(("gemma", "llama", "deepseek")) and name != "qwen3"
    prints_python = name.startswith(("qwen3_5", "nemotron"))
    return any(
        value == "</tool_call>"  # it ends the call there
        or (has_bare_values and value == " padded\n")  # it trims strings
        or (has_bare_values and key == "note" and value is not None)  # string or null: it gives 12
        or (prints_python and isinstance(value, bool | None))  # it leaves True and None as strings
        for key, value in values
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_prompts_messages_and_bridges_agree(name):
    checkpoint, messages_compared, bridges_compared = checkpoint_of(name), 0, 0
    theirs = create_renderer(checkpoint.tokenizer, CONFIGS[name])
    options = {"tools": TOOLS, "chat_template_kwargs": MODELS[name].arguments}
    for seed in range(12):
        messages, *turns = rounds(name, seed)
        chat = Conversation(checkpoint, messages, **options)
        assert chat.token_ids == theirs.render_ids(
            messages, tools=TOOLS, add_generation_prompt=True
        )
        for turn, then in turns:
            prompt = chat.token_ids
            text = as_sampled(name, turn, checkpoint.text_of(prompt))
            done = completion_of(checkpoint, prompt, text)
            ours = checkpoint.chat_format.parse(done, tools=TOOLS)
            other = theirs.parse_response(done.token_ids, prompt_ids=prompt, tools=TOOLS)
            if not is_read_otherwise(name, turn):
                messages_compared += 1
                assert (other.reasoning_content or "").strip() == ours.reasoning
                assert other.content.strip() == ours.content.strip()
                calls = [(each.name, each.arguments) for each in other.tool_calls]
                assert calls == [(each.name, each.arguments) for each in ours.tool_calls]
            chat.extend(done, then)
            # It gives up where the template would drop reasoning, which R1's always does.
            if bridged := theirs.bridge_to_next_turn(prompt, done.token_ids, then, tools=TOOLS):
                bridges_compared += 1
                assert bridged.token_ids == chat.token_ids
    assert messages_compared >= 12
    assert bridges_compared >= 24 or name == "deepseekv3"
