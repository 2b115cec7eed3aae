"""Rollouts as trees of sampled turns.

turns.py has the tree, which `Conversation` and the server's sessions share. For a session,
history.py says what a chat means whichever way a client spells it, next_prompt.py finds the turn
that a request goes on from, and store.py keeps the turns in database.py's SQLite.
"""
