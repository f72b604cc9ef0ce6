"""A pod's debate as events of the run, so that a restart resets nothing and repeats no turn."""

from dataclasses import dataclass, field

from podwall.core.events import Report, event


@event("debate_opened")
class DebateOpened(Report):
    """The pod's seconds count from this event."""

    digest: str  # of the evidence, as a list of artifacts


@dataclass(frozen=True)
class TurnEnded(Report):
    member: str
    round: int
    began: float
    tokens: int  # with those of its earlier attempts


@event("turn_taken")
class TurnTaken(TurnEnded):
    digest: str  # of the position
    stance: str  # two positions agree when these are equal
    versions: dict[str, int] = field(default_factory=dict)


@event("turn_failed")
class TurnFailed(TurnEnded):
    reason: str
    message: str
    retry_at: float | None = None  # None if the member has no attempt left
    traceback: str | None = None


@event("wall_decided")
class WallDecided(Report):
    reason: str | None  # None accepts
    detail: str
    rounds: int
    tokens: int
    digest: str | None = None  # of the proposal, if the members agreed on one
    versions: dict[str, int] = field(default_factory=dict)
    dollars: str | None = None  # None if some of its tokens had no price


@dataclass(slots=True)
class DebateState:
    opened: float
    attempts: dict[tuple[int, str], list[TurnEnded]] = field(default_factory=dict)
    decision: WallDecided | None = None

    def finished(self, round: int, member: str) -> TurnEnded | None:
        """How a turn ended for good, if it has."""
        for last in self.attempts.get((round, member), [])[-1:]:
            if not isinstance(last, TurnFailed) or last.retry_at is None:
                return last
        return None
