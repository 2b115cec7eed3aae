"""The columns and codes of the tables that kernels read and write, on any device."""

from endstop.contract.params import FILTERS

# A row of sampling settings, in float64. The two key words and the flags are whole numbers.
# A new filter fails this line until it has a column, which both kernels must then read.
TEMPERATURE, TOP_K, TOP_P, MIN_P, KEY_LOW, KEY_HIGH, MODE, EDITED_ROW = range(len(FILTERS) + 5)
NO_LOGPROB, RAW, TEMPERED, PROCESSED = range(4)

# A row of results, in float64. A logit x >= FLOOR has the logprob (x - PEAK) / SCALE - LOG_TOTAL.
TOKEN, LOGPROB, PEAK, SCALE, LOG_TOTAL, FLOOR = range(6)
NOT_FINITE, ALL_BANNED = -1, -2  # in place of a token

# A stop table is [stop id count, the ids, then one node for each automaton state], in int32.
NODE_BYTE, NODE_CHILD, NODE_SIBLING, NODE_FALLBACK, NODE_MATCHES, NODE_WIDTH = range(6)
# A run of tokens to judge, in int32: the first of them was sampled at output position POSITION.
TABLE, STATE, POSITION, MIN_TOKENS, MAX_TOKENS, FIRST, COUNT, RUN_WIDTH = range(8)
# The judgement on a run, in int32.
KEPT, REASON, NEW_STATE, JUDGEMENT_WIDTH = range(4)
GOES_ON, STOP_ID, STOP_STRING, LENGTH, FAILED = range(5)

MIX_1, MIX_2 = 0x85EBCA6B, 0xC2B2AE35  # the noise's hash is MurmurHash3's 32-bit finaliser
