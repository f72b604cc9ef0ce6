"""Serving stages under faults. test_mlflow.py has them against the real servers."""

import threading
import time
from base64 import b64encode
from datetime import date
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel, Field

from podwall import DefinitionError, Rate, Retry, Runtime, stage
from podwall.integrations.serving import chat_stage, serving_stage
from tests.integrations.calls import no_real_accounts, pipeline_of, run  # noqa: F401
from tests.integrations.scripted import Scripted

GOOD = (200, {"predictions": [0.25]})
QUICK = Retry(3, delay=0)
TOKEN = "test-token-0123456789"


class Row(BaseModel):
    income: float = Field(alias="yearly income")


def scorer(endpoint, returns=float, **options):
    @serving_stage(endpoint, returns=returns, **options)
    def score(income: int) -> Row:
        return Row(**{"yearly income": income})

    return score


def talker(endpoint, returns=str, **options):
    @chat_stage(endpoint, returns=returns, **options)
    async def reply(text: str) -> str:
        return text

    return reply


def said(content, usage=None, finish="stop"):
    choice = {"message": {"content": content}, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": usage and {"total_tokens": usage}}


@pytest.mark.parametrize("key", ["predictions", "outputs"])
async def test_a_name_is_an_endpoint_of_the_workspace(monkeypatch, key):
    with Scripted((200, {key: [0.25]})) as server:
        monkeypatch.setenv("DATABRICKS_HOST", f"{server.url}/?o=123")
        monkeypatch.setenv("DATABRICKS_TOKEN", f"{TOKEN}\n")
        assert (await run(scorer("credit-model", params={"k": 1}), 7)).output == 0.25
    [request] = server.requests
    assert request.path == "/serving-endpoints/credit-model/invocations"
    assert request.headers["authorization"] == f"Bearer {TOKEN}"
    assert request.json == {"dataframe_records": [{"yearly income": 7}], "params": {"k": 1}}


class Quote(BaseModel, strict=True):
    price: Decimal = Field(alias="net price", max_digits=22)
    risk: float
    day: date
    more: Any


@pytest.mark.parametrize("is_chat", [False, True])
async def test_a_decimal_keeps_its_digits_and_other_numbers_stay_floats(is_chat):
    def answer(price):
        text = f'{{"net price": {price}, "risk": 0.1, "day": "2025-03-01", "more": [0.50, "é"]}}'
        return said(text) if is_chat else (200, f'{{"predictions": [{text}]}}'.encode())

    with Scripted(answer("12345678901234567.8910"), answer("1." + "1" * 22)) as server:
        step, given = (talker, "How much?") if is_chat else (scorer, 7)
        quote, too_long = [await run(step(server.url, returns=Quote), given) for _ in range(2)]
    assert str(quote.output.price) == "12345678901234567.8910"
    assert (quote.output.risk, quote.output.more) == (0.1, [0.5, "é"])
    assert too_long.error.kind == "contract" and "22 digits" in too_long.error.message


async def test_a_name_without_a_workspace_says_what_to_set():
    assert "set DATABRICKS_HOST" in (await run(scorer("credit-model"), 7)).error.message


@pytest.mark.parametrize(
    "throttle",
    [
        (429, {"error": {"type": "rate_limit_exceeded", "retry_after": 0.4}}),
        (429, {"error_code": "REQUEST_LIMIT_EXCEEDED"}, {"Retry-After": "0.4"}),
        (503, b"scaling up from zero", {"Retry-After": "0.4"}),
    ],
)
async def test_no_retry_comes_before_the_delay_asked_for(throttle):
    with Scripted(throttle, GOOD) as server:
        assert (await run(scorer(server.url, retry=QUICK), 7)).output == 0.25
    first, second = server.requests
    assert second.at - first.at >= 0.4
    assert first.headers["idempotency-key"] == second.headers["idempotency-key"] is not None
    assert first.port == second.port, "the connection is kept"


@pytest.mark.parametrize(
    ("answer", "calls", "kind", "words"),
    [
        ((429, {"error_code": "REQUEST_LIMIT_EXCEEDED"}), 3, "exception", "REQUEST_LIMIT_EXCEEDED"),
        ((502, b"<html>\n Bad gateway"), 3, "exception", "502: <html> Bad gateway"),
        ((404, {"error_code": "GONE", "message": "no such"}), 1, "exception", "GONE: no such"),
        ((302, b"", {"Location": "/login"}), 1, "exception", "302"),
        ((200, b"<html>Sign in"), 3, "exception", "no JSON: <html>Sign in"),
        ((200, {"result": 1}), 3, "exception", "neither predictions nor outputs"),
        ((200, {"predictions": [1, 2]}), 3, "exception", "one prediction for each"),
        ((200, {"predictions": ["high"]}), 3, "contract", "no valid float"),
        ((200, b'{"predictions": [NaN]}'), 3, "contract", "nan"),
        ((200, b" " * (17 << 20)), 3, "exception", "16 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_only_what_may_pass_is_retried(answer, calls, kind, words):
    with Scripted(answer) as server:
        error = (await run(scorer(server.url, retry=QUICK), 7)).error
    assert (len(server.requests), error.stage, error.kind) == (calls, "score", kind)
    assert words.lower() in error.message.lower()


async def test_a_silent_endpoint_times_out():
    released = threading.Event()
    with Scripted(lambda _: released.wait() and GOOD) as server:
        error = (await run(scorer(server.url, timeout=0.3), 7)).error
        released.set()
    assert error.kind == "timeout"


async def test_stages_share_the_breaker_of_their_endpoint_only():
    with Scripted((500, b"down")) as down, Scripted(GOOD) as up:
        async with Runtime(":memory:") as runtime:
            kinds = [
                (await runtime.run(pipeline_of(scorer(down.url, name=f"s{n}")), 7)).error.kind
                for n in range(6)
            ]
            assert (await runtime.run(pipeline_of(scorer(up.url)), 7)).output == 0.25
    assert kinds == ["exception"] * 5 + ["breaker_open"]
    assert len(down.requests) == 5


async def test_a_rate_spaces_the_calls():
    with Scripted(GOOD) as server:
        paced = pipeline_of(scorer(server.url, rate=Rate("model", per_second=5)))
        async with Runtime(":memory:") as runtime:
            before = time.time()
            for _ in range(4):
                await runtime.run(paced, 7)
    assert server.requests[-1].at - before >= 0.6


@pytest.mark.parametrize("status", [401, 500])
async def test_a_token_that_the_server_repeats_never_reaches_the_ledger(
    monkeypatch, tmp_path, status
):
    monkeypatch.setenv("MODEL_TOKEN", TOKEN)
    with Scripted(lambda r: (status, {"detail": f"bad {r.headers['authorization']}"})) as server:
        step = scorer(server.url, token_env="MODEL_TOKEN")
        error = (await run(step, 7, tmp_path / "ledger.db")).error
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("ledger.db*") if file.is_file())
    assert "bad Bearer ***" in error.message
    assert b"bad Bearer ***" in stored and TOKEN.encode() not in stored


async def test_each_credential_goes_only_to_its_own_host(monkeypatch):
    with Scripted(GOOD) as databricks, Scripted(GOOD) as mlflow, Scripted(GOOD) as other:
        monkeypatch.setenv("DATABRICKS_HOST", databricks.url)
        monkeypatch.setenv("DATABRICKS_TOKEN", TOKEN)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow.url)
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "user")
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "pass")
        for server in (databricks, mlflow, other):
            await run(scorer(f"{server.url}/invocations"), 7)
    sent = [server.requests[0].headers["authorization"] for server in (databricks, mlflow, other)]
    assert sent == [f"Bearer {TOKEN}", f"Basic {b64encode(b'user:pass').decode()}", None]


