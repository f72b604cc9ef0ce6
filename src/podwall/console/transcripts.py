"""As much of a run's transcripts as one page shows."""

from dataclasses import dataclass

from podwall.base.errors import NotFoundError
from podwall.investigate.views import View

MAX_REPLIES = 25  # of one loop
MAX_LOOPS = 8  # that are shown; the others are links
_MAX_LINKS = 200


@dataclass(frozen=True)
class Stretch:
    """Some consecutive replies of one loop."""

    loop: View
    first: int

    @property
    def replies(self) -> list[View]:
        found: list[View] = self.loop["replies"][self.first : self.first + MAX_REPLIES]
        return found

    @property
    def earlier(self) -> int | None:
        """The number of the first reply on the page before."""
        return max(self.first - MAX_REPLIES, 0) + 1 if self.first else None

    @property
    def later(self) -> int | None:
        following = self.first + MAX_REPLIES
        return following + 1 if following < len(self.loop["replies"]) else None


@dataclass(frozen=True)
class TranscriptsPage:
    top: list[Stretch]
    nested: dict[str, Stretch]  # by step: loops that are tools, to be shown inside their calls
    others: list[View]
    unlisted: int


def transcripts_page(loops: list[View], chosen: str | None, reply: int | None) -> TranscriptsPage:
    """A loop shows its latest replies, unless it is the `chosen` one and a `reply` comes first."""
    outermost = [loop for loop in loops if loop["inside"] is None]
    if chosen is None:
        top = [_stretch(loop, None) for loop in outermost[:MAX_LOOPS]]
    else:
        top = [_stretch(loop, reply) for loop in loops if loop["step"] == chosen]
        if not top:
            raise NotFoundError(f"The run has no agent loop {chosen!r:.80}.")
    by_step, shown = {loop["step"]: loop for loop in loops}, list(top)
    for stretch in shown:  # which grows meanwhile, so the deepest loops come last
        calls = (call for one in stretch.replies for call in one["calls"])
        inner = [step for call in calls for step in call["loops"]]
        shown += [_stretch(by_step[step], None) for step in inner[: MAX_LOOPS - len(shown)]]
    others = [loop for loop in outermost if all(loop is not one.loop for one in top)]
    nested = {one.loop["step"]: one for one in shown[len(top) :]}
    return TranscriptsPage(top, nested, others[:_MAX_LINKS], len(others[_MAX_LINKS:]))


def _stretch(loop: View, reply: int | None) -> Stretch:
    count = len(loop["replies"])
    first = count - MAX_REPLIES if reply is None else min(reply, count) - 1
    return Stretch(loop, max(first, 0))
