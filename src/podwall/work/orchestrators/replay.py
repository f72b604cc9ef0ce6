"""Holding an execution against the record: it gets the recorded outcomes, in their order, and must
make the recorded calls. Nothing here waits or writes, so workers and `podwall check` share it.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from podwall.base.errors import ContractError
from podwall.core.state import RunState, Step
from podwall.core.subcalls import Subcall, SubcallLog, SubcallOutcome
from podwall.core.values import Failure, Value
from podwall.define.context import Context
from podwall.define.orchestrator import CallError
from podwall.ledger import payloads
from podwall.ledger.sql import Tx
from podwall.work.calls import handoff
from podwall.work.calls.faults import Fault, fault_of
from podwall.work.orchestrators.execution import Execution, Made, OrchestratorHost
from podwall.work.programs import Code, incompatible

RawOf = Callable[[Value], bytes]

_SHOWN = 120  # characters of a call's arguments


class DivergedError(Exception):
    """Today's function does not do what the record says. Its text follows "Today's code"."""


class Replay:
    def __init__(
        self, code: Code, run_id: str, step: str, iteration: int, arguments: list[Any]
    ) -> None:
        """It runs the function until it first waits."""
        node = code.graph.node_of(step)
        self.code, self._node = code, node
        self.execution = Execution(code.function(node), node.bound, run_id, step)
        self.received = 0  # outcomes
        self.last: SubcallOutcome | None = None  # the latest of them
        self.last_error: CallError | None = None  # what that one raised
        self._matched = 0  # how many of its subcalls are known to be the recorded ones
        self._recorded_cancels: set[int] = set()
        self._cancels_read = self._cancels_recorded = 0
        context = Context(run_id, node.stage, 1, iteration, step, OrchestratorHost())
        self.execution.start(arguments, context)

    def outstanding(self, log: SubcallLog, most: int) -> list[SubcallOutcome]:
        """The next outcomes that the function has not had."""
        end = min(self.received + most, log.outcome_count)
        return [] if self.execution.is_over else list(log.outcomes[self.received : end])

    def deliver(self, log: SubcallLog, outcomes: Iterable[SubcallOutcome], raw_of: RawOf) -> None:
        execution = self.execution
        for outcome in outcomes:
            if execution.is_over:
                return
            made = execution.made[outcome.index] if outcome.index < len(execution.made) else None
            if made is None or made.callee.label != log.subcalls[outcome.index].callee:
                self.received = log.outcome_count  # `compare` finds the first call that differs
                return
            self._deliver(outcome, raw_of)

    def _deliver(self, outcome: SubcallOutcome, raw_of: RawOf) -> None:
        made = self.execution.made[outcome.index]
        self.received, self.last, self.last_error = self.received + 1, outcome, None
        if made.future is None:  # the function cancelled it just after it had ended
            return
        result = None
        if (value := outcome.result) is None:
            assert outcome.failure is not None
            self.last_error = CallError(outcome.failure, outcome.may_have_happened)
        else:
            try:
                result = made.callee.output.read(raw_of(value), self.code.versions_of(value))
            except ContractError as error:
                raise DivergedError(
                    f"cannot read the result of call {outcome.index} of '{self._node.stage}' as "
                    f"{made.callee.output.label}: {error}"
                ) from None
        self.execution.deliver(outcome.index, result, self.last_error)

    def doubtful(self, log: SubcallLog) -> list[Value]:
        """The recorded arguments that `compare` will have to read."""
        made, recorded = self.execution.made, log.subcalls[self._matched : log.subcall_count]
        return [
            subcall.arguments
            for subcall in recorded
            if subcall.index >= len(made) or not _is_identical(made[subcall.index], subcall)
        ]

    def compare(self, log: SubcallLog, raw_of: RawOf) -> None:
        """Raise `DivergedError` at the first recorded call that the function has not made."""
        execution = self.execution
        for subcall in log.subcalls[self._matched : log.subcall_count]:
            made = execution.made[subcall.index] if subcall.index < len(execution.made) else None
            if made is None or not (
                _is_identical(made, subcall) or _is_same(made, subcall, raw_of)
            ):
                raise self._diverged(subcall, made, raw_of(subcall.arguments))
            made.arguments = None
            self._matched += 1
        for index in log.cancelled[self._cancels_read : log.cancelled_count]:
            if index in execution.open and not execution.is_over:
                raise DivergedError(
                    f"waits for call {index} of '{self._node.stage}', to "
                    f"'{log.subcalls[index].callee}', which the run had cancelled"
                )
            self._recorded_cancels.add(index)
        self._cancels_read = log.cancelled_count
        self._check_wired(log.subcall_count)

    def new_cancels(self) -> list[int]:
        """The subcalls that it has cancelled or left open, beyond those on record."""
        execution, recorded = self.execution, self._recorded_cancels
        cancelled = execution.cancelled
        while (
            self._cancels_recorded < len(cancelled)
            and cancelled[self._cancels_recorded] in recorded
        ):
            self._cancels_recorded += 1
        left_open = execution.open if execution.is_over else ()
        return [i for i in (*cancelled[self._cancels_recorded :], *left_open) if i not in recorded]

    def _check_wired(self, since: int) -> None:
        """A run keeps the graph that it started with, which may lack what today's code calls."""
        for made in self.execution.made[since:]:
            label = made.callee.label
            block = next((block for block in self._node.blocks if block.label == label), None)
            if block is None or made.given > block.arity:
                lacks = "does not have" if block is None else "has with fewer inputs"
                raise DivergedError(
                    f"has '{self._node.stage}' call '{label}', which the run's graph {lacks}"
                )

    def _diverged(self, subcall: Subcall, made: Made | None, recorded: bytes) -> DivergedError:
        now = "makes none" if made is None else f"is {_shown(made.callee.label, made.arguments)}"
        if made is None and self.execution.is_over:
            _, raised = self.execution.outcome()
            if raised is not None:
                now += f", since it fails ({fault_of(raised).message.rstrip('.')})"
        return DivergedError(
            f"does not repeat call {subcall.index} of '{self._node.stage}': it was "
            f"{_shown(subcall.callee, recorded)}, and now it {now}. An orchestrator must make the "
            "same calls at every replay, so clocks, chance and I/O belong in stages"
        )


