"""What a fork takes over from its original, worked out on today's graph before anything is written.

The original's outcomes are appended to a dry run of the fork. A step reuses an outcome only if it
has the same id, function name and inputs. A step that is to run again stays open in the dry run, so
nothing that depends on it is reused.

An orchestrator's function will be replayed against the fork's record. So outcomes are taken over in
the original's order, and its attempts only for as long as it has had the same outcomes as then.
"""

import heapq
import json
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from podwall.base.errors import ContractError, InputError, NotFoundError
from podwall.core import events
from podwall.core.commands import Task
from podwall.core.constructs import construct_of
from podwall.core.graph import NodeKind, Role
from podwall.core.reports import is_plain
from podwall.core.state import Saga, Step
from podwall.core.subcalls import CallMade, SubcallOutcome, Suspended
from podwall.core.values import Value
from podwall.define import decimals
from podwall.define.contracts import Contract, Payload
from podwall.investigate.diff import identity
from podwall.investigate.dry_run import DryRun
from podwall.investigate.subcalls import caught_calls
from podwall.ledger import payloads
from podwall.ledger.analysis import (
    SET,
    AttemptRecord,
    RunAnalysis,
    is_named,
    listing,
    orchestrator_of,
    subcalls_around,
)
from podwall.ledger.sql import Tx
from podwall.work.orchestrators.replay import divergences
from podwall.work.outside_values import as_json
from podwall.work.programs import Code

INPUT_NAME = "input"
NOTHING = object()
_SUCCESSES = (events.Sealed, events.Chose, events.Counted, Suspended)
_SETTABLE = (NodeKind.STAGE, NodeKind.ASK, NodeKind.WAIT)


