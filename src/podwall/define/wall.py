"""The rules that every pod enforces: what counts as evidence, as dissent and as agreement."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol


class Reason(StrEnum):
    NO_AGREEMENT = "no_agreement"
    BUDGET_TOKENS = "budget_tokens"
    BUDGET_SECONDS = "budget_seconds"
    INVALID_OUTPUT = "invalid_output"
    MISSING_EVIDENCE = "missing_evidence"
    UNKNOWN_EVIDENCE = "unknown_evidence"
    EMPTY_DISSENT = "empty_dissent"
    MEMBER_FAILED = "member_failed"
    CHECKPOINT_ERROR = "checkpoint_error"


class Rejection(NamedTuple):
    reason: str  # a Reason, or the checkpoint's own
    detail: str = ""


class Cited(Protocol):
    @property
    def statement(self) -> str: ...
    @property
    def evidence(self) -> Sequence[str]: ...
    @property
    def quote(self) -> str | None: ...


Evidence = Mapping[str, Sequence[str]]  # the texts under each id

# Dissent that is made of these words alone says nothing about the case.
_FILLER_WORDS = """
    a about above absolutely add additional against agree agreed agreeing agreement agrees all also
    am analysis and answer any anything applicable are as assessment at be can cannot case comment
    comments completely concern concerns conclusion concur consensus correct counter counterargument
    counterarguments d decision disagree disagreement disagreements dissent dissenting do does don
    dont doubt doubts else empty entirely everyone everything false find fine for found from full
    fully further good has have here i identified in is issue issues it lgtm looks m majority me
    moment more my n na nil no none nope not noted nothing now null object objection objections of
    offer ok okay on opinion other others point position problem problems raise really reason
    reasons report reservation reservations s same say see seems significant so sounds strong
    strongly t tbd that the there think this time to todo totally true unanimous undefined verdict
    view we whatsoever with yes you
"""
_FILLER = frozenset(_FILLER_WORDS.split())


def is_substantive(dissent: str) -> bool:
    return any(word not in _FILLER for word in re.findall(r"[^\W\d_]+", dissent.casefold()))


def broken_rule(claims: Sequence[Cited], dissent: str, evidence: Evidence) -> Rejection | None:
    """The first rule that a position breaks. The caller puts a name before the detail."""
    if not claims:
        return Rejection(Reason.MISSING_EVIDENCE, "made no claim")
    for claim in claims:
        ids = [cited for cited in claim.evidence if cited.strip()]
        if not ids:
            return Rejection(Reason.MISSING_EVIDENCE, f"cited nothing for {claim.statement!r:.200}")
        for cited in ids:
            if cited not in evidence:
                detail = f"cited {cited!r:.200}, which is not in the pod's input"
                return Rejection(Reason.UNKNOWN_EVIDENCE, detail)
        quote = (claim.quote or "").strip()
        if not any(quote in text for cited in ids for text in evidence[cited]):
            detail = f"quoted {quote!r:.200}, which is not in {', '.join(ids):.200}"
            return Rejection(Reason.UNKNOWN_EVIDENCE, detail)
    if not is_substantive(dissent):
        return Rejection(Reason.EMPTY_DISSENT, f"gave {dissent!r:.200} as dissent")
    return None


def agreed(stances: Sequence[str], *, majority: bool) -> str | None:
    """The stance on which a whole round agrees, if there is one."""
    [(stance, votes)] = Counter(stances).most_common(1)
    needed = len(stances) // 2 + 1 if majority else len(stances)
    return stance if votes >= needed else None