@pytest.mark.parametrize(("lifetime", "sign_ins"), [(3600, 1), (30, 2)])
async def test_a_service_principal_signs_in_until_its_token_nearly_expires(
    monkeypatch, lifetime, sign_ins
):
    issued = (200, {"access_token": TOKEN, "expires_in": lifetime})
    with Scripted(lambda r: issued if r.path == "/oidc/v1/token" else GOOD) as server:
        monkeypatch.setenv("DATABRICKS_HOST", server.url)
        monkeypatch.setenv("DATABRICKS_CLIENT_ID", f"client-{lifetime}")
        monkeypatch.setenv("DATABRICKS_CLIENT_SECRET", "secret")
        for _ in range(2):
            assert (await run(scorer("model"), 7)).output == 0.25
    assert len(server.requests) == 2 + sign_ins
    assert server.requests[0].body == b"grant_type=client_credentials&scope=all-apis"
    assert server.requests[-1].headers["authorization"] == f"Bearer {TOKEN}"


@pytest.mark.parametrize("endpoint", ["", "a/b", "ftp://host", "https://me:hunter2@host", None])
def test_a_bad_endpoint_is_refused_without_being_quoted(endpoint):
    with pytest.raises(DefinitionError, match="An endpoint is") as refusal:
        scorer(endpoint)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("make", "options"),
    [(scorer, {"format": "csv"}), (scorer, {"retries": 3}), (talker, {"params": {"n": 2}})],
)
def test_a_bad_option_is_refused(make, options):
    with pytest.raises(DefinitionError):
        make("model", **options)


