"""A pod's decision as JSON data: claims beside their evidence, and who changed stance."""

from podwall.define.wall import Reason
from podwall.investigate.debates import ClaimRecord, Debate, StanceChange, TurnRecord
from podwall.investigate.views import View

_EXCERPT = 200


def verdict(debate: Debate) -> View:
    """`accepted` is None while the debate goes on. `positions` are each member's last."""
    decision = debate.decision
    texts: dict[str, list[str]] = {}
    for artifact in debate.evidence:
        texts.setdefault(artifact["id"], []).append(artifact["text"])
    last = {turn.member: turn for turn in debate.turns}
    rejected_by = None
    if decision and not decision.accepted:
        is_walls = not decision.checked or decision.reason in set(Reason) - {"checkpoint_error"}
        rejected_by = "wall" if is_walls else "checkpoint"
    return {
        "step": debate.step,
        "pod": debate.pod,
        "owner": debate.owner,
        "checkpoint": debate.terms.checkpoint,
        "accepted": decision and decision.accepted,
        "rejected_by": rejected_by,
        "checked": bool(decision and decision.checked),
        "proposed": decision and decision.proposed,
        "reason": decision and decision.reason,
        "detail": decision and decision.detail,
        "rounds": decision.rounds if decision else max((t.round for t in debate.turns), default=0),
        "tokens": decision.tokens if decision else sum(turn.tokens for turn in debate.turns),
        "dollars": decision and decision.dollars,
        "positions": [_position(turn, texts) for turn in last.values()],
        "minority": [_position(turn, texts) for turn in debate.minority],
        "changes": [_change(change, debate.turns) for change in debate.changes],
        "failures": [
            {"member": one.member, "round": one.round, "reason": one.reason, "message": one.message}
            for one in debate.failures
            if not one.retried
        ],
    }


def _position(turn: TurnRecord, texts: dict[str, list[str]]) -> View:
    return {
        "member": turn.member,
        "round": turn.round,
        "verdict": turn.verdict,
        "claims": [_claim(claim, texts) for claim in turn.claims],
        "dissent": turn.dissent,
    }


def _claim(claim: ClaimRecord, texts: dict[str, list[str]]) -> View:
    quote = (claim.quote or "").strip()
    evidence = [{"id": one, "text": _excerpt(texts.get(one), quote)} for one in claim.evidence]
    return {"statement": claim.statement, "quote": claim.quote, "evidence": evidence}


def _excerpt(texts: list[str] | None, quote: str) -> str | None:
    """The part around the quote. None for an id that the pod's input does not have."""
    if texts is None:
        return None
    text = next((one for one in texts if quote in one), texts[0])
    start = max(0, text.find(quote) - _EXCERPT // 8)
    return "..." * (start > 0) + text[start:][:_EXCERPT] + "..." * (len(text) > start + _EXCERPT)


def _change(change: StanceChange, turns: list[TurnRecord]) -> View:
    """Evidence is new if the member had not cited it for an earlier position."""
    earlier = (turn for turn in turns if turn.member == change.member and turn.round < change.round)
    known = {cited for turn in earlier for claim in turn.claims for cited in claim.evidence}
    return {
        "member": change.member,
        "round": change.round,
        "before": change.before,
        "after": change.after,
        "new_evidence": [cited for cited in change.evidence if cited not in known],
    }
