"""Ways to write one route so that loops and the order of parallel messages make no difference."""

import re
from collections import Counter, defaultdict
from math import gcd

from podwall.paths.log import Edges, Route

# The bound keeps the search linear. `erase_loops` has none.
REPEATED_BLOCK = re.compile(r"(.{1,16}?)\1+", re.DOTALL)
_NESTING = 4


def layers(route: Route, edges: Edges) -> list[Route]:
    """Group messages by how many handoffs led to them. Those of one layer ran side by side."""
    reached_at: dict[str, int] = {}
    # Most layers are one message, and a set for each would take most of a long log's time.
    found: dict[int, Route] = {}
    beside: defaultdict[int, set[str]] = defaultdict(set)
    for code in route:
        sender, recipient = edges[code]
        depth = reached_at.get(sender, 0)
        if found.setdefault(depth, code) != code:
            beside[depth].add(code)
        if reached_at.get(recipient, 0) <= depth:
            reached_at[recipient] = depth + 1
    for depth, codes in beside.items():
        found[depth] = "".join(sorted({found[depth], *codes}))
    return list(found.values())


def causal_order(route: Route, edges: Edges) -> Route:
    """The same route for every order in which parallel messages could have arrived."""
    return route if len(route) < 2 else "".join(layers(route, edges))


def fold_repeats(route: Route) -> Route:
    """Keep one copy of each block that repeats at once: abcbcd becomes abcd."""
    for _ in range(_NESTING):
        route, folds = REPEATED_BLOCK.subn(lambda match: match[1], route)
        if not folds:
            break
    return route


def erase_loops(route: Route) -> tuple[Route, list[Route]]:
    """The way forward, and each loop that came back to an edge already taken."""
    kept: list[str] = []
    places: dict[str, int] = {}
    loops = []
    for code in route:
        place = places.get(code, len(kept))
        if place < len(kept) and kept[place] == code:
            loops.append("".join(kept[place:]))
            del kept[place:]
        places[code] = len(kept)
        kept.append(code)
    return "".join(kept), loops


def one_round(route: Route) -> Route:
    """The messages of a route in no order, and once only if it is several equal rounds."""
    counts = Counter(route)
    rounds = gcd(*counts.values())
    return "".join(code * (counts[code] // rounds) for code in sorted(counts))
