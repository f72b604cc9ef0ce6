"""Lines the runs up, and parts the flow into scripted stretches and regions that vary.

1. Edges that most runs use are the landmarks. They are put in their usual order, and cut into
   blocks wherever nearly every run has finished with one block before it starts the next.
2. Each block, and each gap between two, is tested for a script. Neighbours with none are joined.
3. What still has no script is narrowed: it loses the steps that all runs begin or end it with,
   or is split at an agent where all runs rejoin, and the pieces are aligned in the same way.
4. A region takes back the steps beside it that are only more of the same messages.

No two runs are ever compared, so the cost is in proportion to the messages.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, groupby

from podwall.paths.log import Edges, Route
from podwall.paths.scripts import VARIES, Script, Segment, best_script, runs_of, tally

_DEPTH = 6
_WAYPOINTS_TRIED = 8


@dataclass(frozen=True)
class Stretch:
    segments: list[Segment]
    script: Script | None
    """None where the runs vary."""


def align(signatures: Counter[Route], edges: Edges) -> list[Stretch]:
    segments = [
        Segment(index, runs, route, is_last=True)
        for index, (route, runs) in enumerate(sorted(signatures.items()))
    ]
    stretches = _Aligner(segments, edges).align(segments, _DEPTH)
    return _widen(_widen(stretches, 1), -1)


class _Aligner:
    def __init__(self, segments: list[Segment], edges: Edges) -> None:
        self._edges = edges
        self._runs = runs_of(segments)
        self._tolerated = VARIES * self._runs
        # A run that ends where most others go on was cut short, so it does not count in later
        # parts.
        uses, endings = tally(segments, set), tally(segments, lambda route: route[-1])
        self._cut_short = {
            segment.signature
            for segment in segments
            if 2 * endings[segment.route[-1]] < uses[segment.route[-1]]
        }

    def align(self, segments: list[Segment], depth: int) -> list[Stretch]:
        blocks = self._blocks(segments)
        places = [_places(segment.route, blocks) for segment in segments]
        parts = self._split(segments, places, 2 * max(blocks.values(), default=-1) + 3)
        scripts = [self._script(part) for part in parts]
        groups = _join_varied(parts, scripts)
        if groups[-1] + 1 < len(parts):
            regrouped = [[groups[place] for place in own] for own in places]
            parts = self._split(segments, regrouped, groups[-1] + 1)
            members = [list(same) for _, same in groupby(range(len(groups)), groups.__getitem__)]
            scripts = [
                scripts[own[0]] if len(own) == 1 else self._script(part)
                for own, part in zip(members, parts, strict=True)
            ]
        stretches: list[Stretch] = []
        for part, script in zip(parts, scripts, strict=True):
            stretches += [Stretch(part, script)] if script else self._narrow(part, depth)
        return stretches

    def _script(self, segments: list[Segment]) -> Script | None:
        return best_script(segments, self._edges, self._runs)

    def _blocks(self, segments: list[Segment]) -> dict[str, int]:
        """The block of each landmark."""
        uses, half = tally(segments, set), runs_of(segments) / 2
        ranks: Counter[str] = Counter()
        for segment in segments:
            met = (code for code in dict.fromkeys(segment.route) if uses[code] > half)
            for rank, code in enumerate(met):
                ranks[code] += rank * segment.runs
        landmarks = sorted(ranks, key=lambda code: (ranks[code] / uses[code], code))
        order = {code: index for index, code in enumerate(landmarks)}
        crossings = [0] * len(landmarks)
        for segment in segments:
            # A run that goes back from landmark j to i crosses every cut between the two.
            furthest, returns = 0, {}
            for index in [order[code] for code in segment.route if code in order]:
                if index < furthest:
                    returns[index] = furthest
                else:
                    furthest = index
            covered = 0
            for index, start in sorted(returns.items()):
                for cut in range(max(index, covered) + 1, start + 1):
                    crossings[cut] += segment.runs
                covered = max(covered, start)
        cuts = accumulate(int(runs < self._tolerated) for runs in crossings)
        return {code: cut - 1 for code, cut in zip(landmarks, cuts, strict=True)}

    def _split(
        self, segments: list[Segment], places: list[list[int]], count: int
    ) -> list[list[Segment]]:
        """Put each segment's messages in the parts that `places` name."""
        parts: list[list[Segment]] = [[] for _ in range(count)]
        for segment, own in zip(segments, places, strict=True):
            pieces: list[list[str]] = [[] for _ in range(count)]
            for code, place in zip(segment.route, own, strict=True):
                pieces[place].append(code)
            last = max(own, default=-1) if segment.is_last else count
            reached = last + 1 if segment.signature in self._cut_short else count
            for place, piece in enumerate(pieces[:reached]):
                parts[place].append(
                    Segment(segment.signature, segment.runs, "".join(piece), place == last)
                )
        return parts

    def _narrow(self, segments: list[Segment], depth: int) -> list[Stretch]:
        places = depth and (self._shared_ends(segments) or self._waypoint(segments))
        if not places:
            return [Stretch(segments, None)]
        stretches: list[Stretch] = []
        for part in self._split(segments, places, 3):
            script = self._script(part)
            stretches += [Stretch(part, script)] if script else self.align(part, depth - 1)
        return stretches

    def _shared_ends(self, segments: list[Segment]) -> list[list[int]] | None:
        """Set apart the steps with which every run begins and ends the stretch."""
        opening = self._opening(segments)
        remainders = [segment.route.removeprefix(opening) for segment in segments]
        closing = self._opening(
            [
                segment._replace(route=rest[::-1])
                for segment, rest in zip(segments, remainders, strict=True)
            ]
        )[::-1]
        if not opening and not closing:
            return None
        places = []
        for segment, rest in zip(segments, remainders, strict=True):
            middle = len(rest.removesuffix(closing))
            places.append(
                [0] * (len(segment.route) - len(rest)) + [1] * middle + [2] * (len(rest) - middle)
            )
        return places

    def _opening(self, segments: list[Segment]) -> Route:
        needed, length = runs_of(segments) - self._tolerated, 0
        while True:
            counts: Counter[str] = Counter()
            for segment in segments:
                counts[segment.route[length : length + 1]] += segment.runs
            code, runs = counts.most_common(1)[0]
            if not code or runs <= needed:
                return segments[0].route[:length]
            segments = [
                segment for segment in segments if segment.route[length : length + 1] == code
            ]
            length += 1

    def _waypoint(self, segments: list[Segment]) -> list[list[int]] | None:
        """Split at an agent that every run passes, with other agents before it than after."""
        edges = self._edges
        passes = tally(segments, lambda route: {edges[code].sender for code in set(route[1:])})
        needed = runs_of(segments) - self._tolerated
        agents = sorted(agent for agent, runs in passes.items() if runs > needed)
        all_senders = [[edges[code].sender for code in segment.route] for segment in segments]
        for agent in agents[:_WAYPOINTS_TRIED]:
            places = []
            before: Counter[str] = Counter()
            after: Counter[str] = Counter()
            for segment, senders in zip(segments, all_senders, strict=True):
                cut = senders.index(agent) if agent in senders else len(senders)
                before.update(dict.fromkeys(senders[:cut], segment.runs))
                after.update(dict.fromkeys(senders[cut:], segment.runs))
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


