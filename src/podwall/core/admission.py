"""Whether an event may be appended now. Rivals meet here, under the run's lock; the first wins.

A stored history is folded without these checks. So a rule may be made stricter here, as long as
`decide` goes on handling the events that the older rule let in.
"""

from podwall.base.errors import ConflictError
from podwall.base.shell import command, resolve_command
from podwall.core import debates, events
from podwall.core.commands import Task
from podwall.core.constructs import construct_of
from podwall.core.events import Event, Finding
from podwall.core.failures import clears_way_for_fallback
from podwall.core.graph import Graph, NodeKind
from podwall.core.requests import can_go_forward, has_landed, is_cancelled
from podwall.core.saga import ways_to_settle
from podwall.core.state import Blocker, Construct, Job, RunState, Signals
from podwall.core.subcalls import CallMade
from podwall.core.values import ErrorKind, Status


def refusal(state: RunState, event: Event) -> str | None:
    """Why the event cannot happen, in words that follow "Run 'x' ", or None if it can."""
    if state.ended:
        return f"has already ended: it is {state.ended}"
    match event:
        case events.Report():
            # This is what refuses a late result: the job is over, or another attempt has it.
            job = state.jobs.get(event.step)
            if job is None or not _may_report(job, event):
                return f"has moved on from this attempt of '{event.step}'"
            return debates.refusal(state, event)
        case events.AttemptStarted() if not _awaits_start(state, event):
            return f"is not waiting for '{event.step}' to start"
        case events.TimerFired() if event.step not in state.timers:
            return f"has no timer for '{event.step}'"
        case events.Admitted() if state.status is not Status.QUEUED:
            return f"is {state.status}, not queued"
        case events.CancelRequested() if state.saga.halted:
            return _halted(state) or "is already being undone"
        case events.Answered() if event.step not in state.waits:
            return "no longer asks this question: it was answered, timed out or withdrawn"
        case events.Signalled():
            return _signal_refusal(state, event.name)
        case events.RetryRequested():
            return _retry_refusal(state)
        case events.Resolved():
            return _resolution_refusal(state, event)
    return None


def refused(run_id: str, reason: str) -> ConflictError:
    # A full stop after a command would be pasted with it.
    is_finished = reason.endswith(".") or ": podwall " in reason
    return ConflictError(f"Run '{run_id}' {reason}{'' if is_finished else '.'}")


def _halted(state: RunState) -> str | None:
    """Words for a halted run that is stuck, since nothing is being undone in it."""
    if state.status is not Status.STUCK:
        return None
    return f"has {'been cancelled' if is_cancelled(state) else 'failed'} already, and is stuck"


def _awaits_start(state: RunState, event: events.AttemptStarted) -> bool:
    job = state.jobs.get(event.step)
    if job is None or job.call is None or job.token is not None:
        return False
    undoing = isinstance(event, events.CompensationStarted)
    return undoing == (job.task is Task.COMPENSATE) and event.call in (None, job.call.id)


def _may_report(job: Job, event: events.Report) -> bool:
    if job.token is None:  # only a call that stands for a whole attempt needs no start
        return isinstance(event, CallMade) and job.call is not None and job.call.id == event.token
    return job.token == event.token


def _signal_refusal(state: RunState, name: str) -> str | None:
    signals = state.signals.get(name) or Signals()
    if signals.waiting:
        return None
    if state.saga.halted:
        return f"{_halted(state) or 'is being undone'}, and waits for no signal"
    used_up = len(signals.received) <= max(signals.taken.values(), default=0)
    if signals.received and not (used_up and _takes_many(state.graph, name)):
        return f"already has the signal '{name}'"
    if signals.missed and not _may_wait_again(state.graph, name):
        return f"has stopped waiting for the signal '{name}': it timed out"
    return None


def _loops_around(graph: Graph, signal: str) -> list[type[Construct]]:
    """The loops that have a wait for this signal inside them."""
    return [
        construct
        for node in graph.nodes.values()
        if (construct := construct_of(node)).is_loop
        if any(inner.kind is NodeKind.WAIT and inner.text == signal for inner in graph.inside(node))
    ]


