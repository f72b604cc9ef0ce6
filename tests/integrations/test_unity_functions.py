"""Governed functions as stages. The catalog is the stand-in, and the warehouse is scripted."""

import asyncio
import json
import os
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from podwall import DefinitionError, Retry, Runtime
from podwall.integrations.unity import function_stage, warehouse
from podwall.integrations.unity.functions import check_functions
from tests.cli.shell import Shell, until
from tests.integrations.calls import no_real_accounts, pipeline_of, run  # noqa: F401
from tests.integrations.catalog import catalog  # noqa: F401
from tests.integrations.scripted import Scripted

# ruff: noqa: F811

QUICK = Retry(3, delay=0)
DEBTS = {"debt": "BIGINT", "income": "BIGINT"}
SLEEPER = "import os, time\nopen(file, 'w').write(str(os.getpid()))\ntime.sleep(600)"


class Debts(BaseModel):
    yearly_income: int = Field(serialization_alias="income")
    debt: int


class Band(Enum):
    A = "A"


def governed(request=Debts, returns=float, **options):
    def f(arguments):
        return arguments

    f.__annotations__ = {"arguments": request, "return": request}
    where = {} if "warehouse" in options else {"run_source": True}
    return function_stage("risk.loans.f", returns=returns, **where | options)(f)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def pid_in(file):
    return until(lambda: file.exists() and file.read_text())


@pytest.mark.parametrize(
    ("language", "body"),
    [
        ("python", "\n  # as Databricks keeps it\n  print('noise')\n  return debt / income\n"),
        ("python", r"share = debt / income\nreturn share"),
        ("python", r"share = debt / income  # of one\nreturn share"),
        ("python", r"return debt / income * len('\n')"),
        ("SQL", "debt / f.`income`"),
        ("SQL", "WITH d AS (SELECT nvl(debt, 0) AS n) SELECT n / income FROM d"),
    ],
)
@pytest.mark.servers
async def test_fetched_source_runs_and_the_run_records_which(catalog, language, body):
    catalog.define("f", DEBTS, "DOUBLE", body, language)
    async with Runtime(":memory:") as runtime:
        done = await runtime.run(pipeline_of(governed()), Debts(debt=1, yearly_income=4))
        events = [str(event) async for event in runtime.events(done.id)]
    assert done.output == 0.25, done.error
    assert any("risk.loans.f" in event and "sha256" in event for event in events)


class Everything(BaseModel):
    text: str = "it's \\ \"; -- é"
    large: int = 2**62 + 1
    money: Decimal = Decimal("12345678901234567890.123456789")
    day: date = date(2024, 2, 29)
    at: datetime = datetime(2024, 1, 1, 1, 2, 3, 456789, timezone(timedelta(hours=5)))
    nothing: str | None = None
    prices: list[Decimal | None] = [Decimal("0.10"), None]
    counts: dict[str, int] = {"a": 1}


EVERYTHING = {"text": "string", "large": "LONG", "money": "decimal(38,9)", "day": "DATE"}
EVERYTHING |= {"at": "TIMESTAMP", "nothing": "STRING", "prices": "array<decimal(4,2)>"}
EVERYTHING |= {"counts": "MAP<STRING, INT>"}
AS_STRUCT = f"STRUCT<{', '.join(f'`{name}`: {sql}' for name, sql in EVERYTHING.items())}>"


@pytest.mark.parametrize(
    ("language", "body"),
    [
        ("PYTHON", "assert (day.year, at.hour, money > 1) == (2024, 20, True)\nreturn locals()"),
        ("SQL", f"named_struct({', '.join(f'{name!r}, `{name}`' for name in EVERYTHING)})"),
    ],
    ids=["python", "sql"],
)
async def test_every_type_goes_in_and_comes_back_whole(catalog, language, body):
    catalog.define("f", EVERYTHING, AS_STRUCT, body, language)
    done = await run(governed(Everything, Everything), Everything())
    assert done.output == Everything(), done.error


