"""Engines behind one protocol, and the code that holds them to the contract.

A backend (protocol.py) turns token ids into token ids. The continuation loop asks it, as often as
needed, for a sample's tokens. The driver feeds those to a `CompletionBuilder`, whose `StopMatcher`
alone decides where the sample ends.
"""
