"""Everything that is known of a log, as plain data for `--json` and for the other faces."""

from collections import Counter
from dataclasses import dataclass
from heapq import nsmallest
from itertools import accumulate
from typing import Any

from podwall.paths import scripts, structure
from podwall.paths.log import Edge, Log, Route
from podwall.paths.regions import Region
from podwall.paths.structure import Structure, find_structure, traffic_of

TOP = 10
_MOST_LOOPS = 8


@dataclass(frozen=True)
class Signature:
    route: Route
    runs: int
    share: float
    cumulative_share: float


@dataclass(frozen=True)
class LogReport:
    log: Log
    structure: Structure
    runs: int
    traffic: Counter[Edge]
    agents: list[str]
    """The busiest first."""
    top: list[Signature]

    @property
    def messages(self) -> int:
        return self.traffic.total()

    @property
    def distinct(self) -> int:
        return len(self.log.signatures)

    @property
    def links_used(self) -> int:
        """Pairs of agents that talk, in either direction."""
        return len({frozenset(edge) for edge in self.traffic if edge.sender != edge.recipient})

    @property
    def links_possible(self) -> int:
        return len(self.agents) * (len(self.agents) - 1) // 2

    @property
    def has_enough_runs(self) -> bool:
        return self.runs >= structure.ENOUGH_RUNS

    def edges(self, route: Route) -> list[Edge]:
        return list(map(self.log.edges.__getitem__, route))

    def loops(self, script: scripts.Script) -> list[scripts.Loop]:
        """The loops worth showing: common ones that lead back, unlike a message sent twice."""
        edges = self.log.edges
        return [
            loop
            for loop in script.loops
            if loop.runs >= scripts.HABIT * self.structure.runs
            and edges[loop.route[0]].sender in {edges[code].recipient for code in loop.route}
        ][:_MOST_LOOPS]

    def as_json(self) -> dict[str, Any]:
        found = self.structure
        return {
            "runs": self.runs,
            "messages": self.messages,
            "agents": len(self.agents),
            "links": {"used": self.links_used, "possible": self.links_possible},
            "skipped": self.log.skipped,
            "distinct": self.distinct,
            "top": [
                {
                    "runs": one.runs,
                    "share": one.share,
                    "cumulative_share": one.cumulative_share,
                    "signature": self.edges(one.route),
                }
                for one in self.top
            ],
            "shape": found.shape.value,
            "enough_runs": self.has_enough_runs,
            "aligned_runs": found.runs,
            "folded": len(found.routes),
            "on_spine": found.on_spine,
            "branch_points": [self._region_json(region) for region in found.regions],
            "thresholds": {
                "enough_runs": structure.ENOUGH_RUNS,
                "varies": scripts.VARIES,
                "habit": scripts.HABIT,
                "noise": scripts.NOISE,
                "swarm_messages": structure.SWARM_MESSAGES,
                "swarm_agents": structure.SWARM_AGENTS,
                "swarm_strays": structure.SWARM_STRAYS,
            },
        }

    def _region_json(self, region: Region) -> dict[str, Any]:
        return {
            "agents": region.agents,
            "after": region.after,
            "before": region.before,
            "routes": len(region.routes),
            "one_choice": region.is_one_choice,
            "message_share": self.structure.message_share(region),
            "agent_share": self.structure.agent_share(region),
        }


def report_on(log: Log) -> LogReport:
    runs = log.signatures.total()
    traffic = Counter({log.edges[c]: n for c, n in sorted(traffic_of(log.signatures).items())})
    touches: Counter[str] = Counter()
    for edge, messages in traffic.items():
        touches.update(dict.fromkeys(edge, messages))
    # Ties go to the shorter route and then by name, so the order of the runs has no effect.
    top = nsmallest(TOP, log.signatures.items(), lambda one: (-one[1], len(one[0]), one[0]))
    return LogReport(
        log,
        find_structure(log),
        runs,
        traffic,
        [agent for agent, _ in touches.most_common()],
        [
            Signature(route, count, count / runs, so_far / runs)
            for (route, count), so_far in zip(top, accumulate(n for _, n in top), strict=True)
        ],
    )
