"""What follows from the events of pods and budgets, and when those are refused."""

from podwall.base.shell import command
from podwall.core import budget, pods
from podwall.core.events import Paged, Report
from podwall.core.state import RunState


def reserved(state: RunState, event: budget.Reserved) -> None:
    state.spending.reserve(state.graph, state.seq, state.now, event)


def settled(state: RunState, event: budget.Settled) -> None:
    cost = budget.Cost.of(event.tokens, event.dollars)
    state.spending.settle(event.step, event.reservation, cost, event.fault)


def opened(state: RunState, event: pods.DebateOpened) -> None:
    state.debates[event.step] = pods.DebateState(state.now)


def turn_ended(state: RunState, event: pods.TurnEnded) -> None:
    state.spending.forfeit(event.step, event.member)
    state.debates[event.step].attempts.setdefault((event.round, event.member), []).append(event)


def decided(state: RunState, event: pods.WallDecided) -> None:
    state.spending.forfeit(event.step)
    state.debates[event.step].decision = event
    node = state.graph.node_of(event.step)
    if event.reason is None or node.pod is None:
        return
    owner = node.owner or state.graph.owner
    lines = (
        f"Run '{state.run_id}': the wall of pod '{event.step}' rejected ({event.reason}). "
        f"{event.detail}".rstrip(),
        node.pod.rules.get("on_reject") or "The run goes on with the pod's default.",
        f"Owner: {owner}. See: {command('show', state.run_id)}",
    )
    state.note(Paged(owner, f"pod:{event.step}", "\n".join(lines)))


def refusal(state: RunState, event: Report) -> str | None:
    """For a report whose token is good."""
    debate = state.debates.get(event.step)
    match event:
        case pods.DebateOpened() if debate is not None:
            return f"has opened the debate of '{event.step}' already"
        case budget.Settled() if event.reservation not in state.spending.holds.get(event.step, ()):
            return "has charged this reservation already"
        case budget.Reserved() | pods.TurnEnded() | pods.WallDecided() if (
            debate and debate.decision
        ):
            return f"has closed the debate of '{event.step}'"
        case budget.Reserved() | pods.TurnEnded() if debate and debate.finished(
            event.round, event.member or ""
        ):
            return f"has moved on from this turn of '{event.member}'"
        case budget.Reserved() if event.tokens:
            accounts = state.spending.around(state.graph, event.step)
            if not budget.fits(accounts, budget.Cost.of(event.tokens, event.dollars)):
                return f"has no room for {event.tokens:,} more tokens"
    return None
