"""Structured output through XGrammar.

`GrammarCache` compiles each constraint once, in a thread. A `GrammarCursor` then gives a sequence's
token mask. ebnf.py rewrites a grammar for outside engines. Only compiled.py imports XGrammar, since
that needs torch.
"""
