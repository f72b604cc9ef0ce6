"""The registry of contracts and the registered tables, against the stand-in of catalog.py."""

import asyncio
import json
from typing import Literal

import httpx
import pytest
from deltalake import DeltaTable
from jsonschema import Draft202012Validator
from pydantic import Field, create_model

from podwall import InputError, PodwallError, Runtime, contract, stage
from podwall.integrations.delta.tables import Tables
from podwall.integrations.unity.registry import Registry
from podwall.integrations.unity.tables import Registrar
from tests.cli.shell import Shell
from tests.integrations.calls import no_real_accounts, pipeline_of  # noqa: F401
from tests.integrations.catalog import SCHEMA, catalog  # noqa: F401

# ruff: noqa: F811

APP = """
    from pydantic import BaseModel
    from podwall import Ref, contract, pipeline
    from podwall.integrations.unity import function_stage

    @contract("CreditScore", version={version})
    class Score(BaseModel):
        points: {points}

    @function_stage("risk.loans.band", returns=str, run_source=True)
    def band(score: Score) -> Score:
        return score

    @pipeline(owner="credit")
    def loan(score: Ref[Score]) -> Ref[str]:
        return band(score)
"""


def model(name="Score", version=1, **fields):
    return contract(name, version=version)(create_model("Model", **fields))


def app(*models):
    def taking(model):
        def same(value):
            return value

        same.__annotations__ = {"value": model, "return": model}
        return pipeline_of(stage(same))._program

    return [taking(model) for model in models]


async def push(*models):
    return {v.contract: v.changes or v.status for v in await Registry(SCHEMA).push(app(*models))}


def names(catalog):
    return sorted(function["name"] for function in catalog.stored["functions"].values())


@pytest.mark.servers
def test_the_commands_refuse_a_break_until_it_has_a_new_version(catalog, tmp_path):
    shell = Shell(tmp_path)
    catalog.define("band", {"points": "INT"}, "STRING", "return 'A'")
    shell.write("one.py", APP.format(version=1, points="int"))
    assert "Pushed 1 contract" in shell("contracts", "push", "one.py", SCHEMA).out
    assert shell("contracts", "check", "one.py", SCHEMA, "--json").json == {
        "ok": True,
        "contracts": [
            {"contract": "CreditScore", "version": 1, "status": "unchanged", "changes": []}
        ],
        "functions": [{"stage": "band", "function": "risk.loans.band", "misfit": None}],
    }

    shell.write("broken.py", APP.format(version=1, points="str"))
    refused = shell("contracts", "push", "broken.py", SCHEMA, code=1).out
    assert "field 'points' was integer and is now string" in refused and "version=2" in refused
    assert names(catalog) == ["band", "contract_credit_score_v1_r1"]

    shell.write("two.py", APP.format(version=2, points="str"))
    assert shell("contracts", "push", "two.py", SCHEMA, "--json").json["ok"]
    unfit = shell("contracts", "check", "two.py", SCHEMA, code=1).out
    assert "the parameter points is INT in the catalog and str here" in unfit

    old, new = shell("contracts", "pull", SCHEMA, "schemas", "--json").json
    assert (old["file"], new["version"]) == ("schemas/credit_score.v1.json", 2)
    first, second = (json.loads((tmp_path / one["file"]).read_text()) for one in (old, new))
    assert Draft202012Validator(first).is_valid({"points": 1})
    assert not Draft202012Validator(second).is_valid({"points": 1})


async def test_a_compatible_change_is_a_revision_and_every_revision_binds(catalog):
    plain, noted = model(points=int), model(points=int, note=(str, ""))
    assert await push(plain) == {"Score": "new"}
    assert await push(noted) == {"Score": "compatible"}
    assert await push(plain) == await push(noted) == {"Score": "unchanged"}
    assert await push(model(points=int, tier=(int, 0))) == {"Score": "compatible"}
    assert await push(model(points=int, note=(int, 0))) == {
        "Score": ["field 'note' was string and is now integer"]
    }
    [latest] = await Registry(SCHEMA).pull()
    assert (latest.revision, [*latest.json_schema["properties"]]) == (3, ["points", "tier"])


async def test_one_break_refuses_the_whole_push_and_a_check_writes_nothing(catalog):
    await push(model(points=int))
    await push(model("Applicant", age=int), model(points=str))
    [verdict] = await Registry(SCHEMA).check(app(model("Applicant", age=int)))
    assert verdict.status == "new"
    assert names(catalog) == ["contract_score_v1_r1"]


async def test_a_nested_contract_is_judged_under_its_own_version(catalog):
    def holder(inner):
        return create_model("Holder", score=inner)

    await push(holder(model(points=int)))
    assert (await push(holder(model(points=str))))["Score"] == [
        "field 'points' was integer and is now string"
    ]
    assert await push(holder(model(version=2, points=str))) == {
        "Holder": "compatible",
        "Score": "new",
    }


async def test_a_rival_that_pushes_first_is_judged_against(catalog):
    def rival():
        catalog.before_create = lambda: None
        asyncio.run(push(model(points=int)))

    catalog.before_create = rival
    assert await push(model(points=str)) == {
        "Score": ["field 'points' was integer and is now string"]
    }
    assert names(catalog) == ["contract_score_v1_r1"]


async def test_any_name_and_text_come_back_from_any_page(catalog):
    text = 'it\'s \\ "quoted"\n$$ é \U0001f4b8'
    labels = ["CreditScore", "creditscore", "credit_score", "credit score", "a/../b", "оценка"]
    models = [model(name, kind=(Literal[text], Field(description=text))) for name in labels]
    await push(*models)
    pulled = await Registry(SCHEMA).pull()
    assert {one.contract for one in pulled} == set(labels)
    assert len({name.lower() for name in names(catalog)}) == len(labels)
    assert all(one.json_schema == models[0].model_json_schema() for one in pulled)