def _join_varied(parts: list[list[Segment]], scripts: list[Script | None]) -> list[int]:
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


def _overlap(one: list[Segment], other: list[Segment]) -> bool:
    first, second = tally(one, set), tally(other, set)
    return 2 * (first & second).total() > min(first.total(), second.total())


def _widen(stretches: list[Stretch], step: int) -> list[Stretch]:
    """Join to each region what follows it, or what precedes it, while that adds no new edge."""
    widened: list[Stretch] = []
    region_codes: set[str] = set()
    for stretch in stretches[::step]:
        if stretch.script is None:
            uses = tally(stretch.segments, set)
            region_codes = {
                code for code in uses if uses[code] >= VARIES * runs_of(stretch.segments)
            }
        elif region_codes and stretch.script.codes <= region_codes:
            widened[-1] = _joined(*[widened[-1], stretch][::step])
            continue
        else:
            region_codes = set()
        widened.append(stretch)
    return widened[::step]


def _joined(first: Stretch, second: Stretch) -> Stretch:
    segments = {segment.signature: segment for segment in first.segments}
    for segment in second.segments:
        start = segments[segment.signature]
        segments[segment.signature] = start._replace(
            route=start.route + segment.route, is_last=start.is_last or segment.is_last
        )
    return Stretch(list(segments.values()), None)
