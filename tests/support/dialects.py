"""One chat in each dialect, as a client would spell it and read its reply. No SDK takes part."""

import json

ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
LIMITS = {"chat": "max_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}


def body_of(dialect, messages, tools=(), max_tokens=4000, **fields):
    """`messages` and `tools` are in the shape of chat completions."""
    functions = [tool["function"] for tool in tools]
    if dialect == "chat":
        body = {"messages": messages, "tools": list(tools)}
    elif dialect == "responses":
        items = [item for message in messages for item in _items(message)]
        body = {"input": items, "tools": [{"type": "function", **each} for each in functions]}
    else:
        system = [{"type": "text", "text": m["content"]} for m in messages if m["role"] == "system"]
        body = {
            "system": system,
            "messages": [_anthropic(each) for each in messages if each["role"] != "system"],
            "tools": [
                {
                    "name": f["name"],
                    "description": f["description"],
                    "input_schema": f["parameters"],
                }
                for f in functions
            ],
        }
    return body | {LIMITS[dialect]: max_tokens} | fields


def _items(message):
    if message["role"] == "tool":
        answered = {"call_id": message["tool_call_id"], "output": message["content"]}
        yield {"type": "function_call_output", **answered}
        return
    if reasoning := message.get("reasoning_content"):
        parts = [{"type": "reasoning_text", "text": reasoning}]
        yield {"type": "reasoning", "id": "rs_1", "summary": [], "content": parts}
    if message["content"] or not message.get("tool_calls"):
        kind = "output_text" if message["role"] == "assistant" else "input_text"
        yield {"role": message["role"], "content": [{"type": kind, "text": message["content"]}]}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _anthropic(message):
    if message["role"] == "tool":
        result = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
        return {"role": "user", "content": [{"type": "tool_result", **result}]}
    blocks = []
    if reasoning := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": "x"})
    if message["content"]:
        blocks.append({"type": "text", "text": message["content"]})
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {"role": message["role"], "content": blocks}


def events_in(text):
    lines = text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def messages_in(dialect, text):
    """Each choice of a reply, whole or streamed, as an assistant's message."""
    events = [json.loads(text)] if text.startswith("{") else events_in(text)
    assert not any(event.get("error") for event in events), text
    said = {}

    def add(index=0, content=None, reasoning=None, calls=()):
        message = said.setdefault(index, {"role": "assistant", "content": ""})
        message["content"] += content or ""
        if reasoning:
            message["reasoning_content"] = message.get("reasoning_content", "") + reasoning
        for call_id, name, arguments in calls:
            call = {"id": call_id, "type": "function"}
            call["function"] = {"name": name, "arguments": arguments}
            message.setdefault("tool_calls", []).append(call)

    if dialect == "chat":
        for choice in (choice for event in events for choice in event["choices"]):
            part = choice.get("message") or choice["delta"]
            calls = [(c["id"], *c["function"].values()) for c in part.get("tool_calls", ())]
            add(choice["index"], part.get("content"), part.get("reasoning"), calls)
    elif dialect == "responses":
        for item in events[-1].get("response", events[-1])["output"]:
            if item["type"] == "function_call":
                add(calls=[(item["call_id"], item["name"], item["arguments"])])
            else:
                key = "content" if item["type"] == "message" else "reasoning"
                add(**{key: item["content"][0]["text"]})
    else:
        assert events[-1]["type"] in ("message", "message_stop"), text
        for part in events[0].get("content") or [
            e.get("content_block") or e.get("delta", {}) for e in events
        ]:
            add(content=part.get("text"), reasoning=part.get("thinking"))
            if part.get("type") == "tool_use":
                add(calls=[(part["id"], part["name"], json.dumps(part["input"]))])
            elif "partial_json" in part:
                said[0]["tool_calls"][-1]["function"]["arguments"] = part["partial_json"]
    return [said[index] for index in sorted(said)]


def ask(client, dialect, messages, tools=(), session="s", headers=None, **fields):
    """The first choice's message. `client` is like httpx's."""
    route = f"/sessions/{session}" * bool(session) + ROUTES[dialect]
    reply = client.post(route, json=body_of(dialect, messages, tools, **fields), headers=headers)
    assert reply.status_code == 200, reply.text
    return messages_in(dialect, reply.text)[0]


def user(content):
    return {"role": "user", "content": content}


def in_the_loss(trajectories):
    """Each turn that counts, as its prefix and its ids. The masks must say the same."""
    found = []
    for each in trajectories:
        token_ids, mask = each["token_ids"], [0] * len(each["token_ids"])
        for start, end in ((t["start"], t["end"]) for t in each["turns"] if t["in_loss"]):
            found.append((tuple(token_ids[:start]), tuple(token_ids[start:end])))
            mask[start:end] = [1] * (end - start)
        assert each["loss_mask"] == mask
        assert not any(p for p, counts in zip(each["logprobs"], mask, strict=True) if not counts)
    return sorted(found)
