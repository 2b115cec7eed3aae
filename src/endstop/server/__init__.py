"""The contract over HTTP. A reply is always render, generate, derender."""
