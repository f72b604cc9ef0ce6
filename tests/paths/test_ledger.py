import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import NullPool, create_engine

from podwall import InputError, PodwallError, Ref, Runtime, branch, each, pipeline, repeat, stage
from podwall.ledger import schema
from podwall.ledger.database import Database
from podwall.paths.readers.sources import read_log
from podwall.paths.report import report_on
from tests import orchestrated


def passing_on(name):
    def function(number: int) -> int:
        return number

    return stage(function, name=name)


intake, left, right, small, large, file = map(
    passing_on, ["intake", "left", "right", "small", "large", "file"]
)


@stage
def join(one: int, other: int) -> int:
    return one


@stage
def split(number: int) -> list[int]:
    return list(range(number % 4 + 1))


@stage
def total(numbers: list[int]) -> int:
    return sum(numbers)


@stage
def revise(number: int) -> int:
    return number - 1


def is_large(number: int) -> bool:
    return number % 2 == 0


def is_spent(number: int) -> bool:
    return number <= 0


@pipeline(owner="team")
def scripted(number: Ref[int]) -> Ref[int]:
    taken = intake(number)
    summed = total(each(split(join(left(taken), right(taken))), lambda item: large(small(item))))
    return file(repeat(summed, revise, until=is_spent, at_most=9))


@pipeline(owner="team")
def routed(number: Ref[int]) -> Ref[int]:
    taken = intake(number)
    return file(branch(is_large, taken, then=lambda: large(taken), otherwise=lambda: small(taken)))


def fill(location, *pipelines, runs=12):
    with Runtime(ledger=location) as runtime:
        for flow in pipelines:
            for number in range(runs):
                run = runtime.run_sync(flow, number, id=f"{flow.name}-{number}")
                assert run.status == "completed"
    return str(location)


def test_a_branch_is_a_branch_point(tmp_path):
    report = report_on(read_log([fill(tmp_path / "ledger.db", routed)]))
    assert (report.runs, report.messages, report.distinct) == (12, 36, 2)
    assert report.edges(report.top[0].route) == [
        ("input", "intake"),
        ("intake", "large"),
        ("large", "file"),
    ]
    assert [region.agents for region in report.structure.regions] == [["large", "small"]]


@pytest.mark.servers
def test_a_ledger_in_postgresql_reads_like_the_same_one_in_sqlite(tmp_path, postgres_url):
    path = fill(tmp_path / "ledger.db", routed, scripted)
    Database(postgres_url).close()
    source = create_engine(f"sqlite:///{path}", poolclass=NullPool)
    target = create_engine(postgres_url.replace("://", "+psycopg://"), poolclass=NullPool)
    with source.connect() as reading, target.begin() as writing:
        for table in (schema.payloads, schema.graphs, schema.runs, schema.versions):
            writing.execute(table.insert(), reading.execute(table.select()).mappings().all())
    found, expected = read_log([postgres_url]), read_log([path])
    assert (found.edges, found.signatures) == (expected.edges, expected.signatures)


def test_parallel_stages_fan_outs_and_loops_are_a_pipeline(tmp_path):
    report = report_on(read_log([fill(tmp_path / "ledger.db", scripted)]))
    assert report.distinct >= 4
    assert (report.structure.shape, report.structure.on_spine) == ("pipeline", 1)
    assert ("input", "each") not in report.traffic


def test_a_run_is_read_whole_across_pages(tmp_path):
    @stage
    def many(number: int) -> list[int]:
        return list(range(number))

    @pipeline(owner="team")
    def wide(number: Ref[int]) -> Ref[list[int]]:
        return each(many(number), small)

    with Runtime(ledger=tmp_path / "ledger.db") as runtime:
        runtime.run_sync(wide, 1100)
    assert report_on(read_log([str(tmp_path / "ledger.db")])).traffic["many", "small"] == 1100


def test_mixed_pipelines_are_remarked_on_and_one_can_be_chosen(tmp_path):
    ledger = fill(tmp_path / "ledger.db", scripted, routed, runs=2)
    assert "mixes the pipelines routed, scripted" in read_log([ledger]).remarks[0]
    chosen = read_log([ledger], pipeline="routed")
    assert (chosen.signatures.total(), chosen.remarks) == (2, [])
    with pytest.raises(InputError, match="It has those of routed, scripted"):
        read_log([ledger], pipeline="lost")


def test_runs_of_one_id_in_two_ledgers_stay_apart(tmp_path):
    ledgers = [fill(tmp_path / name, routed, runs=1) for name in ("a.db", "b.db")]
    assert list(read_log(ledgers).signatures.values()) == [2]


def test_a_ledger_with_no_runs_is_empty(tmp_path):
    with pytest.raises(InputError, match="The log is empty"):
        read_log([fill(tmp_path / "ledger.db", routed, runs=0)])


def test_another_programs_database_is_refused_and_left_as_it_was(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE notes (text)")
    before = path.read_bytes()
    with pytest.raises(PodwallError, match="is a database, but not a podwall ledger"):
        read_log([str(path)])
    assert path.read_bytes() == before


async def test_an_orchestrators_calls_follow_those_that_it_waited_for(tmp_path):
    async with Runtime(tmp_path / "ledger.db") as runtime:
        await runtime.run(orchestrated.trip, 0, id="r")
        await orchestrated.finish(runtime, "r")
    assert report_on(read_log([str(tmp_path / "ledger.db")])).traffic == {
        ("input", "booked_approval.book"): 1,
        ("input", "book"): 2,
        ("book", "approval.ask"): 2,  # by way of the call that failed
        ("approval.ask", "book"): 1,
        ("book", "plan"): 1,
    }
