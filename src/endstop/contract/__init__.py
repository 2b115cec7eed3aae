"""What each setting means. No I/O and no torch.

`SamplingParams` is one layer of settings, and layers.py resolves several into one. A backend gets a
`Sample` and yields `Chunk`s of token columns. `StopMatcher` decides where they end, and the result
is a `Completion`.
"""
