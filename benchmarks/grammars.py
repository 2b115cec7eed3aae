"""The cost of a token's mask under llguidance, XGrammar and Endstop, on a real vocabulary.

Each compiles the constraint and follows one text twice, as two requests in a row would.
"""

import gc
import json
import statistics
import time

import numpy as np

from endstop import Checkpoint
from endstop.grammar.budget import MAX_BYTE_WORK, MAX_NESTING, MAX_SYMBOLS, MAX_WIDE_CLASSES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = " ".join(["the quick brown fox jumps over the lazy dog and"] * 19)
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "scores": {"type": "array", "items": {"type": "number"}},
        "story": {"type": "string"},
    },
    "required": ["name", "scores", "story"],
    "additionalProperties": False,
}
VALUE = json.dumps({"name": "Ada Lovelace", "scores": [1, 2.5, 30], "story": WORDS})
CASES = [
    ("regex", r"(\w+\s?){1,200}", WORDS),
    ("regex", r"([a-z]+,?\s*)+", WORDS),
    ("json_schema", json.dumps(SCHEMA), VALUE),
]
GIVE_UP_SECONDS = 2  # XGrammar's next mask would take minutes


def _branches(count):
    """Each of these is a parse of its own at the first byte."""
    return {"grammar": "root ::= " + " | ".join(['[a] "b"'] * count)}


def _lengths(count):
    """A parse for each length, at every byte of the longest token."""
    return {"regex": "|".join(f".{{{length}}}" for length in range(100, 100 + count))}


def _macro(count):
    return {"grammar": 'root ::= TagDispatch(("<x>", x))\nx ::= ' + "[a-z] " * count}


_PROPERTIES = {f"field{number}": {"type": "string"} for number in range(2000)}
# Any value passes each of these twice, so the first takes 2 ** 60 steps.
_DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {}}
_ENDLESS = {"not": {"$ref": "#/$defs/0"}, "$defs": _DOUBLING}
# The embedded engine refuses those named "past ...", and runs the others.
AT_THE_LIMITS = {
    "an ambiguous regex": {"regex": CASES[0][1]},
    "an ambiguous pattern": {"json_schema": {"type": "string", "pattern": f"^{CASES[0][1]}$"}},
    "100,000 choices": {"choice": [f"no{number}" for number in range(100_000)]},
    "2,000 optional properties": {"json_schema": {"type": "object", "properties": _PROPERTIES}},
    "past the time to convert": {"json_schema": _ENDLESS | {"const": 1}},
    "at the time to validate": {"json_schema": _ENDLESS | {"type": "integer"}},
    "at the symbols": {"regex": "a?b" * (MAX_SYMBOLS // 3 - 10)},
    "past the symbols": {"regex": "a?b" * (MAX_SYMBOLS // 3 + 1)},
    "at the nesting": {"regex": "(a" * MAX_NESTING + ")?" * MAX_NESTING},
    "past the nesting": {"regex": "(a" * (MAX_NESTING + 1) + ")?" * (MAX_NESTING + 1)},
    "at the work for a byte": _branches(MAX_BYTE_WORK // 4 - 10),
    "past the work for a byte": _branches(MAX_BYTE_WORK // 4 + 10),
    "at the work for a token": _lengths(500),
    "past the work for a token": _lengths(900),
    "at the size with macros": _macro(MAX_WIDE_CLASSES),
    "past the size with macros": _macro(MAX_WIDE_CLASSES + 1),
}


def llguidance_matchers(checkpoint):
    """With its default slices, ASCII classes as in XGrammar, and one lexer for both requests."""
    import llguidance.hf
    import llguidance.numpy
    from transformers import AutoTokenizer

    tokenizer = llguidance.hf.from_tokenizer(AutoTokenizer.from_pretrained(MODEL))
    mask = llguidance.numpy.allocate_token_bitmask(1, tokenizer.vocab_size)

    def compiled(setting, source):
        if setting == "regex":
            grammar = f"start: /{llguidance.regex_to_lark(source, 'dw')}/"
        else:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(source)
        first = llguidance.LLMatcher(tokenizer, grammar)

        def start():
            first.reset()  # a deep copy would leave behind the lexer states already built
            return lambda token: (
                llguidance.numpy.fill_next_token_bitmask(first, mask),
                first.consume_token(token),
            )

        return start

    return compiled


def xgrammar_matchers(checkpoint):
    import xgrammar
    from transformers import AutoTokenizer

    tokens = xgrammar.TokenizerInfo.from_huggingface(AutoTokenizer.from_pretrained(MODEL))
    compiler = xgrammar.GrammarCompiler(tokens, max_threads=1)
    mask = np.empty((1, -(-tokens.vocab_size // 32)), np.int32)

    def compiled(setting, source):
        grammar = getattr(compiler, f"compile_{setting}")(source)

        def start():
            matcher = xgrammar.GrammarMatcher(grammar)
            return lambda token: (
                matcher.fill_next_token_bitmask(mask),
                matcher.accept_token(token),
            )

        return start

    return compiled


def endstop_matchers(checkpoint):
    from endstop.grammar.compiled import Compiler

    compiler = Compiler(checkpoint)

    def compiled(setting, source):
        grammar = compiler.compile(setting, source)

        def start():
            matcher = grammar.matcher()
            return lambda token: (matcher.mask(), matcher.accept_token(token))

        return start

    return compiled


def milliseconds(step, token_ids):
    times = []
    for token in token_ids:
        started = time.process_time()
        _, is_accepted = step(token)
        times.append((time.process_time() - started) * 1e3)
        assert is_accepted
        if times[-1] > GIVE_UP_SECONDS * 1e3 / 4 or sum(times) > GIVE_UP_SECONDS * 1e3:
            break
    return times


def main():
    checkpoint = Checkpoint.load(MODEL)
    libraries = {
        "llguidance": llguidance_matchers(checkpoint),
        "XGrammar": xgrammar_matchers(checkpoint),
        "Endstop": endstop_matchers(checkpoint),
    }
    gc.freeze()  # or a collection over all the imports lands on some token, and takes 0.2 s
    print(f"CPU milliseconds, with {checkpoint.vocab_size:,} tokens in the vocabulary")
    for setting, source, text in CASES:
        token_ids = checkpoint.encode(text)
        print(f"\n{source if setting == 'regex' else 'A JSON schema'}: {len(token_ids)} tokens")
        print(f"{'':12}{'compile':>9}{'a token':>10}{'slowest':>10}{'second request':>16}")
        for name, compiled in libraries.items():
            started = time.process_time()
            start = compiled(setting, source)
            compiling = (time.process_time() - started) * 1e3
            first, second = (milliseconds(start(), token_ids) for _ in range(2))
            note = f"  gave up after {len(first)} tokens" if len(first) < len(token_ids) else ""
            print(
                f"{name:12}{compiling:9.1f}{statistics.mean(first):10.3f}{max(first):10.1f}"
                f"{statistics.mean(second):16.3f}{note}"
            )


if __name__ == "__main__":
    main()
