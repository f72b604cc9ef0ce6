"""What a journal keeps between transactions never outlives a rollback or a rival's write."""

from contextlib import closing, suppress
from dataclasses import replace

import pytest

from podwall import NotFoundError
from podwall.choreography.rules import ChoreographySpec
from podwall.core.values import Status, digest_of
from podwall.ledger import prune
from podwall.ledger.bus import messages
from podwall.ledger.database import Database, KeptConnection
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.journal import Journal
from tests.ledger.recorder import BY, GRAPH, RunRecorder

INPUT = (b'"in"', digest_of(b'"in"'))


@pytest.fixture
def worker(tmp_path):
    """A database, a kept connection, and the journal of a worker that serves deliveries."""
    journal, connection = Journal(), KeptConnection()
    journal.on_unclaimed.append(lambda digest, raw: None)
    with closing(Database(tmp_path / "ledger.db")) as database:
        yield database, connection, journal
        connection.release()


@pytest.mark.parametrize("holder", [None, "me"])
def test_a_start_that_was_rolled_back_does_not_lend_its_graph_to_a_rivals(worker, holder):
    database, connection, journal = worker
    older = StoredGraph(replace(GRAPH.graph, owner="others"))
    with suppress(ZeroDivisionError), database.write(connection) as tx:
        journal.begin(tx, "r", older, *INPUT, BY, worker=holder)
        raise ZeroDivisionError
    RunRecorder(database).begin("r")
    with database.write(connection) as tx:
        assert journal.open(tx, "r").state.graph.owner == "desk"


def test_an_unclaimed_run_that_a_rival_has_ended_or_pruned_is_seen_so(worker):
    database, connection, journal = worker
    rival = RunRecorder(database)
    with database.write(connection) as tx:
        for run_id in ("pruned", "ended"):
            journal.begin(tx, run_id, GRAPH, *INPUT, BY)
    for run_id in ("pruned", "ended"):
        prune.prune(database, 0, "test")
        rival.seal(run_id, "first", "between", parents=(0,))
        rival.seal(run_id, "second", "out", parents=(1,))
    with database.write(connection) as tx:
        run = journal.open(tx, "ended")
        assert run.state.status is run.summary.status is Status.COMPLETED
        for _ in range(2):
            with pytest.raises(NotFoundError, match="has been pruned"):
                journal.open(tx, "pruned")


def test_kept_rows_follow_a_write_a_rollback_and_a_rival(worker):
    database, connection, _ = worker
    with suppress(ZeroDivisionError), database.write(connection) as tx:
        assert not messages.specs(tx)
        messages.put_spec(tx, ChoreographySpec("undone", "desk", (), 1))
        assert list(messages.specs(tx)) == ["undone"]
        raise ZeroDivisionError
    with database.write(connection) as tx:
        assert not messages.specs(tx)
    with database.write() as tx:
        messages.put_spec(tx, ChoreographySpec("rival", "desk", (), 1))
    with database.write(connection) as tx:
        assert list(messages.specs(tx)) == ["rival"]
