"""Engines behind one protocol, and the driver that holds them to the contract."""
