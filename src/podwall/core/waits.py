"""Steps that wait for a person or a signal, and hold nothing but a timer meanwhile."""

from podwall.base.shell import command
from podwall.core import jobs
from podwall.core.commands import Task
from podwall.core.events import Asked, AwaitingSignal, PageCleared, Paged, QuestionClosed
from podwall.core.graph import NodeKind
from podwall.core.state import Job, RunState, Signals, Step
from podwall.core.values import Value


def begin(state: RunState, step: Step) -> None:
    timeout = step.node.timeout
    step.deadline = None if timeout is None else state.now + timeout
    _wait(state, step)


def close(state: RunState, step: Step) -> None:
    del state.waits[step.id]
    state.leave(step)
    if step.node.kind is NodeKind.ASK:
        state.note(QuestionClosed(step.id))
    else:
        signals = signals_of(state, step)
        del signals.waiting[step]
        if signals.paged and not signals.waiting:
            signals.paged = False
            state.note(PageCleared(f"signal:{step.node.text}"))


def accept(state: RunState, step: Step, digest: str) -> None:
    """Have a worker check a value from outside against the real contract, and seal it."""
    jobs.issue(state, Job(step, Task.ACCEPT, step.inputs, subject=Value(digest=digest)))


def refuse(state: RunState, step: Step, digest: str | None, reason: str) -> None:
    """The value fitted the schema but not the contract's own validators: wait on."""
    if step.node.kind is NodeKind.WAIT:
        signals = signals_of(state, step)
        position = signals.taken[_reader(step)] = signals.taken[_reader(step)] - 1
        if signals.received[position : position + 1] == [digest]:
            del signals.received[position]
    _wait(state, step, reason)
    if step.node.kind is NodeKind.WAIT and step.id in state.waits:
        _page_refusal(state, step, reason)


def _page_refusal(state: RunState, step: Step, reason: str) -> None:
    """The sender was told that its signal is recorded, and will not send another unasked."""
    name, owner = step.node.text, state.graph.owner
    text = (
        f"Run '{state.run_id}' refused the signal '{name}' and waits for another: {reason}\n"
        f"Owner: {owner}. See: {command('why', state.run_id)}"
    )
    signals_of(state, step).paged = True
    state.note(Paged(owner, f"signal:{name}", text))


def signal(state: RunState, name: str, digest: str) -> None:
    signals = state.signals.setdefault(name, Signals())
    signals.received.append(digest)
    for step in list(signals.waiting):
        close(state, step)
        _wait(state, step)


def signals_of(state: RunState, step: Step) -> Signals:
    return state.signals.setdefault(step.node.text or "", Signals())


def _reader(step: Step) -> tuple[str, str]:
    """Every wait sees a signal, but the iterations of a `repeat` take one each."""
    return step.node.id, step.frame.lane


def _wait(state: RunState, step: Step, refusal: str | None = None) -> None:
    node = step.node
    text = node.text or ""
    if node.kind is NodeKind.ASK:
        question = text
        if step.cause:
            question += f"\nThe failure ({step.cause.kind}): {step.cause.message}"
        if refusal:
            question += f"\nThe last answer was refused: {refusal}"
        owner = node.owner or state.graph.owner
        state.note(Asked(step.id, owner, question, step.inputs, step.deadline))
    else:
        signals = signals_of(state, step)
        taken = signals.taken.get(_reader(step), 0)
        if taken < len(signals.received):
            signals.taken[_reader(step)] = taken + 1
            accept(state, step, signals.received[taken])
            return
        signals.waiting[step] = None
        state.note(AwaitingSignal(step.id, text, step.deadline))
    state.waits[step.id] = step
    state.enter(step)
    if step.deadline is not None:
        state.set_timer(step, step.deadline)
