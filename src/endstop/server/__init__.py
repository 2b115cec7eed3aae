"""The contract over HTTP.

app.py has the routes. render.py reads a body into prepared requests, generation.py runs them, and a
`ReplyFormat` writes the results. derender.py writes the same replies from token ids alone.
"""
