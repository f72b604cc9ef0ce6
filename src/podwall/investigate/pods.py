"""How each pod has fared over many runs, as JSON data. It needs none of the user's code."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median, median_low

from podwall.core import money
from podwall.core.graph import Graph, Node, Terms
from podwall.core.pods import DebateOpened, TurnTaken, WallDecided
from podwall.define import wall
from podwall.define.wall import Reason
from podwall.investigate.views import View, timestamp
from podwall.ledger import graphs, lookups
from podwall.ledger.sql import Tx

ENOUGH = 20  # decided debates, below which nothing is said of a pod's worth
_ENOUGH_IF_ALWAYS = 5  # to warn of a pod that has never been accepted
_SELDOM, _OFTEN, _MOSTLY = 0.05, 0.25, 0.5
_OUT_OF_BUDGET = (Reason.NO_AGREEMENT, Reason.BUDGET_TOKENS, Reason.BUDGET_SECONDS)
_KINDS = (DebateOpened.kind, TurnTaken.kind, WallDecided.kind)


@dataclass(slots=True)
class _Debate:
    run: str
    node: Node
    terms: Terms
    opened: float
    stances: dict[int, list[str]] = field(default_factory=dict)  # by round
    seconds: float = 0.0
    decision: WallDecided | None = None


def pods(
    tx: Tx,
    *,
    since: float = 0.0,
    pipeline: str | None = None,
    owners: Collection[str] | None = None,
) -> list[View]:
    """One for each pod of each pipeline. Rates and figures are of the decided debates.

    `first_vote` sorts those that ended in agreement by what the blind first round had said:

    agreed      the members agreed at once
    confirmed   they argued, and agreed on the stance that had had the most votes
    changed     they argued, and agreed on another
    tied        no stance had had the most votes
    """
    found: dict[tuple[str, str], list[_Debate]] = {}
    for digest in graphs.digests(tx):
        graph = graphs.get(tx, digest).graph
        is_chosen = pipeline in (None, graph.name) and (owners is None or graph.owner in owners)
        if is_chosen and any(node.pod for node in graph.nodes.values()):
            for debate in _debates(tx, digest, graph, since):
                found.setdefault((graph.name, debate.node.stage), []).append(debate)
    return [_health(name, pod, debates) for (name, pod), debates in sorted(found.items())]


def _debates(tx: Tx, digest: str, graph: Graph, since: float) -> Iterator[_Debate]:
    debates: dict[tuple[str, str], _Debate] = {}
    for run, at, event in lookups.events_of_graph(tx, graph.name, digest, _KINDS, since):
        match event:
            case DebateOpened(step=step):
                node = graph.node_of(step)
                assert node.pod is not None
                debates[run, step] = _Debate(run, node, node.pod, at)
            case TurnTaken(step=step):
                debates[run, step].stances.setdefault(event.round, []).append(event.stance)
            case WallDecided(step=step):
                debate = debates[run, step]
                debate.decision, debate.seconds = event, at - debate.opened
    yield from debates.values()


def _health(pipeline: str, pod: str, debates: list[_Debate]) -> View:
    debates.sort(key=lambda debate: debate.opened)
    latest = debates[-1]
    decided = [(debate, debate.decision) for debate in debates if debate.decision]
    reasons = Counter(decision.reason for _, decision in decided if decision.reason)
    examples = {decision.reason: debate.run for debate, decision in decided}
    votes = Counter(_first_vote(debate, decision) for debate, decision in decided)
    view: View = {
        "pipeline": pipeline,
        "pod": pod,
        "owner": latest.node.owner,
        "checkpoint": latest.terms.checkpoint,
        "last": timestamp(latest.opened),
        "debates": len(decided),
        "undecided": len(debates) - len(decided),
        "accepted": len(decided) - reasons.total(),
        "rejected": reasons.total(),
        "rejection_rate": reasons.total() / len(decided) if decided else None,
        "reasons": [
            {"reason": reason, "debates": n, "rate": n / len(decided), "run": examples[reason]}
            for reason, n in reasons.most_common()
        ],
        "rounds": _statistics([one.rounds for _, one in decided], latest.terms.rounds),
        "tokens": _statistics([one.tokens for _, one in decided], latest.terms.tokens),
        "dollars": _dollars([one.dollars for _, one in decided], latest.terms.dollars),
        "seconds": _statistics([debate.seconds for debate, _ in decided], latest.terms.seconds),
        "first_vote": {kind: votes[kind] for kind in ("agreed", "confirmed", "changed", "tied")},
    }
    out_of_budget = sum(reasons[reason] for reason in _OUT_OF_BUDGET)
    overruled = sum(len({*one.stances[1]}) > 1 for one, ruling in decided if ruling.digest)
    return view | {"remarks": list(_remarks(view, out_of_budget, overruled))}


def _first_vote(debate: _Debate, decision: WallDecided) -> str | None:
    if decision.digest is None:
        return None
    if decision.rounds == 1:
        return "agreed"
    (leader, votes), *others = Counter(debate.stances[1]).most_common(2)
    if others and others[0][1] == votes:
        return "tied"
    agreed = wall.agreed(debate.stances[decision.rounds], majority=debate.terms.majority)
    return "confirmed" if agreed == leader else "changed"


def _statistics(values: Sequence[float], budget: float | None) -> View:
    """`budget` is the limit that the latest debate had."""
    if not values:
        return {"total": 0, "mean": None, "median": None, "most": None, "budget": budget}
    middle = {"mean": fmean(values), "median": median(values)}
    return {"total": sum(values), **middle, "most": max(values), "budget": budget}


def _dollars(values: Sequence[str | None], budget: str | None) -> View:
    """The same figures as text. All are None if any debate had a model without a price."""
    amounts = [money.amount(value) for value in values if value is not None]
    if not amounts or len(amounts) < len(values):
        return dict.fromkeys(("total", "mean", "median", "most")) | {"budget": budget}
    total = sum(amounts)
    figures = {"total": total, "mean": total // len(amounts), "median": median_low(amounts)}
    figures["most"] = max(amounts)
    return {name: money.text(amount) for name, amount in figures.items()} | {"budget": budget}


def _remarks(pod: View, out_of_budget: int, overruled: int) -> Iterator[View]:
    """`overruled` counts the agreements in whose blind first vote someone had differed."""
    debates, rejected = pod["debates"], pod["rejected"]
    has_enough, agreements = debates >= ENOUGH, sum(pod["first_vote"].values())
    is_always = rejected == debates >= _ENOUGH_IF_ALWAYS
    if is_always or (has_enough and rejected >= _MOSTLY * debates):
        text = (
            f"The wall rejected {rejected:,} of {debates:,} debates, so those runs paid for a "
            "debate and got the pod's default. Look into the commonest reason first."
        )
        yield {"kind": "mostly_rejected", "text": text}
    elif agreements >= ENOUGH:
        yield _worth(pod, agreements, overruled)
    elif has_enough:
        text = (
            f"Only {agreements:,} debates ended in agreement. It takes {ENOUGH} to tell whether "
            "the pod is worth its cost."
        )
        yield {"kind": "few_agreements", "text": text}
    if has_enough and out_of_budget >= _OFTEN * debates:
        text = (
            f"{out_of_budget:,} of {debates:,} debates ran out of rounds, tokens or time. "
            "The pod may be outgrown: narrow its question, or split it."
        )
        yield {"kind": "outgrown", "text": text}


def _worth(pod: View, agreements: int, overruled: int) -> View:
    if pod["rounds"]["budget"] == 1:
        mattered, what = overruled, "It has one round, whose vote overruled a member"
        if_seldom = "One member alone would have given much the same verdicts in those."
        if_often = "One member alone would decide otherwise."
    else:
        mattered = pod["first_vote"]["changed"] + pod["first_vote"]["tied"]
        what = "Debating changed or settled the blind first vote"
        if_seldom = "One round with agreement='majority' would decide much the same."
        if_often = "One round would decide otherwise."
    is_seldom = mattered < _SELDOM * agreements
    text = f"{what} in {mattered:,} of {agreements:,} agreements. "
    text += if_seldom if is_seldom else if_often
    return {"kind": "not_worth_it" if is_seldom else "worth_it", "text": text}
