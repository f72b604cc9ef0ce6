"""Whether the runs do the same thing in one stretch of the flow, and if so, what."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from math import inf
from typing import NamedTuple

from podwall.paths.folding import causal_order, erase_loops, fold_repeats, one_round
from podwall.paths.log import Edges, Route

VARIES = 0.10
"""A place varies when at least this share of the runs leave its script..."""
HABIT = 0.05
"""...and this share of the runs leave it in the same way, which noise does not..."""
NOISE = 0.30
"""...or when this share leave it, in whatever ways."""

_HABIT_RUNS = 3
_CANDIDATES = 3
_MOST_STRANDS = 16
_END = ""


class Segment(NamedTuple):
    """What the runs of one signature do in one stretch."""

    signature: int
    runs: int
    route: Route
    is_last: bool
    """The run ends here, so it may have been cut short."""


@dataclass(frozen=True)
class Loop:
    route: Route
    runs: int
    most: int
    """The most times that one run went round."""


@dataclass(frozen=True)
class Script:
    """A stretch of the spine."""

    route: Route
    loops: list[Loop]
    strays: list[Segment]

    @property
    def codes(self) -> set[str]:
        return set(self.route).union(*(loop.route for loop in self.loops))


def runs_of(segments: Iterable[Segment]) -> int:
    return sum(segment.runs for segment in segments)


def tally(segments: Iterable[Segment], key: Callable[[Route], Iterable[str]]) -> Counter[str]:
    """How many runs give each of the values that `key` finds in a route."""
    counts: Counter[str] = Counter()
    for segment in segments:
        for value in key(segment.route):
            counts[value] += segment.runs
    return counts


def unbroken(segments: list[Segment]) -> list[Segment]:
    """The segments that get through the stretch, if most do.

    Otherwise runs are meant to end in it, so all count.
    """
    through = [segment for segment in segments if not segment.is_last]
    return through if 2 * runs_of(through) > runs_of(segments) else segments


def best_script(segments: list[Segment], edges: Edges, all_runs: int) -> Script | None:
    """The script that most runs follow, unless the stretch varies."""
    if not any(segment.route for segment in segments):
        return Script("", [], [])
    ordered = cache(lambda route: causal_order(route, edges))
    in_order = [segment._replace(route=ordered(segment.route)) for segment in segments]
    habit = max(HABIT * all_runs, _HABIT_RUNS)
    silent = Script("", [], [segment for segment in in_order if segment.route])
    forward = _forward_with_loops(in_order, edges)
    if not forward.strays:
        return forward
    scripts = [forward, _same_messages(segments, edges), _strands(in_order, edges, habit), silent]
    if runs_of(silent.strays) >= min(habit, VARIES * all_runs):
        scripts.append(_optional_loop(in_order, edges))
    best = min(filter(None, scripts), key=lambda script: runs_of(script.strays))
    share = runs_of(best.strays) / all_runs
    is_noise = share < NOISE and _commonest_departure(best) < habit
    return best if share < VARIES or is_noise else None


def _commonest_departure(script: Script) -> int:
    """The most runs that take one edge that the script lacks, or one other route."""
    known = script.codes
    return max(tally(script.strays, lambda route: {route, *set(route) - known}).values(), default=0)


def _forward_with_loops(segments: list[Segment], edges: Edges) -> Script:
    """One way forward, on which each step has one way back, or two that are nested loops.

    Erasing loops alone would also erase a debate. What tells a review loop from a debate is
    that nobody in it has a choice of whom to ask, only of how far back to send the work.
    """
    erased = cache(erase_loops)

    def follows(segment: Segment, way: Route) -> bool:
        own = erased(segment.route)[0]
        return own == way or (segment.is_last and way.startswith(own))

    ways = tally(segments, lambda route: [erased(route)[0]]).most_common(_CANDIDATES)
    longest = max((erased(segment.route)[0] for segment in segments), key=len)
    forward = max(
        [*(way for way, _ in ways), longest],
        key=lambda way: runs_of(segment for segment in segments if follows(segment, way)),
    )
    allowed = set(pairwise([*forward, _END]))
    others: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for segment in segments:
        if follows(segment, forward):
            for code, following in sorted(set(pairwise(segment.route)) - allowed):
                others[code][following] += segment.runs
    agents = [edges[code].sender for code in forward[:1]] + [edges[c].recipient for c in forward]
    places = {agent: place for place, agent in enumerate(agents)}

    def leads_back(code: str) -> bool:
        sender, recipient = edges[code]
        return len(places) == len(agents) and places.get(recipient, inf) < places.get(sender, -1)

    for code, counts in others.items():
        usual = [following for following, _ in counts.most_common(2)]
        allowed.update((code, way) for way in (usual if all(map(leads_back, usual)) else usual[:1]))

    strays, whole = [], []
    looping: Counter[Route] = Counter()
    most: Counter[Route] = Counter()
    for segment in segments:
        if follows(segment, forward) and allowed.issuperset(pairwise(segment.route)):
            way, rounds = erased(segment.route)
            if way == forward:
                whole.append(segment.route)
            for loop, times in Counter(rounds).items():
                looping[loop] += segment.runs
                most[loop] = max(most[loop], times)
        else:
            strays.append(segment)
    # A return that no run goes without, as when a hub asks one agent twice, is part of the way.
    route = fold_repeats(min(whole, key=len, default=forward))
    fixed = Counter(erased(route)[1])
    if all(most[loop] > times for loop, times in fixed.items()):
        route, fixed = forward, Counter()
    loops = [Loop(loop, runs, most[loop]) for loop, runs in looping.most_common()]
    return Script(route, [loop for loop in loops if loop.most > fixed[loop.route]], strays)


def _same_messages(segments: list[Segment], edges: Edges) -> Script:
    """The same messages in any order, as when parallel calls are logged as each one ends."""
    key = cache(one_round)
    whole = unbroken(segments)
    usual = tally(whole, lambda route: [key(route)]).most_common(1)[0][0]
    alike = [segment for segment in segments if key(segment.route) == usual]
    lengths = [len(segment.route) for segment in alike]
    route = fold_repeats(causal_order(alike[lengths.index(min(lengths))].route, edges))
    again = runs_of(segment for segment in alike if len(segment.route) > min(lengths))
    loops = [Loop(route, again, -(-max(lengths) // min(lengths)) - 1)] if again else []
    strays = [segment for segment in segments if key(segment.route) != usual]
    if len(whole) < len(segments):
        strays = [t for t in strays if not (t.is_last and set(t.route) <= set(usual))]
    return Script(route, loops, strays)


def _strands(segments: list[Segment], edges: Edges, habit: float) -> Script | None:
    """Chains that run side by side from one agent to another, each to a script of its own."""
    whole = unbroken(segments)
    uses = tally(whole, set)
    usual = [code for code in sorted(uses) if uses[code] >= habit]
    senders, recipients = ({edges[code][end] for code in usual} for end in (0, 1))
    boundaries = senders ^ recipients
    if len(senders - recipients) != 1 or len(boundaries) > 2:
        return None
    strands: list[tuple[set[str], set[str]]] = []  # the agents and the edges of each
    for code in usual:
        agents, codes = set(edges[code]) - boundaries, {code}
        for met in [strand for strand in strands if strand[0] & agents]:
            strands.remove(met)
            agents, codes = agents | met[0], codes | met[1]
        strands.append((agents, codes))
    if not 1 < len(strands) <= _MOST_STRANDS:
        return None
    scripts = [
        _forward_with_loops(
            [
                Segment(t.signature, t.runs, "".join(filter(codes.__contains__, t.route)), False)
                for t in whole
            ],
            edges,
        )
        for _, codes in strands
    ]
    off = {segment.signature for script in scripts for segment in script.strays}
    known = set().union(*(script.codes for script in scripts))
    return Script(
        causal_order("".join(script.route for script in scripts), edges),
        [loop for script in scripts for loop in script.loops],
        [t for t in segments if t.signature in off or not known.issuperset(t.route)],
    )


def _optional_loop(segments: list[Segment], edges: Edges) -> Script | None:
    """A detour that returns to where it began, and that some runs take no times at all."""
    taken = [segment for segment in segments if segment.route]
    if len(taken) == len(segments):
        return None
    inner = _forward_with_loops(taken, edges)
    if edges[inner.route[0]].sender != edges[inner.route[-1]].recipient:
        return None
    most = 1 + max((loop.most for loop in inner.loops), default=0)
    return Script(
        "", [Loop(inner.route, runs_of(taken) - runs_of(inner.strays), most)], inner.strays
    )
