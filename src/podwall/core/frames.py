"""The forward direction: a step begins as soon as what it needs exists.

A frame closes when all its steps have ended and its result exists. That completes the run, or else
is handed to the construct that opened the frame.
"""

from functools import partial

from podwall.core import jobs, waits
from podwall.core import saga as sagas
from podwall.core.commands import Task
from podwall.core.graph import Block, Node, NodeKind, Source
from podwall.core.state import Frame, Job, Promise, RunState, Step
from podwall.core.values import Failure, Status, Value

_FIRST_TASK = {
    NodeKind.STAGE: Task.STAGE,
    NodeKind.POD: Task.STAGE,
    NodeKind.CACHED: Task.RECALL,
    NodeKind.SKIP: Task.DEFAULT,
}


def add_step(state: RunState, node: Node, frame: Frame, promise: Promise) -> Step:
    name = node.id + frame.suffix
    step = state.steps[name] = Step(name, node, frame, promise)
    return step


def begin(state: RunState, step: Step) -> None:
    """Begin a step whose inputs are in place."""
    kind = step.node.kind
    if kind in _FIRST_TASK:
        jobs.issue(state, Job(step, _FIRST_TASK[kind], step.inputs, attempt=step.attempts + 1))
    elif kind in state.constructs:
        step.construct = state.constructs[kind](state, step)
        step.construct.begin()
    else:
        waits.begin(state, step)


def deliver(state: RunState, step: Step, value: Value) -> None:
    """End a step with its result, and wake the steps that wait for it."""
    step.result = step.promise.value = value
    state.pending.extend(step.promise.waiters)
    step.promise.waiters.clear()
    state.pending.append(partial(_count_down, state, step.frame))


def fail_for_good(state: RunState, step: Step, failure: Failure) -> None:
    """Fail a step that no retry can fix: if the saga is sent forward, it fails again."""
    saga = step.frame.saga
    sagas.halt(state, saga, failure)
    state.deferred.append((saga, partial(fail_for_good, state, step, failure)))


def inner_frame(step: Step, block: Block, index: int | None = None) -> Frame:
    """A frame for one of a construct's blocks. An `index` becomes part of its steps' ids."""
    outer = step.frame
    return Frame(
        block,
        outer.saga,
        parent=outer,
        opener=step,
        suffix=outer.suffix if index is None else f"{outer.suffix}[{index}]",
        lane=outer.lane,
        index=index or 0,
        iteration=outer.iteration,
        waited_for=outer.waited_for,
    )


def open_frame(state: RunState, frame: Frame, argument: Value | None) -> None:
    """Make the frame's steps. Those that need nothing more begin before this event is over."""
    block = frame.block
    if block.argument is not None:
        frame.promises[block.argument] = Promise(argument)
    for name in block.nodes:
        promise = frame.promises[name] = Promise()
        step = add_step(state, state.graph.nodes[name], frame, promise)
        awaited = [need for need in map(frame.find, step.node.needs()) if need.value is None]
        step.missing = len(awaited) or 1
        supply = partial(_supply, state, step)
        for need in awaited:
            need.waiters.append(supply)
        if not awaited:
            state.pending.append(supply)
    # Count the block's result as well as its steps: it may come from outside the frame.
    frame.unfinished = len(block.nodes) + 1
    result = None if block.result.node is None else frame.find(block.result.node)
    queue = state.pending if result is None or result.value is not None else result.waiters
    queue.append(partial(_count_down, state, frame))


def _supply(state: RunState, step: Step) -> None:
    """One more of the things that the step needs has arrived."""
    step.missing -= 1
    if step.missing == 0:
        step.inputs = tuple([_value_of(step.frame, source) for source in step.node.inputs])
        state.unless_halted(step.frame.saga, partial(begin, state, step))


def _value_of(frame: Frame, source: Source) -> Value:
    if source.node is None:
        return Value(path=source.path, literal=source.literal)
    value = frame.find(source.node).value
    assert value is not None
    return value.at(source.path)


def _count_down(state: RunState, frame: Frame) -> None:
    frame.unfinished -= 1
    if frame.unfinished == 0:
        state.unless_halted(frame.saga, partial(_close, state, frame))


def _close(state: RunState, frame: Frame) -> None:
    value, opener = _value_of(frame, frame.block.result), frame.opener
    if opener is None:
        state.ended, state.output = Status.COMPLETED, value
    else:
        assert opener.construct is not None
        opener.construct.frame_closed(frame, value)
