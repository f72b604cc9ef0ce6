"""Loops that runs leave at different agents, rewritten so that all leave at the same one.

When two agents talk back and forth, either may speak last. The runs then differ in who hands the
work on, but nobody had a choice of whom to ask, so this is a loop and no region.
"""

from collections import Counter, defaultdict
from itertools import pairwise

from podwall.paths.log import Edges, Route
from podwall.paths.scripts import HABIT

_LONGEST_LOOP = 64  # agents. The bound keeps the search linear.


def with_whole_rounds(signatures: Counter[Route], edges: Edges) -> Counter[Route]:
    """Each early exit from a loop is replaced by the rest of the round and the loop's last exit."""
    uses: Counter[str] = Counter()
    for route, runs in signatures.items():
        uses.update(dict.fromkeys(route, runs))
    codes = {tuple(edges[code]): code for code in uses}
    successors: defaultdict[str, set[str]] = defaultdict(set)
    predecessors: defaultdict[str, set[str]] = defaultdict(set)
    usual = HABIT * signatures.total()
    for code in (code for code, runs in uses.items() if runs >= usual):
        sender, recipient = edges[code]
        successors[sender].add(recipient)
        predecessors[recipient].add(sender)

    longer: dict[int, Route] = {}
    for target, senders in list(predecessors.items()):
        for sender in sorted(senders):
            loop = _loop_through(sender, target, successors)
            entries = [at for at, agent in enumerate(loop) if predecessors[agent] - set(loop)]
            if len(entries) > 1:
                continue  # who begins is a choice
            start = entries[0] if entries else 0
            loop = loop[start:] + loop[:start]
            while loop and loop[-1] not in senders:
                loop.pop()
            way = [codes[edge] for edge in pairwise([*loop, target])]
            for at, agent in enumerate(loop[:-1]):
                if early := codes.get((agent, target)):
                    longer[ord(early)] = "".join(way[at:])
    whole: Counter[Route] = Counter()
    for route, runs in signatures.items():
        whole[route.translate(longer) if longer else route] += runs
    return whole


def _loop_through(agent: str, target: str, successors: dict[str, set[str]]) -> list[str]:
    """The agents of a loop in which each hands on only to the next or to `target`, if any."""
    loop = [agent]
    while len(loop) <= _LONGEST_LOOP and len(onward := successors[loop[-1]] - {target}) == 1:
        if (following := onward.pop()) in loop:
            return loop if following == agent else []
        loop.append(following)
    return []
