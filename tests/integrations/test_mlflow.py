"""Both directions against real MLflow: calling its servers, and being served by it."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any, Literal

import httpx
import pytest
from pydantic import BaseModel

from podwall import Retry
from podwall.integrations.serving import chat_stage, serving_stage
from tests.cli.shell import Shell, until
from tests.integrations.calls import no_real_accounts, run  # noqa: F401
from tests.integrations.scripted import Scripted
from tests.mlflow_servers import OFFLINE, ServedModel
from tests.servers import Server, chat_model, free_port, program

pytestmark = [pytest.mark.servers, pytest.mark.timeout(600)]

FILES = {
    "ratio.py": """
        import mlflow

        class Ratio(mlflow.pyfunc.PythonModel):
            def predict(self, context, model_input, params=None):
                with open("calls", "a") as calls:
                    calls.write("x")
                pairs = zip(model_input["debt"], model_input["income"])
                return [float(debt) / float(income) for debt, income in pairs]

        mlflow.models.set_model(Ratio())
    """,
    "shop.py": """
        import os, time
        from contextlib import contextmanager
        from pydantic import BaseModel
        from podwall import Ref, Resource, Runtime, context, pipeline, stage

        PRICE = Resource[int]("price")

        class Order(BaseModel):
            amount: int
            gate: str = "."

        @stage
        def charge(order: Order) -> int:
            if order.amount < 0:
                raise ValueError("no refunds")
            with open("charges", "a") as charges:
                print(context().run_id, file=charges)
            return order.amount * PRICE.get()

        @stage
        def ship(order: Order, total: int) -> dict[str, int]:
            while not os.path.exists(order.gate):
                time.sleep(0.05)
            return {"total": total}

        @pipeline(owner="shop")
        def sale(order: Ref[Order]) -> Ref[dict[str, int]]:
            return ship(order, charge(order))

        @stage
        def shout(text: str) -> str:
            open("shouted", "w").close()
            return text.upper()

        @pipeline(owner="shop")
        def echo(text: Ref[str]) -> Ref[str]:
            return shout(text)

        @contextmanager
        def runtime():
            with Runtime(resources={PRICE: 3}) as opened:
                yield opened
    """,
    "model.py": """
        import mlflow
        from podwall.integrations.mlflow import PipelineModel
        from shop import runtime, sale

        mlflow.models.set_model(PipelineModel(sale, runtime=runtime, wait=5))
    """,
    "agent.py": """
        import mlflow
        from podwall.integrations.mlflow import PipelineAgent
        from shop import echo

        mlflow.models.set_model(PipelineAgent(echo))
    """,
}
LOG = """
    import json, mlflow
    from mlflow.types import ColSpec, Schema

    columns = Schema([ColSpec("double", "debt"), ColSpec("double", "income")])
    signatures = {"ratio": mlflow.models.ModelSignature(columns), "model": None, "agent": None}
    code = {"code_paths": ["shop.py"], "pip_requirements": []}
    places = {}
    for name, signature in signatures.items():
        logged = mlflow.pyfunc.log_model(
            name=name, python_model=f"{name}.py", signature=signature, **code
        )
        assert logged.signature.inputs, "Unity Catalog registers no model without a signature"
        places[name] = mlflow.artifacts.download_artifacts(logged.model_uri, dst_path=f"out/{name}")
    json.dump(places, open("places.json", "w"))
