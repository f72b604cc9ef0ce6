"""Opening a ledger, odd text in it, and what only a server can do to it."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from podwall import InputError, LedgerError, NotFoundError, PodwallError
from podwall.ledger import breakers, history, inbox, payloads, rates, records, runs
from podwall.ledger.database import Database, UnavailableError
from podwall.ledger.verify import verify
from tests.ledger.direct import execute
from tests.ledger.recorder import RunRecorder
from tests.servers import free_port

ODD = "nul \0 '; -- %s %(run)s :run \\u0000 \uffff \U0001f9f1 \r\n"


def test_a_trigger_with_a_damaged_byte_is_named_as_damage(tmp_path):
    path = tmp_path / "ledger.db"
    Database(path).close()
    path.write_bytes(path.read_bytes().replace(b"NEW.graph", b"NEW.\xe7raph"))
    with closing(Database(path)) as database, pytest.raises(LedgerError, match="is damaged"):
        RunRecorder(database).complete("run", "text")


def test_text_that_postgresql_dislikes_is_stored(database):
    recorder, run_id = RunRecorder(database), "run %s :run '\U0001f9f1"
    recorder.complete(run_id, ODD)
    recorder.fail("failed", ODD)
    with database.write() as tx:
        assert records.swap(tx, "score", ODD, records.Stored(1, b"\0\xff", {}), "c", "me", None)
    with database.read() as tx:
        assert payloads.data(tx, runs.get(tx, run_id).output) == ODD
        assert runs.get(tx, "failed").error.message == ODD
        assert history.entries(tx, "failed")[2].event.traceback == ODD
        assert ODD in inbox.open_items(tx)[0].text
        assert records.latest(tx, "score", ODD).raw == b"\0\xff"
        assert runs.find(tx, ODD) is None
    assert verify(database).problems == []


def test_a_reader_makes_no_ledger(ledger_location):
    with pytest.raises(NotFoundError, match="There is no ledger"):
        Database(ledger_location, create=False)


def test_another_programs_database_is_left_alone(ledger_location):
    execute(ledger_location, "CREATE TABLE runs (mine text)")
    with pytest.raises(LedgerError, match="not a podwall ledger"):
        Database(ledger_location)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("Dear diary" * 100)
    with pytest.raises(LedgerError, match="not a database"):
        Database(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "Dear diary" * 100


def test_a_server_that_is_down_is_named_without_its_password():
    with pytest.raises(LedgerError, match="PostgreSQL is running") as refusal:
        Database(f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db?password=hunter2")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "form",
    [
        "host=127.0.0.1 port={down} password=hunter2",
        "host=127.0.0.1 port={down} password=my hunter2",
        "sslmod=require host=127.0.0.1 password=hunter2",
        "host=127.0.0.1 port=1,2 password=hunter2",
        "postgresql://me:my@hunter2@127.0.0.1:{down}/db",
        "postgresql:/me:hunter2@127.0.0.1:{down}/db",
        "postgresql://me:hunter2@127.0.0.1:{down},127.0.0.1:{down}/db",
        "postgresql://me:hunter2/x@127.0.0.1:{down},127.0.0.1:{down}/db",
    ],
)
def test_no_file_is_named_after_a_servers_settings(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PodwallError, match="PostgreSQL") as refusal:
        Database(form.format(down=free_port()))
    assert "hunter2" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["user=7/ledger.db", "./host=db", "day=1", "user=7.db"])
def test_a_path_may_have_an_equals_sign(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Database(path).close()
    assert (tmp_path / path).is_file()


def test_another_kind_of_database_is_refused():
    with pytest.raises(InputError, match="not this mysql URL"):
        Database("mysql://127.0.0.1/db")


@pytest.mark.servers
class TestOnAServer:
    @pytest.fixture
    def ledger_location(self, postgres_url):
        return postgres_url

    def test_the_time_is_the_servers_whatever_the_hosts_clock_says(self, postgres_url, monkeypatch):
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + 86_400)
        with closing(Database(postgres_url)) as database, database.write() as tx:
            assert tx.now == pytest.approx(real(), abs=600)
            assert database.now() == pytest.approx(real(), abs=600)

    def test_the_time_is_read_again_after_waiting_for_a_lock(self, database, postgres_url):
        def wait_for_the_lock():
            with database.write() as tx:
                began = tx.now
                tx.lock("name")
                return began, tx.now

        with ThreadPoolExecutor() as pool, database.write() as tx:
            tx.lock("name")
            waiting = pool.submit(wait_for_the_lock)
            while not execute(postgres_url, "SELECT 1 FROM pg_locks WHERE NOT granted"):
                time.sleep(0.01)
            released = database.now()
        began, locked = waiting.result()
        assert began < released < locked

    def test_a_lost_connection_may_pass_and_an_idle_one_is_replaced(self, database, postgres_url):
        hang_up = (
            "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity "
            "WHERE application_name = 'podwall' AND datname = current_database()"
        )
        assert execute(postgres_url, hang_up)
        with database.read() as tx:
            assert breakers.circuits(tx) == {}
        with pytest.raises(UnavailableError), database.write() as tx:
            execute(postgres_url, hang_up)
            rates.take(tx, "api", 1)

    def test_a_key_too_long_for_an_index_is_not_tried_for_ever(self, database):
        name = "".join(str(hash(str(number))) for number in range(1000))
        with pytest.raises(LedgerError) as refusal, database.write() as tx:
            rates.take(tx, name, 1)
        assert not isinstance(refusal.value, UnavailableError)

    def test_a_database_that_cannot_hold_all_text_is_refused(self, postgres):
        with pytest.raises(LedgerError, match="UTF8"):
            Database(postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0"))

    @pytest.mark.parametrize(
        "form",
        [
            "host=127.0.0.1 port={port} user=podwall password='hunter2 x' dbname={name}",
            "dbname = {name} host=127.0.0.1,127.0.0.1 port={port} user=podwall password=hunter2",
            "postgresql://podwall:hunter2@127.0.0.1:{down},127.0.0.1:{port}/{name}",
            "postgres://podwall@127.0.0.1:{down},127.0.0.1:{port}/{name}?password=hunter2",
            "postgresql:///{name}?host=127.0.0.1&port={port}&user=podwall&password=hunter2",
            "postgresql://podwall:hunter2/,x@127.0.0.1:{port}/{name}",
        ],
    )
    def test_what_psql_takes_works(self, form, postgres, postgres_url):
        name = postgres_url.rpartition("/")[2]
        location = form.format(port=postgres.port, down=free_port(), name=name)
        with closing(Database(location)) as database:
            RunRecorder(database).complete("run", "text")
            assert "hunter2" not in database.name
        assert execute(postgres_url, "SELECT id FROM runs") == [("run",)]
