"""A run keeps the version of the rules that it started under, and a newer one is refused."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from podwall import LedgerError, Runtime, Status
from podwall.core import events
from podwall.core.decide import fold
from podwall.core.events import RULES, Entry
from podwall.core.values import digest_of
from podwall.ledger import graphs, history, runs
from podwall.ledger.database import Database
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.journal import Journal
from tests.cli.warm import WarmShell
from tests.ledger.recorder import BY, GRAPH, RunRecorder, relay

NEWER = RULES + 1


def edited_graph(rules, **node_fields):
    """The stored bytes of `GRAPH`, as another version of podwall might have written them."""
    data = json.loads(GRAPH.raw) | {"rules": rules}
    data["nodes"]["second"] |= node_fields
    return json.dumps(data).encode()


@pytest.fixture(params=["graph", "run"])
def newer_ledger(request, tmp_path):
    """Its run "new" is due, and is under newer rules. Its graph may have an unknown node too."""
    raw = edited_graph(NEWER, kind="race") if request.param == "graph" else GRAPH.raw
    stored = StoredGraph(replace(GRAPH.graph, rules=NEWER), raw)
    with closing(Database(tmp_path / "ledger.db")) as database, database.write() as tx:
        Journal().begin(tx, "new", stored, b'"in"', digest_of(b'"in"'), BY)
    return tmp_path / "ledger.db"


async def test_a_worker_refuses_a_newer_run_and_goes_on_with_others(newer_ledger, caplog):
    async with Runtime(newer_ledger, serve=[relay]) as runtime:
        with pytest.raises(LedgerError, match="is from a newer podwall"):
            await runtime.run(relay, "in", id="new")
        assert (await runtime.run(relay, "in", id="old")).status is Status.COMPLETED
        await runtime.idle()
    assert "is from a newer podwall" in caplog.text
    assert "damaged" not in caplog.text
    with closing(Database(newer_ledger)) as database, database.read() as tx:
        assert runs.last_seqs(tx, ["new"]) == {"new": 0}
        assert runs.get(tx, "new").worker is None  # so a newer worker can take it


def test_show_refuses_a_newer_run(newer_ledger):
    shown = WarmShell(newer_ledger.parent)("show", "new", "--ledger", newer_ledger, code=2)
    assert "is from a newer podwall. Upgrade podwall." in shown.err
    assert "damaged" not in shown.err


@pytest.mark.parametrize(
    ("rules", "cause"), [(RULES, "damaged Graph"), (NEWER, "is from a newer podwall")]
)
def test_an_unknown_field_of_a_node_is_refused(rules, cause):
    known = StoredGraph(GRAPH.graph, edited_graph(RULES, bound=3))
    unknown = StoredGraph(GRAPH.graph, edited_graph(rules, quorum=3))
    with closing(Database(":memory:")) as database, database.write() as tx:
        graphs.put(tx, known)
        graphs.put(tx, unknown)
        assert graphs.get(tx, known.digest).graph.nodes["second"].bound == 3
        with pytest.raises(LedgerError, match=cause):
            graphs.get(tx, unknown.digest)


@pytest.mark.parametrize("rules", [RULES - 1, RULES, NEWER])
def test_the_state_has_the_rules_of_the_first_event(rules):
    started = events.RunStarted(GRAPH.digest, digest_of(b'"in"'), "str", events.FORMAT, rules)
    entries = [Entry(0, 0.0, started), Entry(1, 0.0, events.AttemptStarted("first", "token"))]
    assert fold("r", GRAPH.graph, entries).rules == rules


def test_a_run_records_the_rules_that_its_graph_needs_and_not_the_newest(monkeypatch):
    monkeypatch.setattr(events, "RULES", NEWER)
    with closing(Database(":memory:")) as database:
        RunRecorder(database).complete("r")
        with database.read() as tx:
            assert history.load(tx, "r").state.rules == GRAPH.graph.rules == 1
