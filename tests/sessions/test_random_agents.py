"""Agents that edit, retry, fork and start sub-agents at random, against what was really sampled."""

import json
import random
import re
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count

import pytest

from tests.support.dialects import ROUTES, body_of, in_the_loss, messages_in, user
from tests.support.families import MAIN, MODELS, TOOLS, call
from tests.support.speaker import Speaker, client_of, logprobs_after, turn

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ChatWarning")
MARK = re.compile(r"told\d+x")  # stands for one text of the client's


@dataclass
class Agent:
    messages: list
    tools: list
    sampled: tuple | None = None  # the ids through its last reply, while its history is unedited
    thoughts: set = field(default_factory=set)  # all the reasoning that it was ever given
    was_rendered_bare: bool = False  # then reasoning that it sends later is news, and so an edit


class World:
    def __init__(self, name, seed):
        self.random, self.model, self.marks = random.Random(f"{name} {seed}"), MODELS[name], count()
        self.speaker = Speaker(name, self.say)
        self.agents, self.requests, self.splices = [self.new_agent()], [], 0
        self.sequences_by_text = {}

    def mark(self):
        return f"told{next(self.marks)}x"

    def new_agent(self):
        messages = [{"role": "system", "content": self.mark()}, user(self.mark())]
        return Agent(messages, self.random.choice([TOOLS, TOOLS[:1]]))

    def say(self, prompt):
        """From so few texts that siblings often read alike."""
        choose = self.random.choice
        reasoning = choose(["", f"thought{choose(range(99))}x"])
        if choose([True, False]):
            return turn(choose(["Yes", "No é"]), reasoning)
        arguments = choose([{"text": "a", "ratio": 1.0}, {"count": 1, "flag": True}])
        many = range(min(self.model.most_calls, choose([1, 1, 2])))
        return turn("", reasoning, [call(arguments, number=n) for n in many])

    def step(self, client):
        agent, kind = self.random.choice(self.agents), self.random.random()
        if kind < 0.08:
            self.agents.append(self.new_agent())
        elif kind < 0.22:
            self.agents.append(deepcopy(agent))
        elif kind < 0.34:
            self.edit(agent)
        elif kind < 0.42 and self.requests:
            route, body, dialect, _ = self.random.choice(self.requests)
            newest = next(each[3] for each in reversed(self.requests) if each[:2] == (route, body))
            again = client.post(route, json=body, headers={"x-stainless-retry-count": "1"})
            assert messages_in(dialect, again.text) == newest
        else:
            self.call(client, agent)

    def edit(self, agent):
        message, kind = self.random.choice(agent.messages), self.random.random()
        if kind < 0.2:  # a compaction
            agent.messages[1:] = [user(self.mark())]
        elif kind < 0.35:
            agent.messages += [turn(self.mark()), user(self.mark())]  # a turn that was made up
            agent.sampled = None
        elif "tool_calls" in message:
            message["tool_calls"][0]["function"]["arguments"] = json.dumps({"text": self.mark()})
        elif "reasoning_content" in message:
            agent.thoughts -= {message["reasoning_content"]}
            message["reasoning_content"] = "other"
            agent.thoughts |= {m.get("reasoning_content") for m in agent.messages}
        else:
            message["content"] = self.mark()
        agent.sampled = None

    def rewritten(self, messages):
        """As clients do, with no change of meaning."""
        messages, drops, renames = deepcopy(messages), *(self.random.random() < 0.4 for _ in "ab")
        for message in messages:
            if drops and message.get("reasoning_content") != "other":
                message.pop("reasoning_content", None)
            for each in message.get("tool_calls", ()):
                arguments = json.loads(each["function"]["arguments"].replace("1.0", "1"))
                text = json.dumps(
                    dict(reversed(arguments.items())), indent=self.random.choice([None, 1])
                )
                each["function"]["arguments"], each["id"] = text, each["id"] + "b" * renames
            if "tool_call_id" in message:
                message["tool_call_id"] += "b" * renames
        return messages

    def call(self, client, agent):
        choose, before = self.random.choice, len(self.speaker.said)
        dialect = choose(list(ROUTES))
        fields = {"stream": choose([True, False]), "max_tokens": choose([4000] * 5 + [4, 12])}
        fields |= {"n": choose([1, 1, 3])} if dialect == "chat" else {}
        fields["chat_template_kwargs"] = self.model.arguments
        body = body_of(dialect, sent := self.rewritten(agent.messages), agent.tools, **fields)
        reply = client.post(route := f"/sessions/s{ROUTES[dialect]}", json=body)
        assert reply.status_code == 200, reply.text
        self.requests.append((route, body, dialect, replies := messages_in(dialect, reply.text)))
        said = self.speaker.said[before:]
        if not self.check_prompt(agent, said[0][0], "reads like several" in reply.text):
            pairs = zip(sent, agent.messages, strict=True)
            agent.was_rendered_bare |= any(own.keys() != whole.keys() for own, whole in pairs)

        index = choose(range(len(replies)))
        message, agent.sampled = deepcopy(replies[index]), sum(said[index], ())
        agent.thoughts.add(message.get("reasoning_content"))
        results = [
            {"role": "tool", "tool_call_id": each["id"], "content": self.mark()}
            for each in message.get("tool_calls", ())
        ]
        agent.messages += [message, *(results or [user(self.mark())])]
        for each, sampled in zip(replies, said, strict=True):
            self.sequences_by_text.setdefault(_reads_as(each), set()).add(sum(sampled, ()))

    def check_prompt(self, agent, prompt, is_ambiguous):
        """It holds this agent's texts and no other's. Returns whether it has its last ids."""
        text = self.speaker.checkpoint.text_of(prompt)
        assert MARK.findall(text) == MARK.findall(json.dumps(agent.messages))
        assert set(re.findall(r"thought\d+x", text)) <= {
            found for each in agent.thoughts for found in re.findall(r"thought\d+x", each or "")
        } | set(re.findall(r"thought\d+x", json.dumps(agent.messages)))
        if agent.sampled and prompt[: len(agent.sampled)] == agent.sampled:
            self.splices += 1
            return True
        if agent.sampled and not agent.was_rendered_bare:
            last = next(each for each in reversed(agent.messages) if each["role"] == "assistant")
            assert is_ambiguous
            assert len(self.sequences_by_text[_reads_as(last)]) > 1
        return False


def _reads_as(message):
    arguments = [
        json.loads(each["function"]["arguments"]) for each in message.get("tool_calls", ())
    ]
    return message["content"].strip(), json.dumps(arguments, sort_keys=True)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", MAIN)
def test_each_sampled_token_is_in_the_loss_once_after_its_own_prefix(name, seed):
    world = World(name, seed)
    with client_of(world.speaker) as client:
        for _ in range(60):
            world.step(client)
        trajectories = client.get("/sessions/s").json()["trajectories"]
    assert in_the_loss(trajectories) == sorted(world.speaker.said)
    for each in trajectories:
        expected = logprobs_after([], each["token_ids"])
        assert each["logprobs"] == [p * m for p, m in zip(expected, each["loss_mask"], strict=True)]
    assert world.splices > 5
    assert len(trajectories) > 3
