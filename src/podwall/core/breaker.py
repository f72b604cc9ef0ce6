"""The circuit breaker's rules.

    closed    --N failures in a row-->  open
    open      --the cooldown ends---->  half_open, for exactly one caller: the prober
    half_open --the probe succeeds--->  closed
    half_open --the probe fails------>  open, for a whole cooldown
    half_open --the claim expires---->  half_open, for another caller

Every transition starts a new generation. A call's outcome counts only in the generation that
admitted it, so a slow call from before the breaker opened cannot close it.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

from podwall.core.events import Event, Trouble, event

PROBE_CLAIM = 15.0  # seconds; a living prober renews it


class CircuitState(StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


@dataclass(frozen=True, slots=True)
class Circuit:
    position: CircuitState = CircuitState.CLOSED
    failures: int = 0
    until: float = 0.0  # when the cooldown or the prober's claim ends
    generation: int = 0


@event("breaker_changed")
class BreakerChanged(Event):
    name: str
    position: CircuitState
    step: str


def is_outage(trouble: Trouble) -> bool:
    """Whether it counts against a breaker. A service that throttles or refuses has answered."""
    return trouble is Trouble.DOWN


def admit(circuit: Circuit, now: float) -> Circuit | None:
    """The circuit once a call is let through, or None if the call must fail at once."""
    if circuit.position is CircuitState.CLOSED:
        return circuit
    if now < circuit.until:
        return None
    return Circuit(
        CircuitState.HALF_OPEN, circuit.failures, now + PROBE_CLAIM, circuit.generation + 1
    )


def claim_until(circuit: Circuit, generation: int, until: float) -> Circuit:
    """Extend or give up a probe's claim, if it still stands."""
    probing = circuit.position is CircuitState.HALF_OPEN and circuit.generation == generation
    return replace(circuit, until=until) if probing else circuit


def succeed(circuit: Circuit, generation: int) -> Circuit:
    if circuit.generation != generation:
        return circuit
    return (
        replace(circuit, failures=0) if circuit.position is CircuitState.CLOSED else reset(circuit)
    )


def fail(circuit: Circuit, generation: int, threshold: int, reopen_at: float) -> Circuit:
    if circuit.generation != generation:
        return circuit
    failures = circuit.failures + 1
    if circuit.position is CircuitState.CLOSED and failures < threshold:
        return replace(circuit, failures=failures)
    return Circuit(CircuitState.OPEN, failures, reopen_at, generation + 1)


def reset(circuit: Circuit) -> Circuit:
    return Circuit(generation=circuit.generation + 1)
