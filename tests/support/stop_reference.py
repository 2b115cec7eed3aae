"""The contract's stopping rules by brute force."""

import re


def answer_start(vocabulary, emitted, prompt_is_open, markers=("<think>", "</think>")):
    """The byte at which the answer begins, for markers that are text. None if it never does."""
    stream, (opener, closer) = vocabulary.bytes_of(emitted), map(str.encode, markers)
    opening = re.match(b"" if prompt_is_open else rb"[ \t\r\n]{0,32}" + re.escape(opener), stream)
    if not opening:
        return 0
    found = stream.find(closer, opening.end())
    return None if found < 0 else found + len(closer)


def repeats(token_ids, setting):
    sizes = range(setting["min_pattern_size"] or 1, setting["max_pattern_size"] + 1)
    copies = setting["min_count"]
    return any(token_ids[-size * copies :] == token_ids[-size:] * copies for size in sizes)


def reference_ending(vocabulary, params, emitted, prompt_is_open=False, **markers):
    """(token count, text, finish reason, stop reason), or None if nothing ends the sequence."""
    stop_set = {*params.stop_token_ids, *(() if params.ignore_eos else vocabulary.eos_token_ids)}
    stream, shown, start = b"", [], 0
    if params.stop_scope == "answer":
        last = next((n for n, token in enumerate(emitted, 1) if token in stop_set), None)
        sampled = emitted[:last][: params.max_tokens]
        start = answer_start(vocabulary, sampled, prompt_is_open, **markers)

    def text(end):
        visible = bytes(byte for byte, show in zip(stream[:end], shown, strict=False) if show)
        return visible.decode(errors="replace")

    for count, token in enumerate(emitted, 1):
        before = len(stream)
        stream += vocabulary.token_bytes[token]
        hidden = params.skip_special_tokens and token in vocabulary.special_token_ids
        shown += [not hidden] * (len(stream) - before)
        include = params.include_stop_str_in_output
        if token in stop_set:
            return count, text(len(stream) if include else before), "stop", token
        may_stop = count > params.min_tokens and start is not None
        for end in range(before + 1, len(stream) + 1) if may_stop else ():
            if matches := [s for s in params.stop if stream[start:end].endswith(s.encode())]:
                stop = max(matches, key=lambda each: len(each.encode()))
                return count, text(end if include else end - len(stop.encode())), "stop", stop
        if count == params.max_tokens:
            return count, text(len(stream)), "length", None
        setting = params.repetition_detection
        if setting and count >= params.min_tokens and repeats(emitted[:count], setting):
            return count, text(len(stream)), "repetition", "repetition_detected"
    return None