async def test_an_empty_page_is_not_the_last(catalog):
    await push(model(points=int))
    catalog.answers = [(200, {"next_page_token": "a"})]
    assert len(await Registry(SCHEMA).pull()) == 1


async def test_two_types_under_one_name_are_refused(catalog):
    with pytest.raises(InputError, match="both the contract Score@v1"):
        await push(model(points=int), model(points=str))


@pytest.mark.parametrize("body", [None, "return open('ran', 'w')", "return '{}'", "return 1"])
async def test_an_unreadable_contract_is_never_taken_for_absent(catalog, body):
    catalog.define("contract_score_v1_r1", {}, "STRING", body)
    with pytest.raises(PodwallError, match="named like a contract but shows none"):
        await push(model(points=int))


async def test_a_revision_that_is_hidden_is_not_taken_for_absent(catalog):
    await push(model(points=int))
    await push(model(points=int, note=(str, "")))
    del catalog.stored["functions"][f"{SCHEMA}.contract_score_v1_r1"]
    with pytest.raises(PodwallError, match=r"but not contract_score_v1_r1.*may not execute"):
        await Registry(SCHEMA).check(app(model(points=int)))


async def test_a_push_sees_a_rival_that_the_server_gave_the_same_name(catalog):
    await push(model(points=str))
    _, rival = catalog.stored["functions"].popitem()
    catalog.before_create = lambda: catalog.stored["functions"].update(twin=rival)
    registry = Registry(SCHEMA)
    catalog._page = lambda _: (200, {"functions": [*catalog.stored["functions"].values()]})
    [verdict] = await registry.push(app(model(points=int)))
    assert (verdict.status, [*registry.written]) == ("incompatible", ["Score@v1"])


async def test_a_command_waits_out_a_passing_fault_only(catalog):
    busy = (429, {"error_code": "REQUEST_LIMIT_EXCEEDED"}, {"Retry-After": "0.1"})
    catalog.answers = [(503, b""), None, busy]
    assert await push(model(points=int)) == {"Score": "new"}
    del catalog.requests[:]
    with pytest.raises(PodwallError, match=r"Schema not found: risk\.lones"):
        await Registry("risk.lones").pull()
    assert len(catalog.requests) == 1


async def test_the_token_is_sent_and_never_shown(catalog, monkeypatch):
    catalog.token = "right-token"
    with pytest.raises(PodwallError, match="set UNITY_CATALOG_TOKEN"):
        await Registry(SCHEMA).pull()
    monkeypatch.setenv("UNITY_CATALOG_TOKEN", "wrong-token")
    with pytest.raises(PodwallError, match=r"Bearer \*\*\* Check UNITY_CATALOG_TOKEN"):
        await Registry(SCHEMA).pull()
    monkeypatch.setenv("UNITY_CATALOG_TOKEN", "right-token")
    monkeypatch.setenv("UNITY_CATALOG_URL", f"{catalog.url}/api/2.1/unity-catalog/")
    assert await Registry(SCHEMA).pull() == []


async def test_a_workspace_is_the_catalog_unless_another_is_named(catalog, monkeypatch):
    monkeypatch.delenv("UNITY_CATALOG_URL")
    with pytest.raises(PodwallError, match="set UNITY_CATALOG_URL or DATABRICKS_HOST"):
        Registry(SCHEMA)
    catalog.token = "workspace-token"
    monkeypatch.setenv("DATABRICKS_HOST", catalog.url)
    monkeypatch.setenv("DATABRICKS_TOKEN", catalog.token)
    monkeypatch.setenv("UNITY_CATALOG_TOKEN", "for-another-server")
    assert await Registry(SCHEMA).pull() == []


@pytest.mark.parametrize("schema", ["", "risk", "a.b.c", "risk.lo/ans", "risk."])
def test_a_bad_schema_is_refused(schema):
    with pytest.raises(InputError, match=r"is no CATALOG\.SCHEMA"):
        Registry(schema)


@pytest.mark.servers
async def test_exported_tables_are_registered_once_with_their_real_columns(catalog, tmp_path):
    @stage
    def double(number: int) -> int:
        return number * 2

    async with Runtime(tmp_path / "ledger.db") as runtime:
        await runtime.run(pipeline_of(double), 1)
    done = Shell(tmp_path)("export", "delta", "lake", "--ledger=ledger.db", "--register", SCHEMA)
    assert "Registered risk.loans.versions." in done.err
    assert len(catalog.stored["tables"]) == 3
    for registered in catalog.stored["tables"].values():
        table = DeltaTable(registered["storage_location"])
        columns = [json.loads(column["type_json"]) for column in registered["columns"]]
        assert columns == json.loads(table.schema().to_json())["fields"]
        assert table.file_uris()

    assert await Registrar(SCHEMA).register(Tables(str(tmp_path / "lake"))) == []
    with pytest.raises(InputError, match=r"risk\.loans\.events exists, and is not the one"):
        await Registrar(SCHEMA).register(Tables(str(tmp_path / "other")))


def test_the_stand_in_notices_what_the_specification_forbids(catalog):
    base = f"{catalog.url}/api/2.1/unity-catalog"
    catalog.define("f", {}, "NUMBER", "return 1")
    with httpx.Client() as client:
        client.get(f"{base}/functions/{SCHEMA}.f")
        client.get(f"{base}/functions?catalog_name=risk")
        client.post(f"{base}/functions", json={"function_info": {"name": "f"}})
        client.get(f"{base}/contracts")
    assert len(catalog.violations) == 4
    del catalog.violations[:]
