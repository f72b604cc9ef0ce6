"""Migrate a ledger, with a kill before each statement in turn: `python -m ... LEDGER`.

It prints how many kills there were. Each try is a fork, so that it costs no imports.
"""

import itertools
import os
import signal
import sys

import alembic.command  # noqa: F401
from sqlalchemy import Engine, event

from podwall.ledger.database import Database
from podwall.ledger.sql import Tx
from tests.ledger.direct import execute
from tests.ledger.test_migrations import catalogue


def contents(location):
    tables = ("podwall_version", "runs", "events", "payloads")
    return catalogue(location), [{*execute(location, f"SELECT * FROM {t}")} for t in tables]


def migrate_and_die(location, moment):
    moments, run = itertools.count(), Tx.run

    def pass_by(*_):
        if next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    event.listen(Engine, "before_cursor_execute", pass_by)
    Tx.run = lambda *given, **values: pass_by() or run(*given, **values)
    Database(location).close()
    os._exit(0)


def main(location):
    before = contents(location)
    for moment in itertools.count():
        if not (child := os.fork()):
            migrate_and_die(location, moment)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        if execute(location, "SELECT * FROM podwall_version") == [("0002",)]:
            print(moment)
            return
        assert contents(location) == before, f"the kill at statement {moment} left a change"


if __name__ == "__main__":
    main(sys.argv[1])
