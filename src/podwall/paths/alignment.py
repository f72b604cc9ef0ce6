"""Lines the runs up, and parts the flow into scripted stretches and regions that vary.

1. Edges that most runs use are the landmarks. They are put in their usual order, and cut into
   blocks wherever nearly every run has finished with one block before it starts the next.
2. Each block, and each gap between two, is tested for a script. Neighbours with none are joined.
3. What still has no script is narrowed: it loses the steps that all runs begin or end it with,
   or is split at an agent where all runs rejoin, and the pieces are aligned in the same way.
4. A region takes back the steps beside it that are only more of the same talk.

No two runs are ever compared, so the cost is in proportion to the messages.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, groupby

from podwall.paths.log import Edges, Route
from podwall.paths.scripts import VARIES, Script, Trail, best_script, runs_of, tally

_DEPTH = 6
_WAYPOINTS_TRIED = 8


@dataclass(frozen=True)
class Stretch:
    trails: list[Trail]
    script: Script | None
    """None where the runs vary."""


def align(signatures: Counter[Route], edges: Edges) -> list[Stretch]:
    trails = [
        Trail(index, runs, route, is_last=True)
        for index, (route, runs) in enumerate(sorted(signatures.items()))
    ]
    stretches = _Aligner(trails, edges).align(trails, _DEPTH)
    return _widen(_widen(stretches, 1), -1)


class _Aligner:
    def __init__(self, trails: list[Trail], edges: Edges) -> None:
        self._edges = edges
        self._runs = runs_of(trails)
        self._tolerated = VARIES * self._runs
        # A run that ends where most others go on was cut short. It has no say in what follows.
        uses, endings = tally(trails, set), tally(trails, lambda route: route[-1])
        self._cut_short = {
            trail.signature
            for trail in trails
            if 2 * endings[trail.route[-1]] < uses[trail.route[-1]]
        }

    def align(self, trails: list[Trail], depth: int) -> list[Stretch]:
        blocks = self._blocks(trails)
        places = [_places(trail.route, blocks) for trail in trails]
        parts = self._split(trails, places, 2 * max(blocks.values(), default=-1) + 3)
        scripts = [self._script(part) for part in parts]
        groups = _join_varied(parts, scripts)
        if groups[-1] + 1 < len(parts):
            regrouped = [[groups[place] for place in own] for own in places]
            parts = self._split(trails, regrouped, groups[-1] + 1)
            members = [list(same) for _, same in groupby(range(len(groups)), groups.__getitem__)]
            scripts = [
                scripts[own[0]] if len(own) == 1 else self._script(part)
                for own, part in zip(members, parts, strict=True)
            ]
        stretches: list[Stretch] = []
        for part, script in zip(parts, scripts, strict=True):
            stretches += [Stretch(part, script)] if script else self._narrow(part, depth)
        return stretches

    def _script(self, trails: list[Trail]) -> Script | None:
        return best_script(trails, self._edges, self._runs)

    def _blocks(self, trails: list[Trail]) -> dict[str, int]:
        """The block of each landmark."""
        uses, half = tally(trails, set), runs_of(trails) / 2
        ranks: Counter[str] = Counter()
        for trail in trails:
            met = (code for code in dict.fromkeys(trail.route) if uses[code] > half)
            for rank, code in enumerate(met):
                ranks[code] += rank * trail.runs
        landmarks = sorted(ranks, key=lambda code: (ranks[code] / uses[code], code))
        order = {code: index for index, code in enumerate(landmarks)}
        crossings = [0] * len(landmarks)
        for trail in trails:
            # A run that goes back from landmark j to i crosses every cut between the two.
            furthest, returns = 0, {}
            for index in [order[code] for code in trail.route if code in order]:
                if index < furthest:
                    returns[index] = furthest
                else:
                    furthest = index
            covered = 0
            for index, start in sorted(returns.items()):
                for cut in range(max(index, covered) + 1, start + 1):
                    crossings[cut] += trail.runs
                covered = max(covered, start)
        cuts = accumulate(int(runs < self._tolerated) for runs in crossings)
        return {code: cut - 1 for code, cut in zip(landmarks, cuts, strict=True)}

    def _split(self, trails: list[Trail], places: list[list[int]], count: int) -> list[list[Trail]]:
        """Deal each trail's messages to the parts that `places` name."""
        parts: list[list[Trail]] = [[] for _ in range(count)]
        for trail, own in zip(trails, places, strict=True):
            pieces: list[list[str]] = [[] for _ in range(count)]
            for code, place in zip(trail.route, own, strict=True):
                pieces[place].append(code)
            last = max(own, default=-1) if trail.is_last else count
            reached = last + 1 if trail.signature in self._cut_short else count
            for place, piece in enumerate(pieces[:reached]):
                parts[place].append(
                    Trail(trail.signature, trail.runs, "".join(piece), place == last)
                )
        return parts

    def _narrow(self, trails: list[Trail], depth: int) -> list[Stretch]:
        places = depth and (self._shared_ends(trails) or self._waypoint(trails))
        if not places:
            return [Stretch(trails, None)]
        stretches: list[Stretch] = []
        for part in self._split(trails, places, 3):
            script = self._script(part)
            stretches += [Stretch(part, script)] if script else self.align(part, depth - 1)
        return stretches

    def _shared_ends(self, trails: list[Trail]) -> list[list[int]] | None:
        """Set apart the steps with which every run begins and ends the stretch."""
        opening = self._opening(trails)
        rests = [trail.route.removeprefix(opening) for trail in trails]
        closing = self._opening(
            [trail._replace(route=rest[::-1]) for trail, rest in zip(trails, rests, strict=True)]
        )[::-1]
        if not opening and not closing:
            return None
        places = []
        for trail, rest in zip(trails, rests, strict=True):
            middle = len(rest.removesuffix(closing))
            places.append(
                [0] * (len(trail.route) - len(rest)) + [1] * middle + [2] * (len(rest) - middle)
            )
        return places

    def _opening(self, trails: list[Trail]) -> Route:
        needed, length = runs_of(trails) - self._tolerated, 0
        while True:
            counts: Counter[str] = Counter()
            for trail in trails:
                counts[trail.route[length : length + 1]] += trail.runs
            code, runs = counts.most_common(1)[0]
            if not code or runs <= needed:
                return trails[0].route[:length]
            trails = [trail for trail in trails if trail.route[length : length + 1] == code]
            length += 1

    def _waypoint(self, trails: list[Trail]) -> list[list[int]] | None:
        """Split at an agent that every run passes, with other agents before it than after."""
        edges = self._edges
        passes = tally(trails, lambda route: {edges[code].sender for code in set(route[1:])})
        needed = runs_of(trails) - self._tolerated
        agents = sorted(agent for agent, runs in passes.items() if runs > needed)
        speakers = [[edges[code].sender for code in trail.route] for trail in trails]
        for agent in agents[:_WAYPOINTS_TRIED]:
            places = []
            before: Counter[str] = Counter()
            after: Counter[str] = Counter()
            for trail, senders in zip(trails, speakers, strict=True):
                cut = senders.index(agent) if agent in senders else len(senders)
                before.update(dict.fromkeys(senders[:cut], trail.runs))
                after.update(dict.fromkeys(senders[cut:], trail.runs))
                places.append([0] * cut + [2] * (len(senders) - cut))
            if before.total() > needed and (before & after).total() < self._tolerated:
                return places
        return None


