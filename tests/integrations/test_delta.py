import json
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from deltalake import DeltaTable, QueryBuilder, write_deltalake
from deltalake.exceptions import DeltaError
from pydantic import BaseModel

from podwall import (
    Clock,
    InputError,
    PodwallError,
    Ref,
    Runtime,
    ask,
    context,
    each,
    pipeline,
    stage,
)
from podwall.base.trace_context import trace_id
from podwall.integrations.delta.export import Exporter
from podwall.integrations.delta.rows import COLUMNS
from podwall.ledger import runs
from podwall.ledger.database import Database
from tests import looped, orchestrated
from tests.cli.shell import Shell, finish, until
from tests.ledger import direct

DOWN = set()


class Order(BaseModel):
    amount: int
    note: str = ""


@stage
def price(order: Order) -> int:
    if order.amount < 0 or "price" in DOWN:
        raise ValueError("no price")
    context().progress({"seen": order.note})
    return order.amount * 2


@stage
def bill(order: Order, price: int) -> str:
    return f"{order.note}{price}"


@pipeline(owner="shop")
def sale(order: Ref[Order]) -> Ref[str]:
    return bill(order, price.or_cached(max_age=3600)(order))


@pipeline(owner="shop")
def approval(order: Ref[Order]) -> Ref[str]:
    return bill(order, ask("desk", "At what price?", price(order), answer=int))


@pipeline(owner="shop")
def batch(orders: Ref[list[Order]]) -> Ref[list[str]]:
    return each(orders, sale)


class Site:
    def __init__(self, ledger, folder):
        self.ledger, self.folder = ledger, str(folder / "lake")
        self.database = Database(ledger)

    def sell(self, *ids, **options):
        with Runtime(self.ledger, **options) as runtime:
            for run_id in ids:
                runtime.run_sync(sale, Order(amount=1), id=run_id)

    def exporter(self, **options):
        return Exporter(self.database, self.folder, **options)

    def table(self, name):
        return DeltaTable(f"{self.folder}/{name}")

    def rows(self, name, columns="*", rest=""):
        query = QueryBuilder().register(name, self.table(name))
        found = query.execute(f"SELECT {columns} FROM {name} {rest}")
        return [row for part in found for row in part.to_struct_array().to_pylist()]

    def assert_holds_the_ledger_once(self):
        for name, ours, theirs in [
            ("events", "run_id, seq", "run, seq FROM events"),
            ("versions", "run_id, version", "run, version FROM versions"),
            ("runs", "run_id", "id FROM runs WHERE status IN ('completed', 'failed')"),
        ]:
            exported = Counter(tuple(row.values()) for row in self.rows(name, ours))
            assert exported == Counter(direct.execute(self.ledger, f"SELECT {theirs}"))


@pytest.fixture
def site(tmp_path):
    site = Site(str(tmp_path / "ledger.db"), tmp_path)
    with closing(site.database):
        yield site


def test_rows_carry_values_lineage_and_the_trace_id(site):
    note = "é\x00'\n😀"
    with Runtime(site.ledger) as runtime:
        runtime.run_sync(sale, Order(amount=2, note=note), id="good")
        runtime.run_sync(sale, Order(amount=-1), id="bad")
        runtime.run_sync(batch, [Order(amount=3)], id="many")
    site.exporter().catch_up()

    site.assert_holds_the_ledger_once()
    versions = site.rows("versions", rest="WHERE run_id = 'good' ORDER BY version")
    assert [(v["stage"], v["parents"], json.loads(v["data"])) for v in versions] == [
        ("input", [], {"amount": 2, "note": note}),
        ("price", [0], 4),
        ("bill", [0, 1], f"{note}4"),
    ]
    bad, good, _ = site.rows("runs", rest="ORDER BY run_id")
    assert (good["status"], good["output_version"]) == ("completed", 2)
    assert json.loads(good["output"]) == f"{note}4"
    assert (bad["status"], bad["error_stage"], bad["output"]) == ("failed", "price", None)
    with site.database.read() as tx:
        started = runs.get(tx, "good").created
    assert good["started_at"].timestamp() == pytest.approx(started, abs=1e-5)
    events = site.rows("events", rest="WHERE run_id = 'good'")
    traces = {row["trace_id"] for row in [good, *versions, *events]}
    assert traces == {trace_id("good", started, {})}
    [progress] = [event for event in events if event["kind"] == "progress"]
    assert (progress["stage"], json.loads(progress["body"])["data"]) == ("price", {"seen": note})


def test_a_cached_value_names_the_run_that_it_came_from(site, monkeypatch):
    site.sell("first")
    monkeypatch.setitem(globals(), "DOWN", {"price"})
    site.sell("second")
    site.exporter().catch_up()
    copied = site.rows("versions", "run_id, origin_run_id, origin_version", "WHERE fallback > ''")
    assert copied == [{"run_id": "second", "origin_run_id": "first", "origin_version": 1}]