@pytest.mark.parametrize(
    ("sql", "ours", "misfit"),
    [
        ("DOUBLE", int, None),
        ("DECIMAL(9,2)", Decimal | None, None),
        ("STRING", Band, None),
        ("ARRAY<INT>", tuple[Literal[1, 2], ...], None),
        ("STRUCT<debt: INT, income: INT, other: DATE>", Debts, None),
        ("INT", float, "x is INT in the catalog and float here"),
        ("INT", bool, "x is INT in the catalog and bool here"),
        ("INT", int | str, "x is INT in the catalog and str here"),
        ("STRING", list[str], "x is STRING in the catalog and list[str] here"),
        ("DATE", datetime, "x is DATE in the catalog and datetime here"),
        ("ARRAY<STRUCT<debt: DATE, income: INT>>", list[Debts], "x[].debt is DATE"),
        ("STRUCT<debt: INT>", Debts, "x has no field 'income'"),
        ("MAP<STRING, INT>", dict[str, str], "x.* is INT"),
        ("BINARY", bytes, "BINARY is not supported"),
        ("DECIMAL(x)", Decimal, "cannot be read"),
        ("MAP<STRING>", dict[str, str], "is not supported"),
    ],
)
async def test_a_parameter_is_checked_against_its_field(catalog, sql, ours, misfit):
    catalog.define("f", {"x": sql}, "DOUBLE", "return 1")
    [fit] = await check_functions(
        [pipeline_of(governed(create_model("Arguments", x=ours)))._program]
    )
    assert misfit in fit.misfit if misfit else fit.misfit is None


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (({"debt": "INT"}, "DOUBLE", "return 1"), "it has no parameter income"),
        ((DEBTS | {"age": "INT"}, "DOUBLE", "return 1"), "the parameter age is not given"),
        ((DEBTS, "STRING", "return 1"), "the result is STRING in the catalog and float here"),
        (({"debt": "TINYINT", "income": "INT"}, "DOUBLE", "return 1"), "less than 128"),
        ((DEBTS, "DOUBLE", None), "does not show you its source"),
        ((DEBTS, "DOUBLE", "1", "SCALA"), "written in SCALA"),
        ((DEBTS, "DOUBLE", "SELECT max(r) FROM a.b.rates", "SQL"), "it reads a.b.rates"),
        ((DEBTS, "DOUBLE", "debt +", "SQL"), "its SQL cannot be run on this host"),
    ],
)
async def test_a_misfit_fails_before_the_call_and_is_not_retried(catalog, function, words):
    catalog.define("f", *function)
    error = (await run(governed(retry=QUICK), Debts(debt=500, yearly_income=4))).error
    assert (error.kind, len(catalog.requests)) == ("contract", 1)
    assert words in error.message


@pytest.mark.parametrize(
    ("language", "body", "words"),
    [
        ("PYTHON", "x = 1\nreturn debt / income", "ZeroDivisionError on line 2"),
        ("PYTHON", "import os\nos._exit(7)", "its process ended with 7"),
        ("PYTHON", "return 'high'", "gave no valid DOUBLE"),
        ("PYTHON", "return None", "gave no valid float"),
        ("PYTHON", "return 'x' * (40 << 20)", "16 MiB"),
        ("SQL", "CASE WHEN debt / income > 0.4 THEN 0 ELSE 1 END", "DIVIDE_BY_ZERO"),
    ],
)
@pytest.mark.servers
async def test_a_function_that_goes_wrong_fails_its_stage(catalog, language, body, words):
    catalog.define("f", DEBTS, "DOUBLE", body, language)
    assert words in (await run(governed(), Debts(debt=1, yearly_income=0))).error.message


async def test_source_gets_no_token_and_keeps_its_long_strings(catalog, monkeypatch):
    monkeypatch.setenv("UNITY_CATALOG_TOKEN", "secret-token")
    body = 'import os\nreturn ["""a\n b""", str(os.getpid()), str(os.environ)]'
    catalog.define("f", {}, "ARRAY<STRING>", body)
    text, pid, environment = (await run(governed(dict[str, Any], list[str]), {})).output
    assert text == "a\n b" and int(pid) != os.getpid()
    assert "PATH" in environment and "secret-token" not in environment


async def test_a_cancelled_run_ends_the_process(catalog, tmp_path):
    catalog.define("f", {"file": "STRING"}, "DOUBLE", SLEEPER)
    async with Runtime(":memory:") as runtime:
        sleeping = pipeline_of(governed(dict[str, str]))
        await runtime.start(sleeping, {"file": str(tmp_path / "pid")}, id="a")
        pid = await asyncio.to_thread(pid_in, tmp_path / "pid")
        assert is_running(pid)
        await runtime.cancel("a")
        assert (await runtime.wait("a")).status == "cancelled"
    until(lambda: not is_running(pid))


@pytest.mark.servers
def test_a_killed_worker_leaves_no_process(catalog, tmp_path):
    catalog.define("f", {"file": "STRING"}, "DOUBLE", SLEEPER)
    shell = Shell(tmp_path, TMPDIR=str(tmp_path))
    app = """
        from podwall import Ref, pipeline
        from podwall.integrations.unity import function_stage

        @function_stage("risk.loans.f", returns=float, run_source=True)
        def sleep(file: str) -> dict[str, str]:
            return {"file": file}

        @pipeline
        def nap(file: Ref[str]) -> Ref[float]:
            return sleep(file)
    """
    with shell.start("run", shell.write("app.py", app), json.dumps(f"{tmp_path}/pid")) as worker:
        try:
            pid = pid_in(tmp_path / "pid")
            assert is_running(pid)
        finally:
            worker.kill()
    until(lambda: not is_running(pid))


@pytest.mark.parametrize(
    ("name", "where", "words"),
    [
        ("a.b.c", {}, "Say where"),
        ("a.b.c", {"run_source": "no"}, "Say where"),
        ("a.b.c", {"run_source": True, "warehouse": "w"}, "Say where"),
        ("a.b.c", {"warehouse": "/sql/1.0/warehouses/w"}, "a warehouse's id"),
        ("a.b", {"run_source": True}, "is no CATALOG.SCHEMA.FUNCTION"),
    ],
)
def test_running_source_is_never_the_default(name, where, words):
    with pytest.raises(DefinitionError, match=words):
        function_stage(name, returns=float, **where)


