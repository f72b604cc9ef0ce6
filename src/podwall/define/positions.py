"""The values that enter a pod, pass between its members, and leave it.

A class's docstring here becomes part of its JSON Schema, which graphs store and models are sent. So
those stay short and unchanged, and the details are in the fields' docstrings.
"""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from podwall.define.canonical import parts_of

V = TypeVar("V")


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True)


class Artifact(_Value):
    """A piece of evidence. Put it anywhere in a pod's input, and members can cite its id."""

    id: str
    """What a claim cites it by. A model can cite it only if the prompt shows it."""
    text: str
    """The evidence itself, in which a claim's quote must occur."""


class Claim(_Value):
    """A statement, the ids of the evidence for it, and optionally an exact quote from that."""

    model_config = ConfigDict(json_schema_extra={"required": ["statement", "evidence"]})

    statement: str
    """What is claimed. Only the checkpoint can test whether the evidence supports it."""
    evidence: list[str] = Field(default_factory=list)
    """The ids of artifacts in the case. An unknown id, or none at all, rejects the debate."""
    quote: str | None = None
    """Optional. If it is not exactly in one of the cited artifacts, the debate is rejected."""


class Position(_Value, Generic[V]):
    """A verdict, the claims that support it, and as dissent the best reason to doubt it."""

    # Models are asked for every field, but it is the wall that judges one which is left out.
    model_config = ConfigDict(json_schema_extra={"required": ["verdict", "claims", "dissent"]})

    verdict: V
    """The member's answer, of the pod's verdict type."""
    claims: list[Claim] = Field(default_factory=list)
    """At least one, or the debate is rejected."""
    dissent: str = ""
    """The best reason to doubt the verdict. Blank or stock text such as "none" is rejected."""


class Turn(Position[V], Generic[V]):
    """A position that was taken in some round. It does not say by whom."""

    round: int
    """The round in which it was taken, from 1."""


class Transcript(_Value, Generic[V]):
    """What a member knows beside the case: the round, from 1, and the turns of earlier rounds."""

    round: int = 1
    """The round that the member is asked for, from 1."""
    turns: list[Turn[V]] = Field(default_factory=list)
    """All positions of earlier rounds, without their authors. It is empty in round 1."""


class Proposal(_Value, Generic[V]):
    """What the members agreed on, for the checkpoint to judge.

    `positions` are those of the last round. `minority` has every turn, of any round, that held
    another verdict.
    """

    verdict: V
    """That of the first member who agrees."""
    positions: list[Position[V]] = Field(default_factory=list)
    """Every member's position in the last round."""
    minority: list[Turn[V]] = Field(default_factory=list)
    """Every turn, of any round, that did not agree with the verdict."""


class Outcome(_Value, Generic[V]):
    """What leaves a pod. Unless it is `accepted`, the verdict is the default, with no claims."""

    verdict: V
    """The agreed verdict if `accepted`, and otherwise the pod's default."""
    accepted: bool
    """Whether the members agreed, kept every rule, and passed the checkpoint."""
    reason: str | None
    """None if `accepted`. Otherwise a code such as "no_agreement", or the checkpoint's reason."""
    owner: str
    """The pod's owner, who is paged at a rejection."""
    checkpoint: str
    """The name of the pod's checkpoint."""
    claims: list[Claim]
    """Those of the members who agreed. It is empty unless `accepted`."""
    rounds_used: int
    """How many rounds the debate took."""
    tokens_used: int
    """The tokens charged to the pod's budget."""


def artifacts_in(value: Any) -> Iterator[Artifact]:
    if isinstance(value, Artifact):
        yield Artifact(id=value.id, text=value.text)
    for part in (parts_of(value) or {}).values():
        yield from artifacts_in(part)
