"""Cases for an ordinary model: learn its greedy output, and make stops out of that."""

from typing import Any

from endstop.contract.stop_matcher import StopMatcher
from endstop.diagnose.case import LeftOutError, Outcome, Trial
from endstop.diagnose.subject import Subject

_PROMPTS = [
    "The months of the year are January, February, March,",
    "The days of the week are Monday, Tuesday,",
    "Once upon a time",
]
_GREEDY = {"temperature": 0, "max_tokens": 12}
_UNUSED = [f"<{number}>" for number in range(39)]


def learn_trials(subject: Subject) -> dict[str, Trial]:
    """By the name of the case that each stands for. The subject must repeat its greedy output."""
    checkpoint = subject.checkpoint
    for text in _PROMPTS:
        prompt = checkpoint.render(text)
        first, second = subject.ask(prompt, _GREEDY) + subject.ask(prompt, _GREEDY)
        token_ids = first.token_ids or checkpoint.encode(first.text)
        words = [checkpoint.plain_texts.get(token, "") for token in token_ids]
        if first.text != second.text or len(token_ids) != _GREEDY["max_tokens"] or not all(words):
            continue
        # A word that is long enough to cut up, and that is neither first nor last.
        place = next((i for i in range(1, len(words) - 1) if len(words[i]) > 3), None)
        if place is not None:
            return {
                name: _trial(subject, prompt, token_ids, _GREEDY | settings)
                for name, settings in _settings(token_ids, words, place).items()
            }
    raise LeftOutError("the model gave no repeatable greedy output to make cases from")


def _settings(token_ids: list[int], words: list[str], place: int) -> dict[str, dict[str, Any]]:
    word, token = words[place], token_ids[place]
    spanning = words[place - 1][-1] + word + words[place + 1][0]
    sampled = {"temperature": 1, "top_p": 1e-6}
    return {
        "a stop spans three tokens": {"stop": [spanning]},
        "the stop is shown, its overshoot not": {
            "stop": [word[:-1]],
            "include_stop_str_in_output": True,
        },
        "text shares the stop's token": {"stop": [word[1:]]},
        "the stop is the first token": {"stop": [words[0]]},
        "the earliest end beats list order": {"stop": [word[2:], word[:2]]},
        "the earliest end beats the earliest start": {"stop": [word, word[1:3]]},
        "equal ends go to the longer stop": {"stop": [word[1:], word]},
        "a stop on the last allowed token": {"stop": [word], "max_tokens": place + 1},
        "the limit comes before a stop": {"stop": [word], "max_tokens": place},
        "ignore_eos keeps stop strings": {"stop": [word], "ignore_eos": True},
        "five stop strings": {"stop": [*_UNUSED[:4], word]},
        "forty stop strings": {"stop": [*_UNUSED, word]},
        "an ordinary token": {"stop_token_ids": [token]},
        "a stop id on the last allowed token": {"stop_token_ids": [token], "max_tokens": place + 1},
        "a stop id is shown on request": {
            "stop_token_ids": [token],
            "include_stop_str_in_output": True,
        },
        "ignore_eos keeps stop ids": {"stop_token_ids": [token], "ignore_eos": True},
        "a stop string inside it is ignored": {"stop": [word], "min_tokens": place + 2},
        "a stop string in its last token is ignored": {"stop": [word], "min_tokens": place + 1},
        "a stop string may begin inside it": {"stop": [spanning], "min_tokens": place + 1},
        "a false start is sent": {"stop": [word + "<never>"]},
        "held text is released at the limit": {"stop": [word + "<never>"], "max_tokens": place + 1},
        "top_k 1": {"temperature": 1.5, "top_k": 1},
        "a tiny top_p": sampled,
        **{f"top_k {top_k}": sampled | {"top_k": top_k} for top_k in (-1, 0, None)},
    }


def _trial(
    subject: Subject, prompt: list[int], token_ids: list[int], settings: dict[str, Any]
) -> Trial:
    matcher = StopMatcher(subject.checkpoint, settings)
    matcher.feed(token_ids)
    expected = Outcome(matcher.token_ids, matcher.text, matcher.finish_reason, matcher.stop_reason)
    return Trial(prompt, settings, expected)
