"""Running a pod: its rounds, and the wall at their end.

To an engine a pod is one long attempt. Each turn is in the ledger before anything depends on it,
so the attempt that follows a crash reads the finished turns and runs only the missing ones.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from podwall.base.errors import ConflictError, ContractError
from podwall.core import budget
from podwall.core.pods import DebateOpened, DebateState, TurnFailed, TurnTaken, WallDecided
from podwall.define import canonical, wall
from podwall.define.contracts import Payload
from podwall.define.pod_code import PodCode, call_checkpoint
from podwall.define.positions import artifacts_in
from podwall.define.usercode import shown
from podwall.define.wall import Reason, Rejection
from podwall.ledger import payloads
from podwall.ledger.journal import OpenRun
from podwall.ledger.sql import Tx
from podwall.work.calls import handoff
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.calls.faults import Stopped, breach, fault_of, storable
from podwall.work.calls.invocation import Invocation
from podwall.work.pods.member import MemberHost

T = TypeVar("T")


async def debate(attempt: Attempt, pod: PodCode) -> Ending:
    [raw] = await handoff.raw_inputs(attempt, attempt.call.inputs)
    [case] = handoff.arguments_of(attempt, pod.function, [raw])
    if attempt.interrupted:
        raise Stopped
    attempt.called = True
    # As an invocation, it is cancelled when the attempt is interrupted.
    invocation = Invocation(_Debate(attempt, pod, raw, case).outcome, [])
    attempt.invocations.add(invocation)
    try:
        await invocation.wait()
    finally:
        invocation.cancel()
        attempt.invocations.discard(invocation)
    if isinstance(invocation.error, asyncio.CancelledError | ConflictError):
        raise Stopped
    if isinstance(invocation.error, ContractError):
        raise breach(f"Pod '{attempt.call.node.stage}' gave no outcome", invocation.error)
    if invocation.error is not None:
        raise invocation.error
    return handoff.sealed(attempt, pod.function.output, invocation.result)


class _Debate:
    def __init__(self, attempt: Attempt, pod: PodCode, raw: bytes, case: Any) -> None:
        assert attempt.call.node.pod is not None
        self._attempt, self._pod, self._terms = attempt, pod, attempt.call.node.pod
        self._step, self._worker = attempt.call.step, attempt.worker
        self._case = raw
        self._artifacts = list(dict.fromkeys(artifacts_in(case)))
        self._evidence: dict[str, list[str]] = {}
        for artifact in self._artifacts:
            self._evidence.setdefault(artifact.id, []).append(artifact.text)
        self._round = 1
        self._earlier_turns: set[tuple[int, str]] = (
            set()
        )  # the turns that earlier attempts finished
        self._taken: dict[tuple[int, str], tuple[TurnTaken, Any]] = {}  # each with its position
        self._breaches: dict[str, Rejection] = {}
        self._proposal: Payload | None = None

    async def outcome(self) -> Payload:
        state = await self._write(self._open)
        decision = state.decision
        if decision is None:
            rejection = await self._run_until_deadline(state)
            decision = await self._write(partial(self._decide, rejection=rejection))
        return await self._outcome_of(decision)

    async def _run_until_deadline(self, state: DebateState) -> Rejection | None:
        clock, deadline = self._worker.clock, state.opened + self._terms.seconds
        self._round = max((number for number, _ in state.attempts), default=1)
        self._earlier_turns = {turn for turn in state.attempts if state.finished(*turn)}
        if clock.now() < deadline:
            rounds = asyncio.create_task(self._run_rounds(state, deadline))
            timer = asyncio.create_task(clock.sleep_until(deadline))
            try:
                await asyncio.wait([rounds, timer], return_when=asyncio.FIRST_COMPLETED)
            finally:
                rounds.cancel()
                timer.cancel()
            if rounds.done():
                rejection = rounds.result()
                if rejection or clock.now() < deadline:
                    return rejection
        return self._timeout_rejection()

    def _timeout_rejection(self) -> Rejection:
        finished = self._earlier_turns | self._taken.keys()
        missing = [
            member for member in self._terms.members if (self._round, member) not in finished
        ]
        late = f", with no turn from {', '.join(missing)}" if missing else ""
        where = "at the checkpoint" if self._proposal else f"in round {self._round}{late}"
        detail = f"Its {self._terms.seconds:g} s ran out {where}."
        return self._first_breach() or Rejection(Reason.BUDGET_SECONDS, detail)

    async def _run_rounds(self, state: DebateState, deadline: float) -> Rejection | None:
        terms = self._terms
        try:
            for self._round in range(1, terms.rounds + 1):
                if rejection := await self._run_round(state, deadline):
                    return rejection
                stances = [self._taken[self._round, member][0].stance for member in terms.members]
                if (stance := wall.agreed(stances, majority=terms.majority)) is not None:
                    return await self._run_checkpoint(stance)
        except ContractError as error:
            return Rejection(Reason.INVALID_OUTPUT, f"The turns cannot be kept or read: {error}.")
        held = ", ".join(f"{m}: {s}" for m, s in zip(terms.members, stances, strict=True))
        return Rejection(Reason.NO_AGREEMENT, f"The last round ended with {held}.")

    async def _run_round(self, state: DebateState, deadline: float) -> Rejection | None:
        """Run every member's turn.

        One member's breach does not cancel the others, whose calls are already paid for.
        """
        transcript = {"round": self._round, "turns": self._turns(lambda turn: True)}
        raw = self._pod.transcript.seal(transcript, coerce=True).raw
        turns = [
            asyncio.create_task(self._run_turn(member, raw, state, deadline))
            for member in self._terms.members
        ]
        try:
            await asyncio.gather(*turns)
        finally:
            for turn in turns:
                turn.cancel()
        if self._worker.clock.now() >= deadline:  # a member that blocks the loop delays the timer
            return self._timeout_rejection()
        return self._first_breach() or await self._write(self._overspend_rejection)

    async def _run_turn(
        self, member: str, transcript: bytes, state: DebateState, deadline: float
    ) -> None:
        number, contract = self._round, self._pod.position
        host = MemberHost(self._attempt, self._pod, member, number, deadline)
        turn = await host.take_turn(
            self._case, transcript, state.attempts.get((number, member), [])
        )
        who = f"In round {number}, '{member}'"
        if isinstance(turn, TurnFailed):
            self._breaches[member] = Rejection(turn.reason, f"{who} failed: {turn.message}")
            return
        assert isinstance(turn, TurnTaken)
        position = contract.read(await self._stored(turn.digest), turn.versions)
        self._taken[number, member] = (turn, position)
        if found := wall.broken_rule(position.claims, position.dissent, self._evidence):
            self._breaches[member] = Rejection(found.reason, f"{who} {found.detail}.")

    def _first_breach(self) -> Rejection | None:
        """In the members' order, so that the reason does not depend on who was quicker."""
        found = map(self._breaches.get, self._terms.members)
        return next(filter(None, found), None)

    def _turns(self, wanted: Callable[[TurnTaken], bool]) -> list[dict[str, Any]]:
        """Turns as members see them. Each round is sorted by digest, to hide who wrote which."""
        taken = sorted(self._taken.values(), key=lambda one: (one[0].round, one[0].digest))
        return [dict(position, round=turn.round) for turn, position in taken if wanted(turn)]

    async def _run_checkpoint(self, stance: str) -> Rejection | None:
        attempt, pod = self._attempt, self._pod
        last = [self._taken[self._round, member] for member in self._terms.members]
        proposal = {
            "verdict": next(position.verdict for turn, position in last if turn.stance == stance),
            "positions": [position for _, position in last],
            "minority": self._turns(lambda turn: turn.stance != stance),
        }
        self._proposal = pod.proposal.seal(proposal, coerce=True)
        name = pod.part(self._terms.checkpoint)
        arguments = [
            attempt.code.functions[name].fn,
            pod.proposal.read(self._proposal.raw, pod.proposal.versions),
            handoff.read(attempt, pod.case, attempt.call.inputs[0], self._case, require=False),
            lambda error: fault_of(error).log(
                f"'{name}'", attempt.run_id, name, attempt.call.attempt
            ),
        ]
        invocation = Invocation(call_checkpoint, arguments)
        await invocation.wait()
        if invocation.error is not None:
            detail = f"The checkpoint raised {shown(invocation.error):.500}."
            return Rejection(Reason.CHECKPOINT_ERROR, detail)
        rejection: Rejection | None = invocation.result
        return rejection

    async def _outcome_of(self, decision: WallDecided) -> Payload:
        attempt, pod = self._attempt, self._pod
        verdict, claims = pod.default, []
        if decision.reason is None:
            raw = await self._stored(decision.digest or "")
            proposal = pod.proposal.read(raw, decision.versions)
            verdict, stance = proposal.verdict, pod.stance(proposal.verdict)
            agreeing = [one for one in proposal.positions if pod.stance(one.verdict) == stance]
            claims = list({repr(claim): claim for one in agreeing for claim in one.claims}.values())
        outcome = pod.function.output.annotation.model_construct(
            verdict=verdict,
            accepted=decision.reason is None,
            reason=decision.reason,
            owner=attempt.call.node.owner,
            checkpoint=self._terms.checkpoint,
            claims=claims,
            rounds_used=decision.rounds,
            tokens_used=decision.tokens,
        )
        return handoff.checked(attempt, pod.function.output, outcome)

    async def _stored(self, digest: str) -> bytes:
        return await self._worker.ledger.read(
            lambda tx: payloads.raw(tx, digest), retry_forever=True
        )

    async def _write(self, write: Callable[[Tx, OpenRun], T]) -> T:
        attempt, ledger = self._attempt, self._worker.ledger

        def fenced(tx: Tx) -> T:
            run = ledger.journal.open(tx, attempt.run_id)
            attempt.check_token(run)
            return write(tx, run)

        return await ledger.write(fenced, retry_forever=True)

    def _open(self, tx: Tx, run: OpenRun) -> DebateState:
        """Open the debate once. Returns a copy, as the state belongs to the writer's thread."""
        if self._step not in run.state.debates:
            evidence = Payload.of(canonical.dumps([dict(each) for each in self._artifacts]))
            opened = DebateOpened(self._step, self._attempt.token, evidence.digest)
            run.append(tx, opened, self._attempt.author, evidence.raw)
        state = run.state.debates[self._step]
        return replace(state, attempts={key: list(ends) for key, ends in state.attempts.items()})

    def _overspend_rejection(self, tx: Tx, run: OpenRun) -> Rejection | None:
        overdraft = budget.overdraft(run.state.spending.around(run.state.graph, self._step))
        if overdraft is None:
            return None
        detail = f"A call used more than it had reserved, and {overdraft}."
        return Rejection(Reason.BUDGET_TOKENS, detail)

    def _decide(self, tx: Tx, run: OpenRun, rejection: Rejection | None) -> WallDecided:
        if decided := run.state.debates[self._step].decision:
            return decided
        own, *_ = run.state.spending.around(run.state.graph, self._step)
        cost = own.spent.plus(own.held)
        reason, detail = (storable(text, 2000) for text in rejection or ("", ""))
        event = WallDecided(
            step=self._step,
            token=self._attempt.token,
            reason=reason or None,
            detail=detail,
            rounds=self._round,
            tokens=cost.tokens,
            dollars=cost.dollars,
        )
        if proposal := self._proposal:
            event = replace(event, digest=proposal.digest, versions=self._pod.proposal.versions)
        run.append(tx, event, self._attempt.author, proposal.raw if proposal else None)
        return event
