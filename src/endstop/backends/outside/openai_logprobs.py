"""The logprobs of OpenAI's completions route."""

from typing import Any

from endstop.backends.outside.connection import likeliest
from endstop.backends.outside.server_connection import Reading


def token_id_in(name: str) -> int:
    return int(name.removeprefix("token_id:"))


def read_named_logprobs(logprobs: dict[str, Any], reading: Reading) -> None:
    """From a server that was asked to name tokens as `token_id:N`."""
    reading.logprobs += logprobs["token_logprobs"]
    for row in logprobs["top_logprobs"] if reading.top_count else ():
        # Dynamo writes each row in the chat layout.
        named = row if isinstance(row, dict) else {each["token"]: each["logprob"] for each in row}
        pairs = [(token_id_in(name), value) for name, value in named.items()]
        reading.top_logprobs.append(likeliest(pairs, reading.top_count or 0))