def arguments_of(code: Code, step: Step, raw_of: RawOf) -> list[Any]:
    """The step's inputs under today's contracts. Raises the `Fault` that an attempt would have."""
    arguments = []
    for wanted, value in zip(code.function(step.node).inputs, step.inputs, strict=False):
        try:
            arguments.append(wanted.contract.read(raw_of(value), code.versions_of(value)))
        except ContractError as error:
            raise handoff.refused(step.node.stage, value, error) from None
    return arguments


@contextmanager
def replayed(
    code: Code, run_id: str, step: Step, log: SubcallLog, raw_of: RawOf
) -> Iterator[Replay]:
    """The step's function once it has had the log's outcomes. Nothing is called or written.

    Raises `DivergedError`, or a `Fault` if today's code cannot read the step's inputs.
    """
    replay = Replay(code, run_id, step.id, step.frame.iteration, arguments_of(code, step, raw_of))
    try:
        replay.deliver(log, replay.outstanding(log, log.outcome_count), raw_of)
        replay.compare(log, raw_of)
        yield replay
    finally:
        replay.execution.close()


def divergences(
    code: Code, run_id: str, state: RunState, raw_of: RawOf
) -> Iterator[tuple[Step, DivergedError]]:
    """Replay every orchestrator that a run still needs, and give those that leave the record."""
    for step in state.steps.values():
        log = step.construct.log() if step.construct else None
        if log is None or step.result or step.frame.saga.outermost_halted():
            continue
        if step.node.role:  # an agent would do I/O. Its record holds whatever its code says today
            continue
        try:
            # An input that cannot be read makes the run fail here, which strands nothing.
            with suppress(Fault), replayed(code, run_id, step, log, raw_of):
                pass
        except DivergedError as error:
            yield step, error


def divergence(tx: Tx, code: Code, state: RunState) -> Failure | None:
    """Why today's orchestrators would strand the run, if they would."""
    for step, error in divergences(code, state.run_id, state, partial(payloads.raw, tx)):
        return incompatible(state.run_id, step.node.stage, str(error))
    return None


def _is_identical(made: Made, subcall: Subcall) -> bool:
    return subcall.is_call_of(made.callee.label, made.digest)


def _is_same(made: Made, subcall: Subcall, raw_of: RawOf) -> bool:
    """Today's contracts may spell the same arguments differently, as after an `upgrade=`."""
    callee, versions = made.callee, subcall.arguments.contract_versions
    if callee.label == subcall.callee:
        recorded = json.loads(raw_of(subcall.arguments))
        with suppress(ContractError):
            values = [
                wanted.contract.read(payloads.compact(item), versions)
                for wanted, item in zip(callee.inputs, recorded, strict=False)
            ]
            return len(values) == len(recorded) and callee.seal(values).digest == made.digest
    return False


def _shown(callee: str, arguments: bytes | None) -> str:
    text = (arguments or b"[]")[1:-1].decode()
    return f"{callee}({text if len(text) <= _SHOWN else text[:_SHOWN] + '...'})"
