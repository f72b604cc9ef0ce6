"""When a worker may take another for dead."""

from contextlib import closing

import pytest

from podwall.ledger import workers
from podwall.ledger.database import Database
from podwall.ledger.liveness import database_lease
from podwall.ledger.liveness.database_lease import DatabaseLease
from tests.conformance.site import until

pytestmark = pytest.mark.servers


async def test_a_worker_that_starts_after_an_outage_lets_the_others_come_back(postgres_url):
    def gone():
        with database.read() as tx:
            return newcomer.dead_peers(tx)

    with closing(Database(postgres_url)) as database:
        with database.write() as tx:
            for name in ("dead", "cut off"):
                workers.register(tx, name, ())
                database_lease.renew(tx, name, -1)
        newcomer = DatabaseLease(database, "newcomer", ())
        newcomer.acquire()
        try:
            assert gone() == []
            with database.write() as tx:
                database_lease.renew(tx, "cut off", 3600)
            assert await until(gone) == ["dead"]
        finally:
            newcomer.release()
