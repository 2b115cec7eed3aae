"""What a checkpoint's metadata will do on each engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from endstop.checkpoint import Checkpoint
from endstop.checkpoint.checkpoint import SAMPLING_KEYS
from endstop.contract.params import NEUTRAL
from endstop.diagnose.round_trip import round_trip


@dataclass(frozen=True)
class Remark:
    """A fault breaks generation on some engine. A note is valid, but may surprise."""

    severity: Literal["fault", "note"]
    name: str
    engines: str
    message: str


def end_marker(checkpoint: Checkpoint) -> int | None:
    """The token that the chat template puts after an assistant's last words."""
    return checkpoint.chat_format.bridging.end_marker


def examine(checkpoint: Checkpoint, trip: dict[str, str | None] | None = None) -> list[Remark]:
    """`trip` is its `round_trip`, if the caller has made one."""
    of_chats = _chat_remarks(checkpoint, round_trip(checkpoint) if trip is None else trip)
    return [*_ending_remarks(checkpoint), *of_chats, *_other_remarks(checkpoint)]


def corrected_generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Every engine reads its EOS ids from there. The end of a turn comes first."""
    ids = [end_marker(checkpoint), checkpoint.tokenizer.eos_token_id]
    ids += [checkpoint.chat_format.bridging.call_end_marker]
    ids += sorted(checkpoint.eos_token_ids)
    # With this mark, transformers would rebuild the file from config.json.
    kept = {k: v for k, v in checkpoint.generation_config.items() if k != "_from_model_config"}
    return kept | {"eos_token_id": [token for token in dict.fromkeys(ids) if token is not None]}


def describe_token(checkpoint: Checkpoint, token: int) -> str:
    is_known = token < checkpoint.vocab_size
    return f"{checkpoint.text_of([token])} ({token})" if is_known else f"id {token}"


def _ending_remarks(checkpoint: Checkpoint) -> Iterator[Remark]:
    marker, tokenizer_eos = end_marker(checkpoint), checkpoint.tokenizer.eos_token_id
    ending = tokenizer_eos if marker is None else marker
    if ending is None:
        if not checkpoint.eos_token_ids:
            message = "No file declares an EOS id, so only a limit or a stop ends a sequence."
            yield Remark("fault", "no EOS", "all", message)
        return
    name, sources = describe_token(checkpoint, ending), set(checkpoint.eos_sources.get(ending, ()))
    if not sources:
        message = f"The template ends a turn with {name}, which no file declares as EOS."
        yield Remark("fault", "an end marker that stops nothing", "all", f"{message} Chats run on.")
        return
    if not sources & {"config.json", "config.json text_config", "generation_config.json"}:
        message = (
            f"{name} ends a turn, but neither config.json nor generation_config.json declares it. "
            "A grammar masks it, so open-ended ones run to the token limit."
        )
        yield Remark("fault", "a grammar that cannot end", "SGLang, and Dynamo over it", message)
    elif checkpoint.generation_config and not sources & {"tokenizer", "generation_config.json"}:
        message = f"{name} ends a turn, but only config.json declares it, which they do not read."
        yield Remark("fault", "an end marker that stops nothing", "vLLM, TensorRT-LLM", message)
    if "tokenizer" not in sources:
        message = f"They stop on the tokenizer's EOS alone. Give {name} in stop_token_ids."
        yield Remark("note", "the tokenizer's EOS is not enough", "NeMo-RL, Megatron 0.19", message)


def _chat_remarks(checkpoint: Checkpoint, trip: dict[str, str | None]) -> Iterator[Remark]:
    chat_format = checkpoint.chat_format
    marker = chat_format.bridging.call_end_marker
    if marker is not None and marker not in {*checkpoint.eos_token_ids, end_marker(checkpoint)}:
        name = describe_token(checkpoint, marker)
        message = f"The template ends a tool call with {name}, which no file declares as EOS."
        yield Remark("fault", "an end marker that stops nothing", "all", f"{message} Calls run on.")
    if chat_format.is_unknown and chat_format.template.traits.with_a_call:
        message = "Its calls stay in the content. Name its family or describe it, as --chat-format."
        yield Remark("note", "an unknown format of tool calls", "Endstop", message)
    for step, problem in trip.items():
        if problem:
            yield Remark("note", f"a chat fails to {step}", "Endstop", problem)


def _other_remarks(checkpoint: Checkpoint) -> Iterator[Remark]:
    for token in sorted(checkpoint.eos_sources.keys() - checkpoint.eos_token_ids):
        message = f"EOS id {token} is outside the model's vocabulary, so it is never sampled."
        yield Remark("fault", "an EOS outside the vocabulary", "all", message)
    given = {name: checkpoint.generation_config.get(name) for name in SAMPLING_KEYS}
    values = ", ".join(f"{k} {v}" for k, v in given.items() if v not in (None, NEUTRAL[k] or 0))
    if values:
        engines = "vLLM's and SGLang's OpenAI routes, Megatron's server"
        message = f"generation_config.json gives {values} to requests that leave them out."
        yield Remark("note", "sampling defaults", engines, message)
    pads = [checkpoint.tokenizer.pad_token_id, checkpoint.generation_config.get("pad_token_id")]
    if pad := [t for t in pads if isinstance(t, int) and t in checkpoint.eos_token_ids]:
        name = describe_token(checkpoint, pad[0])
        message = f"{name} is both. Stripping pads drops the last token."
        yield Remark("note", "pad equals EOS", "trainers", message)