"""


@pytest.fixture(scope="module")
def logged(tmp_path_factory, mlflow_server):
    shell = Shell(tmp_path_factory.mktemp("models"))
    for name, text in FILES.items():
        shell.write(name, text)
    env = shell.env | OFFLINE | {"MLFLOW_TRACKING_URI": mlflow_server.url}
    command = [sys.executable, "-c", textwrap.dedent(LOG)]
    subprocess.run(command, cwd=shell.folder, env=env, check=True)
    places = json.loads((shell.folder / "places.json").read_text())
    return {name: shell.folder / place for name, place in places.items()} | {"folder": shell.folder}


def serve(logged, name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    server = ServedModel(logged[name], folder, {"PODWALL_LEDGER": str(folder / "ledger.db")})
    server.folder = folder
    return server


@pytest.fixture(scope="module")
def ratio(logged, tmp_path_factory):
    with serve(logged, "ratio", tmp_path_factory) as server:
        yield server


@pytest.fixture(scope="module")
def shop(logged, tmp_path_factory):
    with serve(logged, "model", tmp_path_factory) as server:
        yield server


def ratios(server, **options):
    @serving_stage(server.invocations, returns=list[float], **options)
    def score(rows: list[dict[str, float]]) -> list[dict[str, float]]:
        return rows

    return score


@pytest.mark.parametrize("format", ["dataframe_records", "dataframe_split", "instances", "inputs"])
async def test_a_served_model_answers_in_each_format(ratio, format):
    rows = [{"debt": 1, "income": 4}, {"income": 2, "debt": 3}]
    assert (await run(ratios(ratio, format=format), rows)).output == [0.25, 1.5]


async def test_a_model_that_raises_is_retried_although_it_answers_400(ratio):
    (ratio.folder / "calls").write_text("")
    failed = await run(ratios(ratio, retry=Retry(3, delay=0)), [{"debt": 1, "income": 0}])
    assert "failed in its model: ZeroDivisionError" in failed.error.message
    assert (ratio.folder / "calls").read_text() == "xxx"


async def test_a_row_that_the_signature_refuses_is_not_retried(ratio):
    failed = await run(ratios(ratio, retry=Retry(3, delay=3600)), [{"debt": 1}])
    assert "missing inputs ['income']" in failed.error.message


def gateway(server, name, upstream):
    def create(what, **body):
        reply = httpx.post(
            f"{server.url}/api/3.0/mlflow/gateway/{what}/create", json=body, timeout=120
        )
        assert reply.is_success, reply.text
        return next(iter(reply.json().values()))

    secret = create(
        "secrets",
        secret_name=name,
        secret_value={"api_key": "unused"},
        provider="openai",
        auth_config={"api_base": f"{upstream}/v1"},
    )
    model = create(
        "model-definitions",
        name=name,
        secret_id=secret["secret_id"],
        provider="openai",
        model_name="m",
    )
    link = {"model_definition_id": model["model_definition_id"], "linkage_type": "PRIMARY"}
    create("endpoints", name=name, model_configs=[link], usage_tracking=False)
    return f"{server.url}/gateway/{name}/mlflow/invocations"


class Verdict(BaseModel):
    kind: Literal["flaky", "real"]


def judge(url, returns, **options):
    @chat_stage(url, returns=returns, max_tokens=100, params={"temperature": 0}, **options)
    def classify(log: str) -> str:
        return f"Is this test failure flaky or real? {log}"

    return classify


async def test_a_real_model_answers_through_the_gateway(mlflow_server, tmp_path):
    port = free_port()
    upstream = f"http://127.0.0.1:{port}"
    command = [program("llama-server"), "-m", chat_model(), "--host", "127.0.0.1", "--port", port]
    with Server(
        [*command, "-t", 1, "-c", 1024, "--offline"],
        port=port,
        log=tmp_path / "llama.log",
        ready=lambda: httpx.get(f"{upstream}/health", timeout=60).is_success,
    ):
        step = judge(gateway(mlflow_server, "small", upstream), Verdict)
        done = await run(step, "A timeout.", tmp_path / "ledger.db")
    assert isinstance(done.output, Verdict), done.error
    events = Shell(tmp_path)("show", done.id, "--json", "--ledger", "ledger.db").json["events"]
    reserved, paid = (event["tokens"] for event in events if "tokens" in event)
    assert 10 < paid < reserved


async def test_both_forms_of_429_are_retried_through_the_gateway(mlflow_server):
    message = {"role": "assistant", "content": "flaky"}
    good = {"id": "1", "object": "chat.completion", "created": 1, "model": "m"}
    good["choices"] = [{"index": 0, "message": message, "finish_reason": "stop"}]
    good["usage"] = {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 6}
    # Of this form the gateway passes on only the message, and of the headers none.
    limited = {"type": "rate_limit_exceeded", "retry_after": 2, "message": "Try again in 2s."}
    with Scripted(
        (429, {"error": limited}),
        (429, {"error_code": "REQUEST_LIMIT_EXCEEDED"}),
        (200, good),
    ) as upstream:
        url = gateway(mlflow_server, "busy", upstream.url)
        done = await run(judge(url, str, retry=Retry(3, delay=0)), "A timeout.")
    assert done.output == "flaky", done.error
    first, second, _ = upstream.requests
    assert second.at - first.at >= 2


def post(server, body, status=200):
    reply = httpx.post(server.invocations, json=body, timeout=120)
    assert reply.status_code == status, reply.text
    return reply.json()


def sell(shop, *rows):
    """Sends the rows again until none is running, as a caller would."""

    def settled():
        outcomes = post(shop, {"inputs": rows})["predictions"]
        return all(outcome["status"] != "running" for outcome in outcomes) and outcomes

    return until(settled)


def charges(shop, run_id):
    file = shop.folder / "charges"
    return file.read_text().split().count(run_id) if file.exists() else 0


def test_a_served_pipeline_runs_each_id_once_and_names_a_failed_stage(shop):
    rows = {"id": "a", "input": {"amount": 2}}, {"id": "b", "input": {"amount": -1}}
    good, bad = sell(shop, *rows)
    assert good == {"id": "a", "status": "completed", "output": {"total": 6}, "error": None}
    assert (bad["status"], bad["error"]["stage"]) == ("failed", "charge")
    assert sell(shop, *rows) == [good, bad]
    assert charges(shop, "a") == 1


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"input": {"amount": "many"}}, "Input 2 is no valid Order: field 'amount'"),
        ({"id": "never", "input": {"amount": 2}}, "different inputs"),
        ({"id": "", "input": {"amount": 2}}, "printable"),
        ({"run_id": "c", "input": {"amount": 2}}, "run_id"),
    ],
)
def test_one_bad_row_refuses_the_request_before_anything_runs(shop, row, words):
    rows = [{"id": "never", "input": {"amount": 1}}, row]
    assert words in post(shop, {"inputs": rows}, 400)["message"].partition("Error: ")[2]
    assert charges(shop, "never") == 0


@pytest.mark.parametrize("options", [{}, {"format": "inputs"}])
async def test_a_stage_can_call_a_served_pipeline(shop, options):
    @serving_stage(shop.invocations, returns=list[dict[str, Any]], **options)
    def order(amount: int) -> list[dict[str, Any]]:
        return [{"input": {"amount": amount}}]

    [outcome] = (await run(order, 5)).output
    assert until(lambda: charges(shop, outcome["id"])) == 1


def test_a_killed_server_takes_up_its_runs_and_repeats_no_stage(shop):
    row = {"id": "slow", "input": {"amount": 1, "gate": "open"}}
    assert post(shop, {"inputs": [row]})["predictions"][0]["status"] == "running"
    show = ("show", "slow", "--json", "--ledger", "ledger.db")
    until(lambda: len(Shell(shop.folder)(*show).json["versions"]) == 2)
    shop.kill()
    Path(shop.folder, "open").touch()
    shop.start()
    sell(shop, {"id": "other", "input": {"amount": 1}})
    until(lambda: Shell(shop.folder)(*show).json["status"] == "completed")
    assert charges(shop, "slow") == 1


def test_a_process_that_has_used_a_model_closes_its_runtime_and_exits_quietly(tmp_path):
    shell = Shell(tmp_path)
    shell.write("shop.py", FILES["shop.py"])
    script = (
        "from podwall.integrations.mlflow import PipelineModel; from shop import echo; "
        "print(PipelineModel(echo).predict([{'input': 'a'}])[0]['output'])"
    )
    env = shell.env | OFFLINE | {"PODWALL_LEDGER": "ledger.db"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "A\n")
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "ledger.db-wal").exists(), "SQLite removes it with the last connection"


def test_an_agent_is_served_and_logging_it_ran_nothing(logged, tmp_path_factory):
    assert not {"shouted", "charges", ".podwall"} & set(os.listdir(logged["folder"]))
    with serve(logged, "agent", tmp_path_factory) as agent:
        parts = [{"type": "input_text", "text": "42"}]
        by_message = post(agent, {"input": [{"role": "user", "content": parts}]})
        by_field = post(agent, {"input": [], "custom_inputs": {"input": "Hello!", "id": "x"}})
        refused = post(agent, {"input": [], "custom_inputs": {"input": [1]}}, 400)
    assert by_message["output"][0]["content"][0]["text"] == "42"
    assert by_field["custom_outputs"].items() >= {"id": "x", "output": "HELLO!"}.items()
    assert "no valid str" in refused["message"]
