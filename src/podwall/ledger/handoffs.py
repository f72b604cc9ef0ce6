"""Which stage's result went to which, over a whole ledger."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import bindparam, select, tuple_

from podwall.ledger.schema import runs, versions
from podwall.ledger.sql import Query, Tx

_PAGE_SIZE = 1000
_KEY = (versions.c.run, versions.c.version)
_PAGE = Query(
    select(*_KEY, runs.c.pipeline, versions.c.stage, versions.c.parents)
    .join_from(versions, runs, versions.c.run == runs.c.id)
    .where(tuple_(*_KEY) > tuple_(bindparam("run"), bindparam("version")))
    .order_by(*_KEY)
    .limit(_PAGE_SIZE)
)


class Handoff(NamedTuple):
    run: str
    pipeline: str
    version: int  # that the consumer sealed
    producer: str
    consumer: str


def every(tx: Tx) -> Iterator[Handoff]:
    """Run by run, in the order of the versions. A stage that read nothing follows the input."""
    run, version = "", 0
    stages: dict[int, str] = {}
    while page := tx.all(_PAGE, run=run, version=version):
        for run, version, pipeline, stage, parents in page:
            if version == 0:
                stages = {0: stage}
                continue
            stages[version] = stage
            for parent in json.loads(parents) or [0]:
                yield Handoff(run, pipeline, version, stages[parent], stage)
