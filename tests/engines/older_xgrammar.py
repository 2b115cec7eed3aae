"""Runs under an older XGrammar. It reads a job from a file, and prints what it finds as JSON."""

import json
import sys
from pathlib import Path

import numpy as np
import xgrammar

from endstop import LLM

BYTES = xgrammar.TokenizerInfo([bytes([byte]) for byte in range(256)] + [b"<>"], stop_token_ids=256)
COMPILER = xgrammar.GrammarCompiler(BYTES, max_threads=1)  # one for all grammars, as in an engine


def matched(ebnf, texts):
    """As an engine decides it: by the mask before each token, and before the stop."""
    compiled = COMPILER.compile_grammar(ebnf)
    mask = xgrammar.allocate_token_bitmask(1, 257)

    def takes(matcher, token):
        matcher.fill_next_token_bitmask(mask)
        bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")
        return bits[token] and matcher.accept_token(token)

    def is_matched(text):
        matcher = xgrammar.GrammarMatcher(compiled)
        return all(takes(matcher, token) for token in [*text.encode(), 256])

    return list(filter(is_matched, texts))


def first_tokens(ebnf):
    mask = xgrammar.allocate_token_bitmask(1, 257)
    try:
        xgrammar.GrammarMatcher(COMPILER.compile_grammar(ebnf)).fill_next_token_bitmask(mask)
    except RuntimeError:
        return None
    bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")
    return np.flatnonzero(bits[:256]).tolist()


def generated(llm, settings):
    [first, *_] = done = llm.generate("x", max_tokens=24, return_exceptions=True, **settings)
    if isinstance(first, Exception):
        return str(first)
    return [[each.token_ids, each.grammar_complete] for each in done]


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    with LLM(job["model"]) as llm:
        found = {
            "file": xgrammar.__file__,
            "matched": [matched(ebnf, texts) for ebnf, texts in job["grammars"]],
            "first tokens": list(map(first_tokens, job["token rules"])),
            "generated": [generated(llm, settings) for settings in job["requests"]],
        }
    print(json.dumps(found))
