"""One module for each outside engine: its dialect, and its paths."""
