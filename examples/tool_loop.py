"""A rollout with a tool, kept as exact token ids: python examples/tool_loop.py [MODEL]"""

import sys

from endstop import LLM, Conversation

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Its own template has no place for tools. With a model such as Qwen/Qwen3-0.6B, none is needed.
SMALL_MODELS_TEMPLATE = """\
<|im_start|>system
You may call these functions: {{ tools | tojson }}<|im_end|>
{% for message in messages %}<|im_start|>{% if message.role == "tool" %}user
The result is {{ message.content }}. Tell me that in a sentence.{% else %}{{ message.role }}
{{ message.content }}{% endif %}{% for call in message.tool_calls %}
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
MAX_TURNS = 4


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b


def result_of(call):
    try:
        known = call.status == "ok"
        content = str(multiply(**call.arguments)) if known else f"Error: {call.status}"
    except TypeError as error:
        content = f"Error: {error}"
    return {"role": "tool", "tool_call_id": call.id, "content": content}


def rollout(llm, question):
    chat = Conversation(
        llm.checkpoint,
        [{"role": "user", "content": question}],
        tools=[multiply],
        escape_control_tokens=True,  # a tool's result can then never open a turn of its own
    )
    for turn in range(MAX_TURNS):
        forced = {"tool_choice": "required", "parallel_tool_calls": False} if turn == 0 else {}
        [done] = llm.generate(chat.request(**forced))
        # Failed attempts are answered too. Their status is there for a reward to use.
        results = [result_of(call) for call in done.message.attempts]
        chat.extend(done, results)
        if not results:
            break
    return chat


def main(model=SMALL_MODEL):
    template = SMALL_MODELS_TEMPLATE if model == SMALL_MODEL else None
    params = {"greedy": True, "logprobs": 0, "max_tokens": 400, "thinking_budget": 256}
    with LLM(model, params=params, chat_template=template) as llm:
        chat = rollout(llm, "What is 23 times 19?")
    for message in chat.messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        print(f"{message['role']}:", message["content"], *calls)
    print(f"{sum(chat.loss_mask)} of {len(chat.token_ids)} tokens are in the loss.")
    return chat


if __name__ == "__main__":
    main(*sys.argv[1:])