def statement(state, value=None, **status):
    """A reply that Databricks' own client reads and writes back unchanged."""
    from databricks.sdk.service.sql import StatementResponse  # takes seconds

    reply = {"statement_id": "s1", "status": {"state": state, **status}}
    reply |= {"result": {"data_array": [[f'{{"value":{value}}}']]}} if value else {}
    assert StatementResponse.from_dict(reply).as_dict() == reply
    return 200, reply


@pytest.fixture
def workspace(catalog, monkeypatch):
    monkeypatch.setattr(warehouse, "_POLL", 0.01)
    catalog.define("f", DEBTS, "DOUBLE", None)
    with Scripted() as server:
        monkeypatch.setenv("DATABRICKS_HOST", server.url)
        monkeypatch.setenv("DATABRICKS_TOKEN", "workspace-token")
        yield server


@pytest.mark.servers
async def test_a_warehouse_gets_values_as_parameters_and_is_polled(catalog, workspace):
    parameters = {"name": "STRING", "skipped": "INT", "odd`one": "ARRAY<DATE>", "at": "TIMESTAMP"}
    catalog.define("f", parameters, "DECIMAL(38,2)", None, defaults=["skipped"])
    exact = "123456789012345678901234.56"
    workspace.answers = [statement("PENDING"), statement("RUNNING"), statement("SUCCEEDED", exact)]
    at = datetime(2024, 1, 1, tzinfo=UTC).isoformat()
    arguments = {"name": "O'Hara", "odd`one": ["2024-02-29"], "at": at}
    done = await run(governed(dict[str, Any], Decimal, warehouse="w1"), arguments)
    assert done.output == Decimal(exact), done.error
    first, *polls = workspace.requests
    assert [poll.path for poll in polls] == ["/api/2.0/sql/statements/s1"] * 2
    assert first.headers["authorization"] == "Bearer workspace-token"
    assert first.json["warehouse_id"] == "w1"
    assert (
        "`risk`.`loans`.`f`(CAST(:p0 AS STRING), `odd``one` => from_json(:p2, :t2, "
        "map('mode', 'FAILFAST')), `at` => CAST(:p3 AS TIMESTAMP))"
    ) in first.json["statement"]
    assert {p["name"]: p["value"] for p in first.json["parameters"]} == {
        "p0": "O'Hara",
        "p2": '["2024-02-29"]',
        "t2": "ARRAY<DATE>",
        "p3": "2024-01-01T00:00:00Z",
    }


@pytest.mark.servers
async def test_a_table_function_gives_its_rows(catalog, workspace):
    catalog.define("f", {}, "TABLE_TYPE", "SELECT 1", "SQL", columns={"band": "STRING"})
    workspace.answers = [statement("SUCCEEDED", '[{"band":"A"}]')]
    rows = list[create_model("Row", band=Band)]
    [row] = (await run(governed(dict[str, Any], rows, warehouse="w1"), {})).output
    assert row.band is Band.A
    assert workspace.requests[0].json["statement"].endswith(" FROM `risk`.`loans`.`f`()")


@pytest.mark.parametrize(("sql_state", "calls"), [("42501", 1), ("22012", 1), ("08000", 3)])
@pytest.mark.servers
async def test_a_failed_statement_is_retried_unless_its_fault_lasts(workspace, sql_state, calls):
    workspace.answers = [statement("FAILED", sql_state=sql_state, error={"message": "the cause"})]
    failed = await run(governed(warehouse="w1", retry=QUICK), Debts(debt=1, yearly_income=4))
    assert "FAILED on the warehouse: the cause" in failed.error.message
    assert len(workspace.requests) == calls


@pytest.mark.servers
async def test_a_cancelled_run_cancels_its_statement(workspace):
    workspace.answers = [statement("RUNNING")]
    async with Runtime(":memory:") as runtime:
        slow = pipeline_of(governed(warehouse="w1"))
        await runtime.start(slow, Debts(debt=1, yearly_income=4), id="a")
        await asyncio.to_thread(until, lambda: len(workspace.requests) > 1)
        await runtime.cancel("a")
        await runtime.wait("a")
    assert "/api/2.0/sql/statements/s1/cancel" in [request.path for request in workspace.requests]


@pytest.mark.parametrize(
    ("answers", "ends"),
    [
        ([(403, {})], "failed"),
        ([(200, {"statement_id": "s1", "status": {"state": "RUNNING"}}), (403, {})], "stuck"),
        ([(200, {"status": {"state": "FAILED", "sql_state": "22012"}})], "stuck"),
    ],
)
async def test_an_irreversible_function_is_in_doubt_once_it_has_started(workspace, answers, ends):
    workspace.answers = list(answers)
    step = governed(warehouse="w1", irreversible=True)
    assert (await run(step, Debts(debt=1, yearly_income=4))).status == ends
