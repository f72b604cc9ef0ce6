"""A run's debates as plain data, and the replay of a checkpoint on a stored proposal."""

from dataclasses import dataclass
from typing import Any

from podwall.base.errors import NotFoundError
from podwall.core.events import Entry
from podwall.core.graph import Terms
from podwall.core.pods import DebateOpened, TurnEnded, TurnFailed, TurnTaken, WallDecided
from podwall.define.pod_code import PodCode, call_checkpoint
from podwall.define.program import Program
from podwall.define.wall import Rejection
from podwall.ledger import payloads
from podwall.ledger.history import History
from podwall.ledger.sql import Tx


@dataclass(frozen=True)
class ClaimRecord:
    statement: str
    evidence: list[str]
    quote: str | None


@dataclass(frozen=True)
class TurnRecord:
    member: str
    round: int
    verdict: Any  # JSON data
    stance: str  # the part of the verdict that members must share
    claims: list[ClaimRecord]
    dissent: str
    tokens: int
    began: float
    ended: float


@dataclass(frozen=True)
class FailedTurn:
    member: str
    round: int
    reason: str
    message: str
    retried: bool
    tokens: int
    began: float
    ended: float


@dataclass(frozen=True)
class StanceChange:
    """A member took another stance than in the round before."""

    member: str
    round: int
    before: str
    after: str
    evidence: list[str]  # the ids that it cited for the new one


@dataclass(frozen=True)
class Decision:
    accepted: bool
    reason: str | None
    detail: str
    proposed: Any  # the verdict that went to the checkpoint, if `checked`
    checked: bool
    rounds: int
    tokens: int
    at: float
    dollars: str | None = None


@dataclass(frozen=True)
class Debate:
    step: str
    pod: str
    owner: str
    terms: Terms
    opened: float
    evidence: list[dict[str, str]]  # each with its id and text
    turns: list[TurnRecord]  # by round, then in the members' order
    failures: list[FailedTurn]
    minority: list[TurnRecord]  # the turns, of any round, that differ from the agreed stance
    changes: list[StanceChange]
    decision: Decision | None  # None while it goes on, or if the run was stopped first


def debates(tx: Tx, history: History) -> list[Debate]:
    """The run's debates in the order in which they opened, read from the ledger alone."""
    by_step: dict[str, list[Entry]] = {}
    for entry in history.entries:
        if isinstance(entry.event, DebateOpened | TurnEnded | WallDecided):
            by_step.setdefault(entry.event.step, []).append(entry)
    return [_debate(tx, history, step, entries) for step, entries in by_step.items()]


def replay_checkpoint(tx: Tx, history: History, step: str, program: Program) -> Rejection | None:
    """Run the checkpoint of `program` on a stored proposal. None means that it is accepted."""
    debate = history.state.debates.get(step)
    if debate is None or debate.decision is None or debate.decision.digest is None:
        raise NotFoundError(f"In run '{history.summary.id}', '{step}' reached no checkpoint.")
    name = history.graph.node_of(step).function or ""
    pod = program.functions[name].fn if name in program.functions else None
    if not isinstance(pod, PodCode):
        raise NotFoundError(f"Pipeline '{program.outline.name}' has no pod '{name}'.")
    [case] = history.state.steps[step].inputs
    return call_checkpoint(
        program.functions[pod.part(pod.checkpoint_name)].fn,
        pod.proposal.read(payloads.raw(tx, debate.decision.digest), debate.decision.versions),
        pod.case.read(payloads.raw(tx, case), case.contract_versions),
    )


def _debate(tx: Tx, history: History, step: str, entries: list[Entry]) -> Debate:
    node = history.graph.node_of(step)
    terms = node.pod
    assert terms is not None
    evidence, turns, failures, decision = [], [], [], None
    for _, at, event, *_ in entries:
        match event:
            case DebateOpened():
                evidence = payloads.data(tx, event.digest)
            case TurnTaken():
                turns.append(_turn(tx, event, at))
            case TurnFailed():
                what = (event.reason, event.message, event.retry_at is not None)
                failures.append(
                    FailedTurn(event.member, event.round, *what, event.tokens, event.began, at)
                )
            case WallDecided():
                decision = _decision(tx, event, at)
    order = {member: index for index, member in enumerate(terms.members)}
    turns.sort(key=lambda turn: (turn.round, order.get(turn.member, 0)))
    return Debate(
        step,
        node.stage,
        node.owner or history.graph.owner,
        terms,
        entries[0].at,
        evidence,
        turns,
        failures,
        _minority(turns, decision),
        _changes(turns),
        decision,
    )


def _turn(tx: Tx, event: TurnTaken, at: float) -> TurnRecord:
    said = payloads.data(tx, event.digest)
    claims = [ClaimRecord(**claim) for claim in said["claims"]]
    what = (said["verdict"], event.stance, claims, said["dissent"])
    return TurnRecord(event.member, event.round, *what, event.tokens, event.began, at)


def _decision(tx: Tx, event: WallDecided, at: float) -> Decision:
    proposed = payloads.data(tx, event.digest)["verdict"] if event.digest else None
    said = (event.reason is None, event.reason, event.detail)
    is_checked = event.digest is not None
    return Decision(*said, proposed, is_checked, event.rounds, event.tokens, at, event.dollars)


def _minority(turns: list[TurnRecord], decision: Decision | None) -> list[TurnRecord]:
    if decision is None or not decision.checked:
        return []
    agreed = next((turn.stance for turn in turns if turn.verdict == decision.proposed), None)
    return [turn for turn in turns if turn.stance != agreed]


def _changes(turns: list[TurnRecord]) -> list[StanceChange]:
    changes = []
    held: dict[str, str] = {}
    for turn in turns:
        before, held[turn.member] = held.get(turn.member, turn.stance), turn.stance
        if before != turn.stance:
            cited = dict.fromkeys(cited for claim in turn.claims for cited in claim.evidence)
            changes.append(StanceChange(turn.member, turn.round, before, turn.stance, list(cited)))
    return changes