class Reuse:
    """`dry.appended` are the fork's first events. `given` is the payload from `--set`, if any."""

    def __init__(
        self,
        tx: Tx,
        analysis: RunAnalysis,
        code: Code,
        names: Sequence[str],
        change: object = NOTHING,
    ) -> None:
        self._tx, self._analysis, self._code, self._names = tx, analysis, code, names
        self._check_names()
        self.given: Payload | None = None
        self.input = self._input(change if INPUT_NAME in names else NOTHING)
        self.dry = DryRun.started(analysis.id, code.graph, self.input.digest)
        self._choices = self._choices_made()
        named = (step for step in analysis.state.steps.values() if self._runs_again(step))
        self._reopened = {saga for step in named for saga in step.frame.saga.lineage}
        steps = analysis.state.steps.values()
        self._caught = {saga for step in steps for saga in caught_calls(analysis, step)}
        self._versions = {0: 0}  # by a version of the original: its copy's number
        self._compared: dict[str, int] = {}  # by orchestrator: how many outcomes are known to match
        if INPUT_NAME not in names:
            self._take_over_in_order()
            if change is not NOTHING:
                self._set(change)

    def check_orchestrators(self, fork_id: str) -> None:
        """Refuse a fork that would be stuck at once, since a function has changed its calls."""
        unstored = {one.digest: one.raw for one in (self.input, self.given) if one}

        def raw_of(value: Value) -> bytes:
            if (whole := unstored.get(value.digest or "")) is None:
                return payloads.raw(self._tx, value)
            return payloads.pick(json.loads(whole), value.path) if value.path else whole

        for step, error in divergences(self._code, fork_id, self.dry.state, raw_of):
            raise InputError(
                f"Today's code {error}. To have all its calls made anew, fork from '{step.id}'."
            )

    def _check_names(self) -> None:
        steps, nodes = self._analysis.state.steps.values(), self._code.graph.nodes.values()
        known = {INPUT_NAME, *(node.stage for node in nodes), *(node.id for node in nodes)}
        tools = [step.node.stage for step in steps if step.node.role is Role.TOOL]
        known.update(tools)
        for name in self._names:
            if name not in known and not (
                name.partition("[")[0] in known and any(step.id == name for step in steps)
            ):
                raise NotFoundError(
                    f"Pipeline '{self._code.graph.name}' has no stage {name!r:.80}. "
                    f"It has {listing([INPUT_NAME, *tools, *(node.stage for node in nodes)])}."
                )

    def _runs_again(self, step: Step) -> bool:
        return any(is_named(step, name) for name in self._names)

    def _input(self, change: object) -> Payload:
        contract, first = self._code.program.inputs[0].contract, self._analysis.state.input
        if change is not NOTHING:
            return self._changed(contract, first, change, "the input")
        try:
            value = contract.read(payloads.raw(self._tx, first), first.contract_versions)
            return contract.seal(value, require=False)
        except ContractError as error:
            raise ContractError(
                f"Today's code cannot read the input of run '{self._analysis.id}' as "
                f"{contract.label}: {error}. Give the contract a new version and upgrade=."
            ) from None

    def _choices_made(self) -> dict[tuple[str, Task], deque[AttemptRecord]]:
        """The attempts at each construct's own work. A repeat has one for each iteration."""
        made: dict[tuple[str, Task], deque[AttemptRecord]] = defaultdict(deque)
        for name, tries in self._analysis.attempts.items():
            for one in tries if self._analysis.state.steps[name].node.blocks else ():
                is_final_failure = one is tries[-1] and isinstance(one.ending, events.AttemptFailed)
                if isinstance(one.ending, _SUCCESSES) or (one.log and is_final_failure):
                    made[name, one.task].append(one)
        return made

    def _as_today(self, values: Sequence[Value]) -> list[object]:
        """Their identities. The run's input counts as equal even if its digest has changed."""
        return [
            identity(replace(value, digest=self.input.digest) if value.version == 0 else value)
            for value in values
        ]

    def _take_over_in_order(self) -> None:
        """Of the steps that are open, always the one that ended first in the original."""
        ready: list[tuple[int, str]] = []
        while True:
            while step := self.dry.next_step():
                if not self._runs_again(step):
                    heapq.heappush(ready, (self._ended_at(step), step.id))
            if not ready:
                return
            if self.dry.is_open(step := self.dry.state.steps[heapq.heappop(ready)[1]]):
                self._take_over(step)

    def _ended_at(self, step: Step) -> int:
        """The seq at which the original ended the work that the step now has open."""
        call = self.dry.call_of(step)
        made = self._choices.get((step.id, call.task)) if call else None
        if made and (end := made[0].end):
            is_last = made[0] is self._analysis.attempts[step.id][-1]
            if not is_last or isinstance(end.event, Suspended):
                return end.seq
        return self._analysis.ended_at.get(step.id, 0)

    def _take_over(self, step: Step) -> None:
        old = self._analysis.state.steps.get(step.id)
        if old is None or (old.node.kind, old.node.function, old.node.text) != (
            (step.node.kind, step.node.function, step.node.text)
        ):
            return
        call = self.dry.call_of(step)
        given = [identity(value) for value in (call.inputs if call else step.inputs)]
        if call and step.node.blocks:
            made = self._choices[step.id, call.task]
            if not made or self._as_today(made[0].inputs) != given:
                return
            if call.task is Task.ORCHESTRATE:
                self._orchestrate(step, old, made.popleft())
            else:
                self._choose(step, made.popleft().ending)
        elif self._as_today(old.inputs) != given:
            return
        elif old.result and old.result.version is not None:
            sealed = self._analysis.sealing(self._analysis.history.versions[old.result.version])
            assert sealed is not None
            self._copy(step, sealed)
        elif old.failure and self._was_handled(old):
            if call is not None:
                if _may_have_happened(old) or self._was_kept(step):
                    self.dry.append(events.Reused(step.id, self._was_kept(step)))
                place = self.dry.begin(step)
                self.dry.append(events.AttemptFailed(*place, old.failure, called=False, fatal=True))
            elif step.deadline is not None:  # a question that nobody answered in time
                self.dry.append(events.TimerFired(step.id))

    def _was_kept(self, step: Step) -> bool:
        state = self._analysis.state
        return state.steps.get(step.id) in state.saga.kept

    def _was_handled(self, old: Step) -> bool:
        """Whether a fallback served or something caught the failure. The fork then repeats it."""
        return old.promise.value is not None or self._was_caught(old.frame.saga)

    def _was_caught(self, saga: Saga) -> bool:
        opener = saga.opener
        if opener is None or not saga.is_undone or saga in self._reopened:
            return False
        if self._analysis.raised.get(opener) is saga:  # the orchestrator failed with it in turn
            return self._was_caught(opener.frame.saga)
        return orchestrator_of(opener) is None or saga in self._caught

    def _orchestrate(self, step: Step, old: Step, attempt: AttemptRecord) -> None:
        """Copy the calls and the ending of one of the function's attempts, if they still hold."""
        ending = attempt.ending
        assert isinstance(ending, events.Report)
        labels = [one.callee for one in attempt.reports if isinstance(one, CallMade)]
        unchanged = _arities(step).items() & _arities(old).items()
        if not self._has_had_the_same(step, attempt) or set(labels) - dict(unchanged).keys():
            return
        if isinstance(ending, events.Sealed):
            self._copy(step, ending, attempt)
        elif isinstance(ending, Suspended) or self._was_caught(old.frame.saga):
            _, token = self.dry.begin(step)
            for report in (*attempt.reports, ending):
                self.dry.append(replace(report, token=token))

    def _has_had_the_same(self, step: Step, attempt: AttemptRecord) -> bool:
        """Whether the fork's outcomes begin with those that the attempt was given."""
        orchestrator, log = orchestrator_of(step), attempt.log
        assert orchestrator is not None and log is not None
        new = slice(self._compared.get(step.id, 0), log.outcome_count)
        self._compared[step.id] = log.outcome_count
        return len(orchestrator.outcomes) >= log.outcome_count and all(
            _as_received(now) == _as_received(then)
            for now, then in zip(orchestrator.outcomes[new], log.outcomes[new], strict=True)
        )

    def _choose(self, step: Step, ending: events.Event | None) -> None:
        if isinstance(ending, events.Sealed):
            self._copy(step, ending)
        elif isinstance(ending, events.Counted):
            self.dry.append(events.Counted(*self.dry.begin(step), ending.items))
        elif isinstance(ending, events.Chose) and (
            construct_of(step.node).tests_each_frame
            or any(block.label == ending.arm for block in step.node.blocks)
        ):
            self.dry.append(events.Chose(*self.dry.begin(step), ending.arm, ending.skipped))

    def _copy(self, step: Step, sealed: events.Sealed, by: AttemptRecord | None = None) -> None:
        """Reuse a result, unless today's contract cannot read it: then the step runs again.

        `by` is the attempt that sealed it, if the step is an orchestrator.
        """
        raw = payloads.raw(self._tx, sealed.digest)
        try:
            if raw != b"null":  # what a skip or a timeout gives, whatever the contract
                self._code.contract(step.node).read(raw, sealed.versions)
        except ContractError:
            return
        self._versions[sealed.version] = self.dry.state.version_count
        self._seal(step, replace(sealed, origin=(self._analysis.id, sealed.version)), by)

    def _seal(self, step: Step, sealed: events.Sealed, by: AttemptRecord | None = None) -> None:
        self.dry.append(events.Reused(step.id, self._was_kept(step)))
        call = self.dry.call_of(step)
        assert call is not None
        parents = call.parents
        _, token = self.dry.begin(step)
        if by is not None:
            parents = tuple(self._versions[one] for one in sealed.parents if one in self._versions)
            for report in by.reports:
                self.dry.append(replace(report, token=token))
        number = self.dry.state.version_count
        self.dry.append(replace(sealed, token=token, parents=parents, version=number))

    def _set(self, change: object) -> None:
        steps = self.dry.state.steps.values()
        ready = [step for step in steps if self._runs_again(step) and self.dry.is_open(step)]
        if len(ready) != 1:
            places = listing([step.id for step in ready])
            raise InputError(
                f"--set gives one step its result, and the fork would begin at: {places}. "
                "Name with --from one step whose inputs the original has."
            )
        [step] = ready
        if step.node.kind not in _SETTABLE:
            raise InputError(
                f"--set gives the result of a stage, a question or a signal, and '{step.id}' is "
                f"a {step.node.kind}. Set what comes before it."
            )
        contract, old = self._code.contract(step.node), self._analysis.state.steps.get(step.id)
        was = old.promise.value if old else None
        digest = self._changed(contract, was, change, f"'{step.id}'").digest
        about = (digest, contract.label, (), contract.versions, SET)
        self._seal(step, events.Sealed(step.id, "", *about))

    def _changed(self, contract: Contract, old: Value | None, change: object, of: str) -> Payload:
        """Seal what `--set` gives. An object's fields are merged into the old value."""
        try:
            if isinstance(change, dict) and old is not None:
                change = _merged(self._fields_of(contract, old), change)
            raw = decimals.dumps(change, lambda part: as_json(part, "--set").raw)
            self.given = contract.seal(contract.parse(raw))
        except ContractError as error:
            raise ContractError(f"--set is no valid {contract.name} for {of}: {error}.") from None
        kept = json.loads(self.given.raw)
        if isinstance(change, dict) and isinstance(kept, dict):
            aliases = contract.spec.schema.get("properties", {})
            if unknown := [key for key in change if key not in kept and key not in aliases]:
                raise ContractError(
                    f"{contract.name} has no field {unknown[0]!r:.80}. It has {listing([*kept])}."
                )
        return self.given

    def _fields_of(self, contract: Contract, old: Value) -> object:
        try:
            value = contract.read(payloads.raw(self._tx, old), old.contract_versions)
            return json.loads(contract.seal(value, require=False).raw)
        except ContractError:  # it was skipped, or is of an older shape
            return None


def _arities(step: Step) -> dict[str, int]:
    return {block.label: block.arity for block in step.node.blocks}


def _as_received(outcome: SubcallOutcome) -> tuple[object, ...]:
    """What the function can see of it. A result's version is left out, since a fork renumbers."""
    digest = outcome.result.digest if outcome.result else None
    return outcome.index, digest, outcome.failure, outcome.may_have_happened


def _may_have_happened(old: Step) -> bool:
    """Whether the failed stage is why its caller's `CallError` said so."""
    left_effects = old.called and old.frame.saga.may_have_left_effects
    return left_effects and is_plain(old.node) and bool(subcalls_around(old))


def _merged(old: object, new: object) -> object:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new
