import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endstop import SamplingParams, SettingError
from endstop.contract.bad_words import BadWordIds

TOKENS = st.integers(0, 2)


@given(st.lists(st.lists(TOKENS, min_size=1, max_size=4).map(tuple)), st.lists(TOKENS, max_size=5))
def test_the_index_bans_what_a_scan_of_every_word_does(words, output):
    scanned = [w[-1] for w in words if len(w) == 1 or tuple(output[1 - len(w) :]) == w[:-1]]
    index = pickle.loads(pickle.dumps(BadWordIds(iter(words))))
    assert (index, sorted(index.banned_after(output))) == (tuple(words), sorted(scanned))


def test_the_limits():
    words = ["é" * 128, *map(str, range(9999))]
    assert len(SamplingParams(bad_words=words).bad_words) == 10_000
    with pytest.raises(SettingError, match="10,001 words; the limit is 10,000"):
        SamplingParams(bad_words=[*words, "a"])
    with pytest.raises(SettingError, match="limit of 256 bytes"):
        SamplingParams(bad_words="é" * 128 + "a")


def test_a_long_bias_is_read_whole_and_its_first_error_is_shown():
    bias = {str(token): token for token in range(3000)}
    assert SamplingParams(logit_bias=bias).logit_bias == {t: min(t, 100) for t in range(3000)}
    with pytest.raises(SettingError, match="got 'much'"):
        SamplingParams(logit_bias=bias | {"2500": "much"})
