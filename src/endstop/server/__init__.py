"""The contract over HTTP.

app.py puts the routes together. A chat's dialect reads its body into a `ChatRequest`, render.py
makes prepared requests, generation.py runs them, and a `ReplyFormat` writes the results. In a
session, session_calls.py stands between the last two. derender.py writes replies from ids alone.
"""
