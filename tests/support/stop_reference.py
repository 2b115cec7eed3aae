"""The contract's stopping rules by brute force."""


def reference_ending(vocabulary, params, emitted):
    """(token count, text, finish reason, stop reason), or None if nothing ends the sequence."""
    stop_set = {*params.stop_token_ids, *(() if params.ignore_eos else vocabulary.eos_token_ids)}
    stream, shown = b"", []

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
        for end in range(before + 1, len(stream) + 1) if count > params.min_tokens else ():
            if matches := [stop for stop in params.stop if stream[:end].endswith(stop.encode())]:
                stop = max(matches, key=lambda each: len(each.encode()))
                return count, text(end if include else end - len(stop.encode())), "stop", stop
        if count == params.max_tokens:
            return count, text(len(stream)), "length", None
    return None
