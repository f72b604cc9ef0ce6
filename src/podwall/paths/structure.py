"""The shape of a log: its spine, its regions, and the verdict that they lead to."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import StrEnum
from itertools import accumulate

from podwall.paths.alignment import align
from podwall.paths.log import Edges, Log, Route
from podwall.paths.regions import Region, describe
from podwall.paths.rounds import with_whole_rounds
from podwall.paths.scripts import Script

ENOUGH_RUNS = 30
"""With 30 runs, a route that a tenth of all runs take is seen 19 times in 20."""
SWARM_MESSAGES = 0.75
SWARM_AGENTS = 2 / 3
SWARM_STRAYS = 0.5

_SAMPLE_MESSAGES = 50_000
_SAMPLE_RUNS = 400


class Shape(StrEnum):
    PIPELINE = "pipeline"
    BRANCH_POINT = "branch_point"
    SWARM = "swarm"


@dataclass(frozen=True)
class Structure:
    flow: list[Script | Region]
    runs: int
    """How many runs were aligned. The figures below are of those."""
    routes: Counter[tuple[object, ...]]
    on_spine: float
    """The share of runs that keep to the script everywhere outside the regions."""
    traffic: Counter[str]
    spine_agents: frozenset[str]

    @property
    def regions(self) -> list[Region]:
        return [stretch for stretch in self.flow if isinstance(stretch, Region)]

    def message_share(self, *regions: Region) -> float:
        codes = {code for region in regions for code in region.codes}
        return sum(self.traffic[code] for code in codes) / self.traffic.total()

    def agent_share(self, *regions: Region) -> float:
        agents = {agent for region in regions for agent in region.agents}
        return len(agents) / max(1, len(agents | self.spine_agents))

    @property
    def strays_everywhere(self) -> bool:
        return 1 - self.on_spine > SWARM_STRAYS

    @property
    def varies_everywhere(self) -> bool:
        """One region is nearly the whole flow."""
        regions = self.regions
        return (
            len(regions) == 1
            and not regions[0].is_one_choice
            and self.message_share(*regions) >= SWARM_MESSAGES
            and self.agent_share(*regions) >= SWARM_AGENTS
        )

    @property
    def shape(self) -> Shape:
        if len(self.regions) > 1 or self.strays_everywhere or self.varies_everywhere:
            return Shape.SWARM
        return Shape.BRANCH_POINT if self.regions else Shape.PIPELINE


def find_structure(log: Log) -> Structure:
    sample = _sample(log.signatures)
    signatures = with_whole_rounds(sample, log.edges)
    stretches = align(signatures, log.edges)
    scripted = {a for s in stretches if s.script for c in s.script.route for a in log.edges[c]}
    flow = [s.script or describe(s.segments, log.edges, scripted) for s in stretches]
    departures: defaultdict[int, list[object]] = defaultdict(list)
    strays = set()
    for place, stretch in enumerate(flow):
        if isinstance(stretch, Region):
            for signature, route in stretch.route_of.items():
                departures[signature].append((place, route))
        else:
            for segment in stretch.strays:
                departures[segment.signature].append((place, segment.route))
                strays.add(segment.signature)
    weights = [runs for _, runs in sorted(signatures.items())]
    routes: Counter[tuple[object, ...]] = Counter()
    for signature, runs in enumerate(weights):
        routes[tuple(departures[signature])] += runs
    return Structure(
        [s for s in flow if isinstance(s, Region) or s.route or s.loops],
        sum(weights),
        routes,
        1 - sum(weights[signature] for signature in strays) / sum(weights),
        traffic_of(sample),
        _spine_agents(flow, log.edges),
    )


def traffic_of(signatures: Counter[Route]) -> Counter[str]:
    """The number of messages on each edge."""
    equally_common = defaultdict(list)
    for route, runs in signatures.items():
        equally_common[runs].append(route)
    traffic: Counter[str] = Counter()
    for runs, routes in equally_common.items():
        traffic.update({code: n * runs for code, n in Counter("".join(routes)).items()})
    return traffic


def _spine_agents(flow: list[Script | Region], edges: Edges) -> frozenset[str]:
    agents: set[str] = set()
    for stretch in flow:
        if isinstance(stretch, Region):
            agents.update(filter(None, (stretch.after, stretch.before)))
        else:
            agents.update(agent for code in stretch.route for agent in edges[code])
    return frozenset(agents)


def _sample(signatures: Counter[Route]) -> Counter[Route]:
    """Every nth run in the order of their signatures, if there are too many to align quickly."""
    total = signatures.total()
    if sum(map(len, signatures)) <= _SAMPLE_MESSAGES:
        return signatures
    messages = sum(len(route) * runs for route, runs in signatures.items())
    wanted = min(total, max(_SAMPLE_RUNS, total * _SAMPLE_MESSAGES // messages))
    routes = sorted(signatures)
    sample: Counter[Route] = Counter()
    taken = 0
    for route, passed in zip(routes, accumulate(map(signatures.__getitem__, routes)), strict=True):
        if (due := passed * wanted // total) > taken:
            sample[route], taken = due - taken, due
    return sample
