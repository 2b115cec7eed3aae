import pickle

import numpy as np
import pydantic
import pytest

from endstop import SamplingParams as P
from endstop import SettingError
from endstop.contract.layers import resolve


def nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth - 1):
        schema = {"type": "object", "properties": {"a": schema}}
    return schema


def cyclic():
    schema = {}
    schema["items"] = schema["contains"] = schema
    return schema


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_tokens": 0}, "max_tokens should be greater than or equal to 1"),
        ({"max_tokens": True}, "max_tokens should be a number"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"min_tokens": 3, "max_tokens": 2}, r"min_tokens \(3\) is above max_tokens \(2\)"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "one setting"),
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": -2}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"min_p": 1.5}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop": ""}, "empty string"),
        ({"stop": [5]}, "stop should be a valid string"),
        ({"stop": "\ud800"}, "stop"),
        ({"stop": map(str, range(257))}, "limit is 256"),
        ({"stop": "é" * 513}, "1,024 bytes"),
        ({"stop_token_ids": range(1025)}, "limit is 1,024"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"n": 1025}, "1024"),
        ({"beam_width": 65}, "64"),
        ({"logprobs": 101}, "100"),
        ({"logprobs_mode": "raw_logits"}, "'raw', 'tempered' or 'processed'"),
        ({"regex": "a" * (2**20 + 1)}, "1 MiB"),
        ({"json_schema": nested(65)}, "limit of 64"),
        ({"json_schema": "[" * 100_000}, "limit of 64"),
        ({"json_schema": cyclic()}, "limit"),
        ({"json_schema": "{oops"}, "not JSON"),
        ({"choice": []}, "at least one"),
        ({"choice": "yes"}, "choice should be a list"),
        ({"regex": "a", "choice": ["a"]}, "only one of regex and choice"),
        ({"extra": {"stop_strings": ["a"]}}, "may not restate 'stop_strings'"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"stop_string": None}, "Did you mean 'stop_strings'"),
    ],
)
def test_bad_values_name_their_cause(settings, message):
    with pytest.raises(SettingError, match=message) as caught:
        P(**settings)
    assert len(str(caught.value)) < 300


def test_values_at_the_limits_are_taken():
    params = P(stop=[f"{i:1024}" for i in range(256)], stop_token_ids=range(1024), n=1024)
    assert (len(params.stop), len(params.stop_token_ids)) == (256, 1024)
    assert P(json_schema=nested(64)).json_schema == nested(64)


def test_other_spellings_and_types():
    class Answer(pydantic.BaseModel):
        value: int

    assert P(max_new_tokens=np.int64(3), stop_strings="x", min_new_tokens=None) == P(
        max_tokens=3, stop=["x"]
    )
    assert P(logit_bias={"5": 1000}).logit_bias == {5: 100}
    assert P(logprobs_mode="processed_logprobs").logprobs_mode == "processed"
    assert P(json_schema=Answer).json_schema["required"] == ["value"]


def test_a_layer_survives_pickling_with_what_it_gives():
    assert pickle.loads(pickle.dumps(P(temperature=1, stop="a"))).given() == {
        "temperature": 1,
        "stop": ("a",),
    }


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([P(temperature=0.5, top_p=0.9), P(temperature=1)], P(top_p=0.9)),
        ([P(top_k=5), P(top_k=None)], P(top_k=5)),
        ([P(top_k=5), P(top_k=-1)], P()),
        ([P(top_k=5), P(top_k=0)], P()),
        ([P(stop="a", stop_token_ids=1), P(stop=["b", "a"])], P(stop=["a", "b"], stop_token_ids=1)),
        ([P(stop="a"), P(stop=[])], P(stop="a")),
        ([P(regex="a"), P(choice=["b"])], P(choice=["b"])),
        ([P(top_k=1, temperature=2, min_p=0.5)], P(temperature=0)),
        ([P(greedy=True, temperature=2, top_p=0.5)], P(temperature=0)),
        ([P(greedy=True), P(temperature=2)], P(temperature=2)),
        ([P(greedy=True), P(top_p=0.5)], P(temperature=0)),
        ([P(temperature=2), P(greedy=True)], P(temperature=0)),
        ([P(temperature=2, greedy=True), P(greedy=False)], P(temperature=2)),
        ([P(temperature=0.7, top_p=0.9), P(beam_width=2, top_k=-1)], P(beam_width=2)),
    ],
)
def test_layers(layers, expected):
    assert dict(resolve(*layers)) == dict(expected)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([P(min_tokens=5), P(max_tokens=2)], "min_tokens"),
        ([P(stop=map(str, range(256))), P(stop="one more")], "limit is 256"),
        ([P(beam_width=2), P(temperature=0.5)], "temperature=0.5"),
        ([P(beam_width=2, n=3)], "above beam_width"),
    ],
)
def test_layers_that_clash(layers, message):
    with pytest.raises(SettingError, match=message):
        resolve(*layers)
