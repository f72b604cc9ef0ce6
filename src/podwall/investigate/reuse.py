"""What a fork takes over from its original, worked out on today's graph before anything is written.

The original's outcomes are appended to a dry run of the fork. A step reuses an outcome only if it
has the same id, function name and inputs. A step that is to run again stays open in the dry run, so
nothing that depends on it is reused.
"""

import json
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from podwall.base.errors import ContractError, InputError, NotFoundError
from podwall.core import events
from podwall.core.commands import Task
from podwall.core.constructs import construct_of
from podwall.core.graph import NodeKind
from podwall.core.state import Step
from podwall.core.values import Value
from podwall.define import decimals
from podwall.define.contracts import Contract, Payload
from podwall.investigate.diff import identity
from podwall.investigate.dry_run import DryRun
from podwall.ledger import payloads
from podwall.ledger.analysis import SET, RunAnalysis, is_named, listing
from podwall.ledger.sql import Tx
from podwall.work.outside_values import as_json
from podwall.work.programs import Code

INPUT_NAME = "input"
NOTHING = object()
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
        while INPUT_NAME not in names and (step := self.dry.next_step()):
            if not self._runs_again(step):
                self._take_over(step)
        if change is not NOTHING and INPUT_NAME not in names:
            self._set(change)

    def _check_names(self) -> None:
        steps, nodes = self._analysis.state.steps.values(), self._code.graph.nodes.values()
        known = {INPUT_NAME, *(node.stage for node in nodes), *(node.id for node in nodes)}
        for name in self._names:
            if name not in known and not (
                name.partition("[")[0] in known and any(step.id == name for step in steps)
            ):
                raise NotFoundError(
                    f"Pipeline '{self._code.graph.name}' has no stage {name!r:.80}. "
                    f"It has {listing([INPUT_NAME, *(node.stage for node in nodes)])}."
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

    def _choices_made(self) -> dict[tuple[str, Task], deque[tuple[list[object], events.Event]]]:
        """The endings of each construct's own work. A repeat has one for each iteration."""
        made: dict[tuple[str, Task], deque[tuple[list[object], events.Event]]] = defaultdict(deque)
        for name, tries in self._analysis.attempts.items():
            for one in tries if self._analysis.state.steps[name].node.blocks else ():
                if isinstance(one.ending, events.Sealed | events.Chose | events.Counted):
                    made[name, one.task].append((self._as_today(one.inputs), one.ending))
        return made

    def _as_today(self, values: Sequence[Value]) -> list[object]:
        """Their identities. The run's input counts as equal even if its digest has changed."""
        return [
            identity(replace(value, digest=self.input.digest) if value.version == 0 else value)
            for value in values
        ]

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
            if made and made[0][0] == given:
                self._choose(step, made.popleft()[1])
        elif self._as_today(old.inputs) != given:
            return
        elif old.result and old.result.version is not None:
            sealed = self._analysis.sealing(self._analysis.history.versions[old.result.version])
            assert sealed is not None
            self._copy(step, sealed)
        elif old.failure and self._was_handled(old):
            if call is not None:
                place = self.dry.begin(step)
                self.dry.append(events.AttemptFailed(*place, old.failure, called=False, fatal=True))
            elif step.deadline is not None:  # a question that nobody answered in time
                self.dry.append(events.TimerFired(step.id))

    def _was_handled(self, old: Step) -> bool:
        """Whether a fallback served or a `recover` caught the failure. The fork then repeats it."""
        saga = old.frame.saga
        was_caught = saga.opener is not None and saga.is_undone
        return old.promise.value is not None or (was_caught and saga not in self._reopened)

    def _choose(self, step: Step, ending: events.Event) -> None:
        if isinstance(ending, events.Sealed):
            self._copy(step, ending)
        elif isinstance(ending, events.Counted):
            self.dry.append(events.Counted(*self.dry.begin(step), ending.items))
        elif isinstance(ending, events.Chose) and (
            construct_of(step.node).tests_each_frame
            or any(block.label == ending.arm for block in step.node.blocks)
        ):
            self.dry.append(events.Chose(*self.dry.begin(step), ending.arm, ending.skipped))

    def _copy(self, step: Step, sealed: events.Sealed) -> None:
        """Reuse a result, unless today's contract cannot read it: then the step runs again."""
        raw = payloads.raw(self._tx, sealed.digest)
        try:
            if raw != b"null":  # what a skip or a timeout gives, whatever the contract
                self._code.contract(step.node).read(raw, sealed.versions)
        except ContractError:
            return
        self._seal(step, replace(sealed, origin=(self._analysis.id, sealed.version)))

    def _seal(self, step: Step, sealed: events.Sealed) -> None:
        self.dry.append(events.Reused(step.id))
        call = self.dry.call_of(step)
        assert call is not None
        parents = tuple(dict.fromkeys(v.version for v in call.inputs if v.version is not None))
        _, token = self.dry.begin(step)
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


def _merged(old: object, new: object) -> object:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new
