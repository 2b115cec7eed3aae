"""Bounds what a reply repeats of its request, since a small body can ask for gigabytes of it."""

from endstop.contract.errors import SettingError
from endstop.contract.params import SamplingParams
from endstop.server.bodies import ChatBody, CompletionBody, Streamable

MAX_REPEATED_TOKENS = 1 << 24


def prompt_repeats(body: Streamable, params: SamplingParams) -> int:
    """About how many times each choice shows each token of its prompt, or one in its place."""
    if params.prompt_logprobs is not None:
        return 1 + params.prompt_logprobs
    if isinstance(body, CompletionBody):
        return int(bool(body.echo or body.return_token_ids))
    if isinstance(body, ChatBody):
        return int(bool(body.return_token_ids if body.stream else body.logprobs))
    return 0


def check_repeats(count: int) -> None:
    if count > MAX_REPEATED_TOKENS:
        raise SettingError(
            f"The reply would repeat {count:,} tokens of prompts, their logprobs or settings; the "
            f"limit is {MAX_REPEATED_TOKENS:,}. Send fewer prompts, or lower n or prompt_logprobs."
        )
