"""Structured output.

`GrammarCache` compiles each constraint once, in a thread. XGrammar turns a regex into EBNF, and
json_schema/ a schema. reader.py reads that into rules, and ebnf.py writes those for outside
engines. For our own masks and checks they become a network, which the parser walks within a budget,
and the automaton remembers what it finds. A `GrammarCursor` is one sequence's place there.
answer.py holds a grammar back until the reasoning closes. Only regexes and macros import XGrammar,
and only when they are compiled, since it needs torch.
"""
