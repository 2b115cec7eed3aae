"""What all outside engines share.

An engine's `Dialect` says what it can do. `review` reads a verdict on each setting from that, and
`LegPlanner` makes each request to the engine, emulating what it lacks. `Bans` checks the tokens
that come back. A `Connection` carries a request, over HTTP or in process.
"""
