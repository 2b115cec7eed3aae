"""Sessions of SmolLM2 on the embedded engine."""

import json

import anthropic
import openai
from pydantic import BaseModel

from examples import record_agent
from tests.support.dialects import user
from tests.support.models import smol_folder
from tests.support.rescoring import check_an_editing_agent
from tests.support.served import served


class City(BaseModel):
    city: str


def test_transformers_gives_the_recorded_logprobs_and_the_sdks_get_their_schema(endstop):
    with served(smol_folder()) as server:
        check_an_editing_agent(server.url, lambda: endstop("export", server.url).records)
        asked = {"model": "", "extra_body": {"greedy": True, "max_tokens": 40}}
        messages = [user("Name the capital of France.")]
        client = anthropic.Anthropic(base_url=server.url, api_key="none")
        by_anthropic = client.messages.parse(
            **asked, max_tokens=40, messages=messages, output_format=City
        )
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        by_openai = client.responses.parse(**asked, input=messages, text_format=City)
    assert by_openai.output_parsed == by_anthropic.parsed_output == City(city="Paris")


def test_the_example(tmp_path):
    record_agent.main(output := tmp_path / "out.jsonl", smol_folder())
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row["session_id"] for row in rows] == ["rollout-0", "rollout-1", "rollout-2"]
    for row in rows:
        assert row["reward"] == 1 or (row["reward"], len(row["turns"])) == (0, 4)
        assert sum(row["loss_mask"]) == sum(each["end"] - each["start"] for each in row["turns"])