def test_values_can_be_left_out(site):
    with Runtime(site.ledger) as runtime:
        runtime.run_sync(sale, Order(amount=2, note="secret"))
    site.exporter(with_payloads=False).catch_up()
    site.assert_holds_the_ledger_once()
    assert "secret" not in str([site.rows(name) for name in ("events", "versions", "runs")])


@pytest.mark.parametrize("name", ["versions", "events", "runs"])
def test_update_delete_and_overwrite_are_refused(site, name):
    site.sell("a")
    site.exporter().catch_up()
    table = site.table(name)
    own = QueryBuilder().register("t", table).execute("SELECT * FROM t LIMIT 1").read_all()
    for change in (
        lambda: table.update({"run_id": "'b'"}),
        lambda: table.delete("run_id = 'a'"),
        lambda: write_deltalake(table, own, mode="overwrite"),
    ):
        with pytest.raises(DeltaError, match="append-only"):
            change()
    site.assert_holds_the_ledger_once()


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_waiting_run_is_exported_as_it_goes(site, restarted):
    exporter = site.exporter()
    assert exporter.catch_up() == (0, 0, 0, 0)
    async with Runtime(site.ledger) as runtime:
        await runtime.run(approval, Order(amount=1), id="a")
        first = exporter.catch_up()
        commits = site.table("events").version()
        exporter = site.exporter() if restarted else exporter
        assert exporter.catch_up() == (0, 0, 0, 0)
        assert site.table("events").version() == commits
        await runtime.answer((await runtime.inbox())[0].id, 7)
        await runtime.wait("a", ended=True)
    second = exporter.catch_up()
    assert [(first.versions, first.runs), (second.versions, second.runs)] == [(2, 0), (2, 1)]
    site.assert_holds_the_ledger_once()


def test_a_run_that_starts_after_the_clock_went_back_is_found(site):
    class Yesterday(Clock):
        def now(self):
            return super().now() - 86_400

    exporter = site.exporter()
    site.sell("today")
    exporter.catch_up()
    site.sell("yesterday", clock=Yesterday())
    site.sell("now")
    assert exporter.catch_up().runs == 2
    site.assert_holds_the_ledger_once()


def copy_run(source, connection, run_id):
    """Write a run's rows on a PostgreSQL connection, and leave the commit to the caller."""
    for table, column in [("runs", "id"), ("events", "run"), ("versions", "run")]:
        copy_rows(source, connection, table, f"WHERE {column} = '{run_id}'")


def copy_rows(source, connection, table, where=""):
    for row in direct.execute(source, f"SELECT * FROM {table} {where}"):
        connection.execute(f"INSERT INTO {table} VALUES ({', '.join(['%s'] * len(row))})", row)


@pytest.mark.servers
@pytest.mark.parametrize("restarted", [False, True])
def test_a_commit_that_postgresql_makes_out_of_order_is_found(
    site, postgres_url, tmp_path, restarted
):
    site.sell("slow", "quick")
    source, site = site.ledger, Site(postgres_url, tmp_path)
    exporter = site.exporter()
    with (
        closing(site.database),
        direct.connect(postgres_url) as slow,
        direct.connect(postgres_url) as quick,
    ):
        for table in ("graphs", "payloads"):
            copy_rows(source, quick, table)
        with slow.transaction():
            copy_run(source, slow, "slow")
            copy_run(source, quick, "quick")
            assert exporter.catch_up().runs == 1
        exporter = site.exporter() if restarted else exporter
        assert exporter.catch_up().runs == 1
        site.assert_holds_the_ledger_once()
        assert site.rows("runs", "output") == [{"output": '"2"'}] * 2


KILLED_AFTER_A_COMMIT = """
import os, signal, sys
from podwall.integrations.delta import export, tables
from podwall.ledger.database import Database

append = tables.Tables.append

def append_and_die(self, name, rows):
    append(self, name, rows)
    if name == sys.argv[3]:
        os.kill(os.getpid(), signal.SIGKILL)

tables.Tables.append = append_and_die
export._CHARACTERS_AT_ONCE = 3000  # so that a commit ends in the middle of a run
export.Exporter(Database(sys.argv[1]), sys.argv[2]).catch_up()
"""


def test_a_kill_between_commits_loses_and_repeats_nothing(site):
    site.sell("a", "b", "c", "d")
    for table in ("events", "versions", "runs"):
        script = [sys.executable, "-c", KILLED_AFTER_A_COMMIT, site.ledger, site.folder, table]
        assert subprocess.run(script).returncode == -signal.SIGKILL
    assert 0 < site.exporter().catch_up().runs < 4
    site.assert_holds_the_ledger_once()


