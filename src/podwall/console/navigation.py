"""The pages on offer, grouped by job. One that the ledger has no use for is hidden."""

from collections.abc import Callable
from typing import NamedTuple

from podwall.console.permissions import may_open, sees
from podwall.console.site import Site
from podwall.ledger import breakers, costs, graphs, schedules
from podwall.ledger.bus import messages
from podwall.ledger.queues import lanes
from podwall.ledger.sql import Tx
from podwall.ledger.users import User


class Section(NamedTuple):
    path: str
    label: str
    is_used: Callable[[Site, Tx, User], bool] = lambda site, tx, user: True


def _has_queues(site: Site, tx: Tx, user: User) -> bool:
    return bool(lanes.all_queues(tx) or schedules.all_schedules(tx))


def _has_breakers(site: Site, tx: Tx, user: User) -> bool:
    return bool(breakers.circuits(tx))


def _has_events(site: Site, tx: Tx, user: User) -> bool:
    return messages.has_published(tx)


def _has_costs(site: Site, tx: Tx, user: User) -> bool:
    return costs.has_any(tx, user.owners)


def _has_pods(site: Site, tx: Tx, user: User) -> bool:
    for digest in graphs.digests(tx):
        if digest not in site.pod_owners:
            graph = graphs.get(tx, digest).graph
            has_pod = any(node.pod for node in graph.nodes.values())
            site.pod_owners[digest] = graph.owner if has_pod else None
        if (owner := site.pod_owners[digest]) and sees(user, owner):
            return True
    return False


_JOBS = {
    "Respond": [Section("", "Runs"), Section("inbox", "Inbox")],
    "Operate": [
        Section("queues", "Queues and schedules", _has_queues),
        Section("breakers", "Breakers", _has_breakers),
        Section("traces", "Traces", _has_events),
        Section("dead-letters", "Dead letters", _has_events),
    ],
    "Review": [Section("costs", "Costs", _has_costs), Section("pods", "Pods", _has_pods)],
}


def navigation(site: Site, tx: Tx, user: User, current: str) -> dict[str, list[Section]]:
    def is_offered(one: Section) -> bool:
        return one.path == current or (may_open(user, one.path) and one.is_used(site, tx, user))

    offered = {job: list(filter(is_offered, sections)) for job, sections in _JOBS.items()}
    return {job: sections for job, sections in offered.items() if sections}