def _takes_many(graph: Graph, signal: str) -> bool:
    return any(loop.takes_signals_in_turn for loop in _loops_around(graph, signal))


def _may_wait_again(graph: Graph, signal: str) -> bool:
    waits = sum(n.kind is NodeKind.WAIT and n.text == signal for n in graph.nodes.values())
    return waits > 1 or bool(_loops_around(graph, signal))


def _retry_refusal(state: RunState) -> str | None:
    blockers = state.blockers.values()
    if state.stranded or any(blocker.job is not None for blocker in blockers):
        return None
    if not blockers:
        return f"is {state.status}, not stuck"
    # Doubt must be settled first. An overrun settles itself, and holds up no other step.
    unsettled = [blocker for blocker in blockers if not has_landed(blocker)]
    if any(map(can_go_forward, blockers)):
        unsettled = [blocker for blocker in unsettled if blocker.step.id not in state.overrun]
        if not unsettled:
            return None
    if unsettled:
        return f"cannot retry '{unsettled[0].step.id}'. {unsettled[0].failure.message}"
    step = next(iter(blockers)).step
    saga = step.frame.saga.outermost_halted()
    assert saga is not None
    return (
        f"cannot be carried on, as {saga.why_not_resumable}. It is stuck at '{step.id}'.\n"
        f"{ways_to_settle(state, step)}"
    )


def _resolution_refusal(state: RunState, event: events.Resolved) -> str | None:
    blocker = state.blockers.get(event.step)
    if blocker is None:
        return f"is not stuck at '{event.step}'"
    if blocker.failure.kind is ErrorKind.TIMEOUT:
        return f"cannot resolve '{event.step}'. {blocker.failure.message}"
    if event.finding is Finding.KEEP:
        return _keep_refusal(state, blocker)
    if blocker.step.result is not None and event.finding is not Finding.UNDONE:
        resolve = resolve_command(state.run_id, event.step, "--undone")
        return (
            f"has the result of '{event.step}' already, so it did happen.\n"
            f"If it has been undone by hand: {resolve}\n"
            f"For the other choices, see: {command('why', state.run_id)}"
        )
    if blocker.job is not None and event.finding is Finding.RESULT:
        return f"is undoing '{event.step}', so it takes no result: use --undone or --not-done"
    return None


def _keep_refusal(state: RunState, blocker: Blocker) -> str | None:
    name = blocker.step.id
    if blocker.job is None and not has_landed(blocker):
        resolve = resolve_command(state.run_id, name, "--result", "JSON")
        return (
            f"cannot keep the effect of '{name}', which may or may not have happened.\n"
            f"If it happened, say so first: {resolve}\n"
            f"For the other choices, see: {command('why', state.run_id)}"
        )
    if blocker.job is not None and clears_way_for_fallback(blocker.job):
        return (
            f"cannot keep the effect of '{name}', since its fallback would make it again.\n"
            f"To give the run up first: {command('cancel', state.run_id)}"
        )
    return None


def stuck_steps(state: RunState, name: str, finding: Finding) -> list[str]:
    """The steps that a person means by an id, or by the name of a stage.

    What happened must be found out step by step, but one decision can keep all of a stage's steps.
    """
    stuck = {step: blocker.step.node.stage for step, blocker in state.blockers.items()}
    steps = [name] if name in stuck else [step for step in stuck if stuck[step] == name]
    if not steps or (steps[1:] and finding is not Finding.KEEP):
        places = ", ".join(f"'{step}'" for step in steps or stuck)
        where = f"stuck at {places}: name one of those" if places else f"{state.status}"
        if state.stranded and not places:
            where = "stuck only because no worker has code that fits it"
        raise ConflictError(f"Run '{state.run_id}' cannot resolve {name!r:.80}. It is {where}.")
    # The last comes first, since the run's error is its first blocker's, and then changes once.
    return steps[::-1]
