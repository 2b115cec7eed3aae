"""Constrained output through XGrammar. Only `compiled` imports it, since it needs torch."""