async def test_a_chat_is_clamped_to_the_budget_and_a_429_costs_nothing():
    with Scripted((429, {}), said("Yes.", usage=20)) as server:
        assert (await run(talker(server.url, retry=QUICK), "Well?", tokens=500)).output == "Yes."
        first, second = (request.json["max_tokens"] for request in server.requests)
        assert 0 < first == second < 400
        assert (await run(talker(server.url), "x" * 500, tokens=500)).error.kind == "limit"
    assert len(server.requests) == 2


@pytest.mark.parametrize(("usage", "calls"), [(20, 3), (None, 1)])
async def test_a_reply_costs_its_usage_or_else_its_whole_reservation(usage, calls):
    with Scripted(said("Because", usage, finish="length")) as server:
        error = (await run(talker(server.url, retry=QUICK), "Why?", tokens=500)).error
    assert len(server.requests) == calls
    assert "cut off" in error.message if usage else error.kind == "limit"


async def test_a_chat_gives_a_typed_result_and_leaves_out_reasoning():
    parts = [{"type": "reasoning", "summary": []}, {"type": "text", "text": '{"yearly income": 3}'}]
    with Scripted(said(parts)) as server:
        assert (await run(talker(server.url, returns=Row), "Read it.")).output.income == 3
    wanted = server.requests[0].json["response_format"]["json_schema"]["schema"]
    assert wanted == Row.model_json_schema()


@pytest.mark.parametrize(("status", "ends"), [(403, "failed"), (400, "stuck"), (303, "stuck")])
async def test_an_irreversible_call_is_not_done_only_if_it_was_turned_away(status, ends):
    with Scripted((status, {})) as server:
        assert (await run(scorer(server.url, irreversible=True), 7)).status == ends


async def test_an_irreversible_call_with_a_bad_request_is_not_done():
    @serving_stage("model", returns=float, irreversible=True)
    def score(income: int) -> Row:
        return "no row"

    failed = await run(score, 7)
    assert failed.status == "failed" and "no valid Row" in failed.error.message


async def test_a_refusal_inside_another_irreversible_stage_leaves_it_in_doubt():
    with Scripted((403, {})) as server:

        @stage(irreversible=True)
        async def pay(income: int) -> float:
            return await scorer(server.url).fn(income)

        assert (await run(pay, 7)).error.kind == "in_doubt"


def test_a_token_given_for_its_variable_is_refused_without_being_quoted():
    with pytest.raises(DefinitionError, match="token_env= takes the name") as refusal:
        scorer("model", token_env="dapi0123abcd")
    assert "dapi" not in str(refusal.value)


async def test_a_token_is_masked_as_json_escapes_it(monkeypatch):
    monkeypatch.setenv("MODEL_TOKEN", "abc/def")
    with Scripted((401, rb'{"detail": "bad abc\/def"}')) as server:
        assert (
            "bad ***" in (await run(scorer(server.url, token_env="MODEL_TOKEN"), 7)).error.message
        )


async def test_a_sign_in_s_answer_is_never_quoted(monkeypatch):
    with Scripted((200, f"access_token={TOKEN}".encode())) as server:
        monkeypatch.setenv("DATABRICKS_HOST", server.url)
        monkeypatch.setenv("DATABRICKS_CLIENT_ID", "client")
        monkeypatch.setenv("DATABRICKS_CLIENT_SECRET", "secret")
        message = (await run(scorer("model"), 7)).error.message
    assert "no access token" in message and TOKEN not in message
