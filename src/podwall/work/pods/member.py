"""A member's turn: all that the member can reach from it, and how it ends in the ledger."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any, TypedDict

from pydantic import ValidationError

from podwall.base.errors import ContractError, Fatal
from podwall.core import jobs
from podwall.core.graph import Backoff
from podwall.core.pods import TurnEnded, TurnFailed, TurnTaken
from podwall.core.values import ErrorKind
from podwall.define.context import CURRENT, Context, Resource
from podwall.define.contracts import Payload
from podwall.define.pod_code import PodCode
from podwall.define.usercode import shown
from podwall.define.wall import Reason
from podwall.ledger import payloads
from podwall.ledger.sql import Tx
from podwall.work.budgets import TokenBudget
from podwall.work.calls import handoff
from podwall.work.calls.attempt import Attempt
from podwall.work.calls.faults import Fault, breach, fault_of, storable
from podwall.work.calls.invocation import Invocation

_REASONS = {ErrorKind.LIMIT: Reason.BUDGET_TOKENS, ErrorKind.CONTRACT: Reason.INVALID_OUTPUT}


class _Turn(TypedDict):
    """The fields of `TurnEnded`, which both of its subclasses take."""

    step: str
    token: str
    member: str
    round: int
    began: float
    tokens: int


def refuse_inside_pod() -> None:
    """Raise if a pod's member is calling. A member may affect runs only through its position."""
    current = CURRENT.get(None)
    if current is not None and isinstance(current._host, MemberHost):
        raise Fatal(
            f"A member of pod '{current.stage}' cannot use a Runtime: only its position leaves "
            "the pod. Act on the pod's outcome in a later stage."
        )


class MemberHost:
    """What `context()` reaches in a member's turn. Records need an `Attempt`, so it has none."""

    def __init__(
        self, attempt: Attempt, pod: PodCode, member: str, round: int, deadline: float
    ) -> None:
        self._function = attempt.code.functions[pod.part(member)]
        self.budget = TokenBudget(attempt, member, round, self._function.rate)
        self._attempt, self._pod, self._member, self._round = attempt, pod, member, round
        self._deadline = deadline
        self._clock = attempt.worker.clock

    @property
    def resources(self) -> Mapping[Resource[Any], object]:
        return self._attempt.resources

    def progress(self, data: object) -> None:
        self._attempt.progress(data)

    async def take_turn(
        self, case: bytes, transcript: bytes, earlier: list[TurnEnded]
    ) -> TurnEnded:
        """Go on from the `earlier` attempts at this turn, until it has ended for good."""
        last, number = earlier[-1] if earlier else None, len(earlier)
        while last is None or (isinstance(last, TurnFailed) and last.retry_at is not None):
            if last is not None:
                await self._clock.sleep_until(last.retry_at or 0.0)
            number, began = number + 1, self._clock.now()
            try:
                position, stance = await self._call_member(case, transcript, number)
                write = partial(self._taken, position=position, stance=stance)
            except Fault as fault:
                part = self._pod.part(self._member)
                fault.log(f"'{part}'", self._attempt.run_id, part, number)
                write = partial(self._failed, fault=fault, number=number)
            ledger = self._attempt.worker.ledger
            last = await ledger.write(partial(self._end, write, number, began), retry_forever=True)
        return last

    async def _call_member(
        self, case: bytes, transcript: bytes, number: int
    ) -> tuple[Payload, str]:
        attempt, pod, call = self._attempt, self._pod, self._attempt.call
        arguments = [
            handoff.read(attempt, pod.case, call.inputs[0], case, require=False),
            pod.transcript.read(transcript, pod.transcript.versions),
        ]
        # Gives each turn its own idempotency keys.
        turn = f"{call.step}#{self._round}#{self._member}"
        context = Context(attempt.run_id, call.node.stage, number, call.iteration, turn, self)
        is_called = False
        async with attempt.worker.limiter.rates.slot(self._function.rate, lambda: is_called):
            invocation, is_called = Invocation(self._function.fn, arguments, context), True
        try:
            await invocation.wait()
        except asyncio.CancelledError:
            invocation.cancel()
            raise
        if (cause := invocation.error) is not None:
            if isinstance(cause, ValidationError) and cause.title.startswith(("Position", "Claim")):
                raise Fault(ErrorKind.CONTRACT, shown(cause, str))
            raise fault_of(cause)
        try:
            position = pod.position.seal(invocation.result)
        except ContractError as error:
            raise Fault(ErrorKind.CONTRACT, breach("No valid position", error).message) from None
        try:
            verdict = pod.position.read(position.raw, pod.position.versions).verdict
            return position, storable(pod.stance(verdict), 1000)
        except ContractError as error:
            raise Fault(ErrorKind.CONTRACT, f"{error} on its verdict.") from None

    def _end(self, write: "partial[TurnEnded]", number: int, began: float, tx: Tx) -> TurnEnded:
        attempt, step = self._attempt, self._attempt.call.step
        run = attempt.worker.ledger.journal.open(tx, attempt.run_id)
        attempt.check_token(run)
        ends = run.state.debates[step].attempts.get((self._round, self._member), [])
        if len(ends) >= number:  # a commit whose reply was lost is tried again
            return ends[number - 1]
        tokens = run.state.spending.cost(step, self._member, self._round)
        event = write(
            tx,
            _Turn(
                step=step,
                token=attempt.token,
                member=self._member,
                round=self._round,
                began=began,
                tokens=tokens,
            ),
        )
        run.append(tx, event, attempt.author)
        return event

    def _taken(self, tx: Tx, turn: _Turn, position: Payload, stance: str) -> TurnEnded:
        payloads.put(tx, position.digest, position.raw)
        return TurnTaken(
            **turn, digest=position.digest, stance=stance, versions=self._pod.position.versions
        )

    def _failed(self, tx: Tx, turn: _Turn, fault: Fault, number: int) -> TurnEnded:
        member = self._pod.members.get(self._member)
        policy = member.retry if member else Backoff()
        reason, message = _REASONS.get(fault.kind, Reason.MEMBER_FAILED), fault.message
        if fault.fatal or number >= policy.attempts:
            return TurnFailed(**turn, reason=reason, message=message, traceback=fault.trace)
        usual = jobs.backoff(policy, number, f"{self._attempt.run_id} {self._member} {number}")
        delay = jobs.delay_of(usual, fault.retry_after, fault.trouble)
        if tx.now + delay >= self._deadline:
            message += f" The pod's time would be up before a retry in {delay:.3g} s."
            return TurnFailed(
                **turn, reason=Reason.BUDGET_SECONDS, message=message, traceback=fault.trace
            )
        return TurnFailed(
            **turn, reason=reason, message=message, retry_at=tx.now + delay, traceback=fault.trace
        )
