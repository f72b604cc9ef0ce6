"""A call through a circuit breaker: admit or refuse it, and then count its outcome."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from podwall.core import breaker as rules
from podwall.core.breaker import BreakerChanged, Circuit, CircuitState
from podwall.core.values import ErrorKind
from podwall.define.policies import Breaker, seconds
from podwall.ledger import breakers
from podwall.ledger.sql import Tx
from podwall.work.budgets import AttemptInfo
from podwall.work.calls.faults import Fault


class BreakerCall:
    def __init__(self, attempt: AttemptInfo, breaker: Breaker) -> None:
        self._attempt, self._breaker = attempt, breaker
        self._ledger = attempt.worker.ledger
        self._generation = -1
        self._circuit: Circuit | None = None

    def read(self, tx: Tx) -> None:
        """Run this in a transaction just before `admitted`, which then needs none of its own."""
        self._circuit = breakers.circuit(tx, self._breaker.name)

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[None]:
        """Raises a `Fault` if the breaker is open. Afterwards, write `count`."""
        name, clock = self._breaker.name, self._attempt.worker.clock
        if self._circuit is None:
            await self._ledger.read(self.read, retry_forever=True)
        assert self._circuit is not None
        admitted = rules.admit(self._circuit, clock.now())
        if admitted and admitted.position is CircuitState.HALF_OPEN:  # callers race for the probe
            admitted = await self._ledger.write(self._claim_probe, retry_forever=True)
        if admitted is None:
            message = f"The breaker '{name}' is open, so it was not called. See: podwall breakers"
            raise Fault(ErrorKind.BREAKER_OPEN, message, fatal=True)
        self._generation = admitted.generation
        probing = admitted.position is CircuitState.HALF_OPEN
        renewal = asyncio.create_task(self._renew_claim()) if probing else None
        try:
            yield
        finally:
            if renewal is not None:
                renewal.cancel()

    def count(self, tx: Tx, succeeded: bool | None) -> None:
        """Count the outcome. `succeeded` is None if it says nothing about the service's health."""
        breaker, generation = self._breaker, self._generation
        if succeeded is None:
            self._extend_claim(tx, 0.0)
        elif succeeded:
            self._change(tx, lambda old: rules.succeed(old, generation))
        else:
            reopen_at = tx.now + seconds(breaker.cooldown, "cooldown")
            self._change(tx, lambda old: rules.fail(old, generation, breaker.failures, reopen_at))

    def _claim_probe(self, tx: Tx) -> Circuit | None:
        return rules.admit(self._change(tx, lambda old: rules.admit(old, tx.now) or old), tx.now)

    async def _renew_claim(self) -> None:
        while True:
            await asyncio.sleep(rules.PROBE_CLAIM / 3)
            extend = partial(self._extend_claim, by=rules.PROBE_CLAIM)
            await self._ledger.write(extend, retry_forever=True)

    def _extend_claim(self, tx: Tx, by: float) -> None:
        self._change(tx, lambda old: rules.claim_until(old, self._generation, tx.now + by))

    def _change(self, tx: Tx, rule: Callable[[Circuit], Circuit]) -> Circuit:
        """Apply `rule` to the stored circuit, and return the circuit from before the change."""
        attempt, name = self._attempt, self._breaker.name
        # Lock the run before the breaker, as every writer does, to avoid deadlocks.
        run = self._ledger.journal.open(tx, attempt.run_id)
        old, new = breakers.change(tx, name, rule, attempt.author.actor, run.id)
        if new.generation != old.generation and not run.state.ended:
            run.append(tx, BreakerChanged(name, new.position, attempt.call.step), attempt.author)
        return old
