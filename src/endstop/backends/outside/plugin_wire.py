"""What Endstop and its plug-in inside an engine say to each other. It is all plain data.

The engine is sent a greedy request, with an `Order` as JSON text among its custom parameters. The
plug-in replaces each token, and answers with one *record* a token, where the engine would put its
sampling mask. So a token that the plug-in did not draw cannot pass for one that it did.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from endstop.contract import limits
from endstop.contract.completion import ranked
from endstop.contract.errors import ALL_BANNED, NOT_FINITE, EngineError, SamplingError, engine_fault
from endstop.contract.params import SAMPLING_VALUES, SamplingParams
from endstop.contract.sample import Chunk

PROTOCOL = 1
ORDER_KEY = "endstop_sampler"
HELLO = "hello"  # in place of an order. vLLM's plug-in refuses it with `GREETING` and its protocol.
GREETING = "Endstop's plug-in is here, with protocol"
# The settings that the plug-in upholds. The engine gets them at their neutral values.
SETTINGS = (
    *SAMPLING_VALUES,
    *("seed", "min_tokens", "logprobs", "logprobs_mode", "return_kept_sets"),
)

# A record is int32: this header, then the top ids, their logprobs and the kept ids. Logprobs are
# the bits of a float32. `KEPT_COUNT` is -1 for a set that is too large.
MARK, TOKEN, LOGPROB, TOP_COUNT, KEPT_COUNT, HEADER_WIDTH = range(6)
RECORD_MARK = -PROTOCOL  # no mask of an engine's own has a negative id
PLUGIN_FAILED = -3  # in place of a token, beside the sampler's own failures
_FAILURES = {
    -1: NOT_FINITE,
    -2: ALL_BANNED,
    PLUGIN_FAILED: "Endstop's plug-in could not sample this request. Check the engine's log.",
}

_Count = Annotated[int, msgspec.Meta(ge=0)]
# The contract's limits, with room for EOS ids, a word's second spelling and special tokens.
_StopIds = Annotated[list[_Count], msgspec.Meta(max_length=2 * limits.MAX_STOP_TOKEN_IDS)]
_Word = Annotated[
    tuple[_Count, ...], msgspec.Meta(min_length=1, max_length=2 * limits.MAX_BAD_WORD_BYTES)
]


class Order(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """How one request is to be sampled."""

    protocol: int
    settings: dict[str, Any]
    resumed: _Count = 0  # how many of the prompt's last tokens are the sample's own output
    stop_set: _StopIds = []
    ending_ids: _StopIds = []
    bad_word_ids: Annotated[list[_Word], msgspec.Meta(max_length=4 * limits.MAX_BAD_WORDS)] = []
    has_grammar: bool = False  # whether the engine masks this request's logits
    allowed: bytes | None = None  # a bit for each id, for the first token
    forced: list[_Count] = []  # from the first new token on

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()


def check_protocol(protocol: object, description: str) -> None:
    if protocol != PROTOCOL:
        raise EngineError(
            f"The plug-in of {description} speaks protocol {protocol!r:.20}, and this Endstop "
            f"{PROTOCOL}. Install the same release of Endstop on both sides."
        )


def read_records(chunk: Chunk, params: SamplingParams) -> SamplingError | None:
    """Replace the chunk's records by what they hold. Its ids are cut before a failed token."""
    records: Sequence[Any] = chunk.kept_sets or ()
    if len(records) != len(chunk.token_ids) or any(each[:1] != [RECORD_MARK] for each in records):
        raise engine_fault(
            "The engine gave tokens that Endstop's plug-in did not draw. Check that each of its "
            "workers has Endstop installed, and ENDSTOP_PLUGIN=1."
        )
    logprobs, tops, kept_sets, failure = [], [], [], None
    for place, record in enumerate(records):
        if record[TOKEN] < 0:
            failure = SamplingError(_FAILURES[record[TOKEN]])
            del chunk.token_ids[place:]
            chunk.routed_experts = chunk.routed_experts and chunk.routed_experts[:place]
            break
        if record[TOKEN] != chunk.token_ids[place]:
            raise engine_fault("The engine replaced a token of Endstop's plug-in. Check its flags.")
        middle = HEADER_WIDTH + record[TOP_COUNT]
        end = middle + record[TOP_COUNT]
        own, *others = np.array([record[LOGPROB], *record[middle:end]], np.int32).view("f").tolist()
        logprobs.append(own)
        tops.append(ranked(record[HEADER_WIDTH:middle], others))
        kept_sets.append(record[end:] if record[KEPT_COUNT] >= 0 else None)
    chunk.logprobs, chunk.top_logprobs = logprobs, tops
    chunk.kept_sets = kept_sets if params.return_kept_sets else None
    return failure