def _places(route: Route, blocks: dict[str, int]) -> list[int]:
    """The part of each message: 2b + 1 for block b, and the even numbers for the gaps."""
    ends = {blocks[code]: index for index, code in enumerate(route) if code in blocks}
    places, block = [], -1
    for index, code in enumerate(route):
        if code in blocks:
            block = blocks[code]
            places.append(2 * block + 1)
        else:
            places.append(2 * block + (1 if index < ends.get(block, 0) else 2))
    return places


def _join_varied(parts: list[list[Trail]], scripts: list[Script | None]) -> list[int]:
    """Number the parts so that those which belong to one region share a number."""
    joined: set[int] = set()
    previous: int | None = None
    for index, script in enumerate(scripts):
        if script is not None:
            continue
        if previous is not None:
            between = [other for other in scripts[previous + 1 : index] if other]
            steps = sum(len(other.route) for other in between)
            # One fixed exchange amid the same free talk does not make that talk two regions.
            if steps == 0 or (steps <= 2 and _overlap(parts[previous], parts[index])):
                joined.update(range(previous + 1, index + 1))
        previous = index
    return [count - 1 for count in accumulate(int(i not in joined) for i in range(len(parts)))]


def _overlap(one: list[Trail], other: list[Trail]) -> bool:
    first, second = tally(one, set), tally(other, set)
    return 2 * (first & second).total() > min(first.total(), second.total())


def _widen(stretches: list[Stretch], step: int) -> list[Stretch]:
    """Join to each region what follows it, or what precedes it, while that adds no new edge."""
    widened: list[Stretch] = []
    talk: set[str] = set()
    for stretch in stretches[::step]:
        if stretch.script is None:
            uses = tally(stretch.trails, set)
            talk = {code for code in uses if uses[code] >= VARIES * runs_of(stretch.trails)}
        elif talk and stretch.script.codes <= talk:
            widened[-1] = _joined(*[widened[-1], stretch][::step])
            continue
        else:
            talk = set()
        widened.append(stretch)
    return widened[::step]


def _joined(first: Stretch, second: Stretch) -> Stretch:
    trails = {trail.signature: trail for trail in first.trails}
    for trail in second.trails:
        start = trails[trail.signature]
        trails[trail.signature] = start._replace(
            route=start.route + trail.route, is_last=start.is_last or trail.is_last
        )
    return Stretch(list(trails.values()), None)
