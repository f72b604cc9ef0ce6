"""A pod's debate for people: the wall's decision, and under it every turn."""

from podwall.cli.output import brief, count, line, say
from podwall.investigate.costs import dollars
from podwall.investigate.debates import Debate, FailedTurn, TurnRecord

_WIDTH = 300


def show_debate(debate: Debate) -> None:
    say()
    _show_decision(debate)
    spoken: list[TurnRecord | FailedTurn] = [*debate.failures, *debate.turns]
    for number in sorted({turn.round for turn in spoken}):
        say(f"  Round {number}{' (blind)' if number == 1 else ''}")
        for turn in (turn for turn in spoken if turn.round == number):
            if isinstance(turn, TurnRecord):
                _show_turn(debate, turn)
            else:
                ending = "was retried" if turn.retried else f"failed ({turn.reason})"
                say(f"    {line(turn.member)} {ending}: {line(turn.message, _WIDTH)}")


def _show_decision(debate: Debate) -> None:
    decision, terms, pod = debate.decision, debate.terms, f"Pod {line(debate.step)}"
    if decision is None:
        say(f"{pod}: undecided. Owner: {line(debate.owner)}.")
        return
    proposed = f" {brief(decision.proposed)}" if decision.checked else ""
    if decision.accepted:
        say(f"{pod}: the wall accepted{proposed}.")
    else:
        say(f"{pod}: the wall rejected{proposed}: {line(decision.reason, _WIDTH)}")
    if decision.detail:
        say(f"  {line(decision.detail, _WIDTH)}")
    used = count(decision.tokens, "token")
    if terms.tokens:
        used = f"{decision.tokens:,} of {count(terms.tokens, 'token')}"
    if decision.dollars and (decision.tokens or terms.dollars):
        cap = f" of {dollars(terms.dollars)}" if terms.dollars else ""
        used += f", {dollars(decision.dollars)}{cap}"
    say(
        f"  Owner: {line(debate.owner)}. Checkpoint: {line(terms.checkpoint)}"
        f"{'' if decision.checked else ' (not reached)'}. "
        f"Used {decision.rounds} of {count(terms.rounds, 'round')}, "
        f"{used}, "
        f"{decision.at - debate.opened:.1f} of {terms.seconds:g} s."
    )


def _show_turn(debate: Debate, turn: TurnRecord) -> None:
    notes = [count(turn.tokens, "token")]
    for change in debate.changes:
        if (change.member, change.round) == (turn.member, turn.round):
            notes.append(f"changed from {line(change.before, 100)}")
    if turn in debate.minority:
        notes.append("minority")
    say(f"    {line(turn.member)}: {brief(turn.verdict)} ({', '.join(notes)})")
    for claim in turn.claims:
        quote = f" {brief(claim.quote)}" if claim.quote else ""
        cited = line(", ".join(claim.evidence), _WIDTH)
        say(f"      claim: {line(claim.statement, _WIDTH)} [{cited}]{quote}")
    say(f"      dissent: {line(turn.dissent, _WIDTH)}")
