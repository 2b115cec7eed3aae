"""Showing where an engine departs from the contract.

`check` runs the suite (suite.py) on a subject: a server as it is, or an `LLM`. Its cases have one
right answer because the model is the probe, which repeats its prompt. `doctor` and `explain` read
only a checkpoint's metadata and the adapters.
"""
