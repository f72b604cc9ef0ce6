"""When a run is worth keeping in memory, on either engine."""

from podwall.core.state import RunState
from podwall.core.values import ACTIVE

_LONGEST_HELD_BACKOFF = 1.0  # seconds of backoff, past which a run is parked and costs no memory


def is_moving(state: RunState, now: float) -> bool:
    """Whether it has a call to make or in flight, or will have one in a moment."""
    timer = state.next_timer()
    soon = state.status in ACTIVE and timer is not None and timer[0] - now < _LONGEST_HELD_BACKOFF
    return soon or any(job.call for job in state.jobs.values())
