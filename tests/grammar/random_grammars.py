"""Random grammars over a, b and c, each with its short texts worked out by brute force."""

import itertools

LONGEST = 5
TEXTS = ["".join(each) for n in range(LONGEST + 1) for each in itertools.product("abc", repeat=n)]
_NAMES = ["root", "x", "y"]
_LEAVES = {'"a"': {"a"}, '"b"': {"b"}, '"ab"': {"ab"}, '"abc"': {"abc"}, '""': {""}}
_LEAVES |= {"[ab]": set("ab"), "[a-c]": set("abc"), "[^a]": set("bc")}
_BOUNDS = {"?": (0, 1), "*": (0, 9), "+": (1, 9), "{2}": (2, 2), "{0,2}": (0, 2), "{1,3}": (1, 3)}
_BOUNDS |= {"{2,}": (2, 9), "{2,4}": (2, 4), "{1,200}": (1, 9)}


def _product(left, right):
    return {one + two for one in left for two in right if len(one) + len(two) <= LONGEST}


def _repeated(texts, low, high):
    found, rounds = set(), {""}
    for count in range(high + 1):
        found |= rounds if count >= low else set()
        rounds = _product(rounds, texts)
    return found


def _expression(random, depth):
    """Its EBNF, and a function from each rule's texts to its own."""
    kind = random.choice(["leaf", "leaf", "name"] if depth == 0 else ["series", "choice", "repeat"])
    if kind == "leaf":
        leaf = random.choice(list(_LEAVES))
        return leaf, lambda known: _LEAVES[leaf]
    if kind == "name":
        name = random.choice(_NAMES)
        return name, lambda known: known[name]
    one, first = _expression(random, random.randrange(depth))
    if kind == "repeat":
        sign = random.choice(list(_BOUNDS))
        return f"({one}){sign}", lambda known: _repeated(first(known), *_BOUNDS[sign])
    two, second = _expression(random, depth - 1)
    if kind == "choice":
        return f"({one} | {two})", lambda known: first(known) | second(known)
    return f"{one} {two}", lambda known: _product(first(known), second(known))


def random_grammar(random):
    """EBNF that may be ambiguous or left-recursive, and which of `TEXTS` it matches."""
    rules = {name: _expression(random, 3) for name in _NAMES}
    known, before = {name: set() for name in _NAMES}, None
    while known != before:
        known, before = {name: texts(known) for name, (_, texts) in rules.items()}, known
    return "".join(f"{name} ::= {ebnf}\n" for name, (ebnf, _) in rules.items()), known["root"]
