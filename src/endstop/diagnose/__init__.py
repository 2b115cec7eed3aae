"""Showing where an engine departs from the contract."""