def test_rival_exporters_repeat_nothing(site):
    rivals = [site.exporter() for _ in range(3)]
    appended = []
    with ThreadPoolExecutor() as pool:
        for run_id in "ab":
            site.sell(run_id)
            appended += pool.map(Exporter.catch_up, rivals)
    site.assert_holds_the_ledger_once()
    assert sum(each.runs for each in appended) == 2


def test_the_tables_can_be_compacted_under_an_exporter(site):
    exporter = site.exporter()
    for run_id in "ab":
        site.sell(run_id)
        exporter.catch_up()
    assert site.table("events").optimize.compact()["numFilesRemoved"] == 2
    site.sell("c")
    exporter.catch_up()
    site.assert_holds_the_ledger_once()


def test_another_ledgers_run_with_the_same_id_is_not_taken_for_exported(site, tmp_path):
    site.sell("a")
    site.exporter().catch_up()
    other = Site(str(tmp_path / "other.db"), tmp_path)
    other.sell("a")
    with closing(other.database), pytest.raises(InputError, match="holds another run 'a'"):
        other.exporter().catch_up()


def test_somebody_elses_table_is_left_alone(site):
    theirs = QueryBuilder().execute("SELECT 1 AS laps").read_all()
    write_deltalake(f"{site.folder}/runs", theirs)
    with pytest.raises(InputError, match="runs is a Delta table with other columns"):
        site.exporter().catch_up()
    assert site.table("runs").version() == 0


def test_following_survives_a_kill_and_reports_each_pass(site, tmp_path):
    podwall = Shell(tmp_path, PODWALL_LEDGER=site.ledger)
    site.sell("a")
    follower = podwall.start("export", "delta", "lake", "--follow", "--interval", 0.05, "--json")
    try:
        first = json.loads(follower.stdout.readline())
        assert (first["versions"], first["runs"], first["missed"]) == (3, 1, 0)
        site.sell("b")
        until(lambda: len(site.rows("runs")) == 2)
        site.sell(*"cdefgh")
    finally:
        follower.kill()
        finish(follower, code=None)
    assert podwall("export", "delta", "lake").out.startswith("Appended ")
    site.assert_holds_the_ledger_once()


def test_a_folder_that_cannot_be_made_is_named(site):
    with pytest.raises(PodwallError, match=r"ledger\.db/events cannot be used"):
        Exporter(site.database, site.ledger).catch_up()


@pytest.mark.parametrize("url", ["s3://me:hunter2@bucket/lake", "az://box/lake?sig=hunter2"])
def test_a_url_with_a_credential_is_refused_without_being_quoted(url):
    with pytest.raises(InputError, match="cannot hold a password") as refusal:
        Exporter(None, url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("with_payloads", [True, False])
async def test_a_calls_arguments_are_exported_like_other_payloads(site, with_payloads):
    async with Runtime(site.ledger) as runtime:
        await runtime.run(orchestrated.trip, 0, id="r")
        await orchestrated.finish(runtime, "r")
    site.exporter(with_payloads=with_payloads).catch_up()

    site.assert_holds_the_ledger_once()
    made = site.rows("events", rest="WHERE kind = 'call_made' ORDER BY seq")
    last = json.loads(made[-1]["body"])
    assert (len(made), made[-1]["stage"], last["callee"], last["after"]) == (6, "plan", "book", [4])
    assert last.get("arguments") == ([7] if with_payloads else None)


async def test_an_agents_tool_keeps_its_name_in_an_export_that_began_before_its_call_ended(site):
    mail = looped.call("send_mail", to="nobody")
    async with Runtime(site.ledger) as runtime:
        await runtime.run(looped.desk_of(mail, "Done."), looped.TICKET, id="r")
        site.exporter().catch_up()
        await runtime.resolve("r", "send_mail", result="sent")
        await runtime.wait("r")
    site.exporter().catch_up()
    for table in ("events", "versions"):
        rows = site.rows(table, "stage", "WHERE step LIKE 'support.tool.%'")
        assert {row["stage"] for row in rows} == {"send_mail"}


@stage
def translate(model: str) -> str:
    with context().budget.reserve(3, model=model):
        return model


@pipeline
def translation(model: Ref[str]) -> Ref[str]:
    return translate(model)


def test_costs_are_exported_also_to_tables_of_an_older_podwall(site, monkeypatch):
    site.sell("old")
    with monkeypatch.context() as older:
        older.setitem(COLUMNS, "runs", COLUMNS["runs"][:-2])
        site.exporter().catch_up()
    with Runtime(site.ledger, prices={"small": (0.0375, 0.0375)}) as runtime:
        for model in ("small", "unknown"):
            runtime.run_sync(translation, model, id=model)
    site.exporter().catch_up()
    rows = site.rows("runs", "tokens, CAST(dollars AS STRING) AS dollars", "ORDER BY run_id")
    assert [tuple(row.values()) for row in rows] == [(None, None), (3, "0.000000112500"), (3, None)]
    site.assert_holds_the_ledger_once()
