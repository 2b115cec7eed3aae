"""Structured output.

`GrammarCache` compiles each constraint once, in a thread. XGrammar turns a regex or a schema into
EBNF, which reader.py reads into rules. ebnf.py writes those for outside engines. For our own masks
and checks they become a network, which the parser walks within a budget, and the automaton
remembers what it finds. A `GrammarCursor` is one sequence's place there. Only what compiled.py
imports may import XGrammar, since that needs torch.
"""
