"""One debate: the wall's decision, what it cost, each round, and the evidence."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from fastapi import Request, Response

from podwall.base.errors import NotFoundError
from podwall.console.passages import Passage, passage_of
from podwall.console.rendering import page
from podwall.investigate.debates import Debate, debates
from podwall.investigate.verdicts import verdict
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.sql import Tx

_LONGEST = 50_000  # characters of one piece of evidence
_SHORT, _SHORT_LINES = 800, 12  # of one that is taken in at a glance
_UNCITED, _PASSAGES = 10, 200


@dataclass
class Evidence:
    """The evidence under one id, which several artifacts may share."""

    anchor: str
    texts: list[str] = field(default_factory=list)
    quotes: dict[str, None] = field(default_factory=dict)  # those that it has
    cited_by: dict[str, None] = field(default_factory=dict)

    @cached_property
    def text(self) -> str:
        return "\n\n".join(self.texts)

    @property
    def is_cut(self) -> bool:
        return len(self.text) > _LONGEST

    @cached_property
    def passages(self) -> dict[str, Passage]:
        """By quote. A long text is folded away, and each quote is shown with what is around it."""
        if len(self.text) <= _SHORT and self.text.count("\n") < _SHORT_LINES:
            return {}
        return {quote: passage_of(self.text, quote) for quote in islice(self.quotes, _PASSAGES)}

    def anchor_of(self, quote: str | None) -> str:
        quote, known = (quote or "").strip(), list(self.passages)
        return f"{self.anchor}-{known.index(quote) + 1}" if quote in known else self.anchor

    def parts(self) -> list[str]:
        """Its text, in which every second part is a quote."""
        text, quotes = self.text[:_LONGEST], sorted(self.quotes, key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, quotes))})", text) if quotes else [text]


def show_debate(request: Request, tx: Tx, analysis: RunAnalysis, step: str) -> Response:
    debate = next((one for one in debates(tx, analysis.history) if one.step == step), None)
    if debate is None:
        raise NotFoundError(f"Run '{analysis.id}' has no debate at {step!r:.80}.")
    found, run = verdict(debate), analysis.history.summary
    last = analysis.history.entries[-1].at if analysis.state.ended else tx.now
    evidence = _evidence_of(debate)
    shown = sum(bool(one.cited_by) for one in evidence.values()) + _UNCITED
    return page(
        request,
        tx,
        "debate",
        run=run,
        debate=debate,
        pod=found,
        is_going=debate.decision is None and not analysis.state.ended,
        seconds=(debate.decision.at if debate.decision else last) - debate.opened,
        rounds=sorted({t.round for t in debate.turns} | {t.round for t in debate.failures}),
        changes={(one["member"], one["round"]): one for one in found["changes"]},
        evidence=dict(islice(evidence.items(), shown)),
        unshown=max(0, len(evidence) - shown),
        case=analysis.state.steps[step].inputs[0].version,
    )


def _evidence_of(debate: Debate) -> dict[str, Evidence]:
    """The evidence by id, with what was cited first."""
    evidence: dict[str, Evidence] = {}
    for artifact in debate.evidence:
        piece = evidence.setdefault(artifact["id"], Evidence(f"evidence-{len(evidence) + 1}"))
        piece.texts.append(artifact["text"])
    for turn in debate.turns:
        for claim in turn.claims:
            for cited in evidence.keys() & set(claim.evidence):
                evidence[cited].cited_by[turn.member] = None
                if (quote := (claim.quote or "").strip()) and quote in evidence[cited].text:
                    evidence[cited].quotes[quote] = None
    return dict(sorted(evidence.items(), key=lambda pair: not pair[1].cited_by))
