"""How tables refer to runs and payloads. `prune`, `erase` and `verify` go by these lists alone.

A new table adds its columns here.
"""

from typing import Any

from sqlalchemy import Column, Select, exists, select

from podwall.choreography.rules import DeliveryState
from podwall.ledger import schema

# A correlation with a delivery that may still run may yet close, and undo its finished ones.
OPEN_STATES = [DeliveryState.PENDING.value, DeliveryState.DEAD.value]
_done, _open = schema.deliveries, schema.deliveries.alias()
_IS_OPEN = exists().where(
    _open.c.correlation == _done.c.correlation, _open.c.state.in_(OPEN_STATES)
)

# A row with a run's id in one of these is part of that run, and is deleted with it.
RUN_COLUMNS: list[Column[Any]] = [
    schema.events.c.run,
    schema.versions.c.run,
    schema.inbox.c.run,
    schema.declines.c.run,
    schema.labels.c.run,
    schema.places.c.run,
    schema.rate_tickets.c.run,
    schema.origins.c.run,
    schema.costs.c.run,  # call `costs.fold_into_totals` first
]

# These rows outlive their run. Erasure takes its id out of them.
MENTION_COLUMNS: list[Column[Any]] = [schema.records.c.run, schema.breaker_changes.c.run]

# Each selects the ids of runs that must be kept although they have ended.
NEEDED_RUNS: list[Select[Any]] = [
    select(schema.inbox.c.run).where(schema.inbox.c.opened.is_not(None)),
    select(_done.c.run).where(_IS_OPEN),
]

# Digests of payloads that must be kept, besides those which runs' events name.
PAYLOAD_COLUMNS: list[Column[Any]] = [schema.published.c.digest]
