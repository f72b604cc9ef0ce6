"""One rule for a provider's reply and one for its cost, whichever way the model is called."""

import asyncio
import copy
import json
import os
from decimal import Decimal
from typing import Annotated, Literal
from unittest.mock import patch

import jsonschema
import pytest
from pydantic import BaseModel, Field
from pydantic_ai import Agent
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.models.wrapper import WrapperModel

from podwall import (
    Breaker,
    Rate,
    Retry,
    RetryAfter,
    Usage,
    agent_loop,
    agent_member,
    agent_stage,
    stage,
    tool,
)
from podwall.integrations.serving import chat_stage
from podwall.ledger import breakers
from podwall.testing import Sandbox
from podwall.work.results import events_after
from tests.conformance.site import until
from tests.integrations.calls import no_real_accounts, pipeline_of  # noqa: F401
from tests.models.asking import about, asking, reserved
from tests.models.cloud import Answer, Error
from tests.models.doors import Door, agents_model, around, through
from tests.models.provider import Raw
from tests.pods import triage

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated")

AGENTS = ("stage", "loop")
FAR = {"tokens": 1_000_000, "dollars": 100}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


def waits(site, run_id):
    """The seconds from each failed attempt until the next may start."""
    entries = site.history(run_id).entries
    return [e.event.until - e.at for e in entries if e.event.kind == "retry_scheduled"]


def standing(site, run_id):
    """The text that a client shows, if it keeps only the last take of each stream."""
    events, _ = site.read(lambda tx: events_after(tx, run_id, -1))
    pieces = [event.data for event in events if event.kind == "progress"]
    last = {piece["stream"]: piece["take"] for piece in pieces}
    return "".join(p.get("text", "") for p in pieces if p["take"] == last[p["stream"]])


@through()
@pytest.mark.parametrize("headers", [{"Retry-After": 2}, {}], ids=["with a delay", "without"])
async def test_throttling_is_no_outage(site, runtime, serve, door, headers):
    cloud = serve(*[Error("throttled", headers=headers)] * 8, Answer())
    own = {} if headers else {"breaker": Breaker("mine")}
    ask = door.pipeline(cloud, **FAR, retry=Retry(6, delay=100), **own)
    ids = [(await runtime.start(ask, "owls")).id for _ in range(8)]
    await until(lambda: len(cloud.requests) == 8 and all(waits(site, id) for id in ids))
    site.clock.skip(130)
    runs = [await runtime.wait(id, ended=True) for id in ids]
    assert [run.output for run in runs] == ["Owls hunt."] * 8
    assert sum(run.usage.dollars for run in runs) == cloud.bill[1]
    assert {circuit.generation for circuit in site.read(breakers.circuits).values()} <= {0}


@through()
async def test_a_providers_delay_is_a_floor_under_the_backoff(site, runtime, serve, door):
    soon = Error("throttled", "Rate limit reached. Please try again in 20ms.")
    cloud = serve(soon, Error("throttled", headers={"Retry-After": 600}))
    await runtime.start(door.pipeline(cloud, retry=Retry(4, delay=50)), "owls", id="r")
    await until(lambda: waits(site, "r"))
    site.clock.skip(63)
    await until(lambda: waits(site, "r")[1:])
    first, second = waits(site, "r")
    assert 50 <= first <= 62.5 and second == pytest.approx(600)
    await runtime.cancel("r")


async def test_a_members_backoff_has_that_floor_too(site, runtime, serve):
    cloud = serve(Error("throttled", "Please try again in 20ms."))
    agent = Agent(agents_model("chat", cloud.url))
    member = agent_member(agent, name="a", prompt=lambda case: "Well?", retry=Retry(4, delay=50))
    await runtime.start(triage.pipeline_of(triage.pod_of(member)), triage.CASE, id="r")
    await until(lambda: site.events("r", "turn_failed"))
    [failed] = (entry for entry in site.history("r").entries if entry.event.kind == "turn_failed")
    assert failed.event.retry_at - failed.at >= 50
    await runtime.cancel("r")
    await runtime.wait("r", ended=True)


async def test_a_stages_own_delay_still_replaces_the_backoff(site, runtime):
    @stage(retry=Retry(2, delay=50))
    async def hurried(topic: str) -> str:
        raise RetryAfter(0.02)

    run = await runtime.run(around(hurried), "owls")
    assert waits(site, run.id) == [pytest.approx(0.02, abs=1e-3)]


@through(*AGENTS)
@streamed_or_not
async def test_long_reasoning_succeeds_under_a_distant_cap(site, runtime, serve, door, stream):
    cloud = serve(Answer(reasoning=6000))
    run = await runtime.run(door.pipeline(cloud, **FAR, stream=stream), "owls")
    assert (run.output, run.usage) == ("Owls hunt.", Usage(*cloud.bill))
    limits = [64_000] if door.protocol == "anthropic" else [4096, 8192]
    assert [request.limit for request in cloud.requests] == limits


@through("graph", protocols=["chat", "responses", "google"])  # Anthropic's always has a limit
async def test_a_graphs_model_reserves_the_limit_that_langchain_knows(runtime, serve, door):
    cloud = serve(Answer(reasoning=6000))
    run = await runtime.run(door.pipeline(cloud, **FAR), "owls")
    assert (run.output, run.usage) == ("Owls hunt.", Usage(*cloud.bill))
    short = await runtime.run(door.pipeline(cloud, tokens=10_000), "owls")
    assert (short.error.kind, len(cloud.requests)) == ("limit", 1)


@through(*AGENTS, protocols=["anthropic"])
@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "claude-3-7-sonnet-latest"])
@pytest.mark.parametrize(
    ("settings", "budget"),
    [
        ({"anthropic_thinking": {"type": "enabled", "budget_tokens": 5000}}, 5000),
        ({"thinking": "high"}, 16_384),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_thinking_is_never_cut_down(runtime, serve, door, model, settings, budget):
    cloud = serve(Answer(reasoning=budget))
    for cap in (None, 1_000_000, budget + 1000):
        run = await runtime.run(door.pipeline(cloud, cap, model=model, settings=settings), "owls")
        assert run.output == "Owls hunt."
    assert [r.body["thinking"]["budget_tokens"] for r in cloud.requests] == [budget] * 3
    run = await runtime.run(door.pipeline(cloud, budget, model=model, settings=settings), "owls")
    assert (run.error.kind, len(cloud.requests), cloud.refused) == ("limit", 3, [])
    assert f"thinking alone may take {budget:,} tokens" in run.error.message


@through(*AGENTS, "chat")
@pytest.mark.parametrize("cap", [{"tokens": 900}, {"dollars": "0.002"}], ids=str)
async def test_a_budget_that_is_really_short_says_so(runtime, serve, door, cap):
    cloud = serve(Answer(reasoning=6000))
    run = await runtime.run(door.pipeline(cloud, **cap, retry=Retry(3, delay=0)), "owls")
    assert (run.error.kind, len(cloud.requests)) == ("limit", 1)
    assert "cut off at" in run.error.message and "left" in run.error.message
    assert cloud.bill[0] <= cap.get("tokens", 6000) and cloud.bill[1] <= Decimal(
        cap.get("dollars", 1)
    )


@through(*AGENTS, protocols=["chat"])
async def test_a_reply_that_is_asked_for_again_is_withdrawn(site, runtime, serve, door):
    cloud = serve(Answer("Let me look. ", tool="look"), Answer(tokens=9000))

    def look() -> str:
        return "An owl."

    run = await runtime.run(door.pipeline(cloud, **FAR, stream=True, tools=[look]), "owls")
    assert [request.limit for request in cloud.requests] == [4096, 4096, 8192, 16_384]
    assert (run.output, standing(site, run.id)) == ("Owls hunt.", "Let me look. Owls hunt.")
    assert cloud.requests[1].body["messages"] == cloud.requests[3].body["messages"]


async def test_a_raised_limit_that_the_model_refuses_is_explained(runtime, serve):
    cloud = serve(Answer(tokens=5000), Raw(400, {"error": {"message": "max_tokens is too large"}}))
    run = await runtime.run(Door("stage", "chat").pipeline(cloud, **FAR), "owls")
    assert "too large" in run.error.message and "cut off at 4,096" in run.error.message


@through(*AGENTS, "chat", protocols=["chat"])
@pytest.mark.parametrize("like", ["ollama", "databricks", "openai"])
async def test_the_limit_goes_in_a_form_that_the_server_obeys(runtime, serve, door, like):
    cloud = serve(Answer(tokens=30_000), like=like)
    for _ in range(2):
        run = await runtime.run(door.pipeline(cloud, 1000, model="local"), "owls")
        assert run.error.kind == "limit"
        assert run.usage.tokens == cloud.requests[-1].tokens <= 1000
    assert len(cloud.refused) <= 1  # the worker remembers what the server takes


@through("stage", protocols=["chat"])
@pytest.mark.parametrize("like", ["databricks", "openai"])
async def test_a_stream_is_sent_again_with_the_field_that_is_taken(runtime, serve, door, like):
    cloud = serve(like=like)
    run = await runtime.run(door.pipeline(cloud, 1000, model="local", stream=True), "owls")
    assert (run.output, run.usage.tokens, len(cloud.refused)) == ("Owls hunt.", cloud.bill[0], 1)


@through()
async def test_a_reply_past_its_reservation_pages_the_owner(runtime, serve, door):
    cloud = serve(Answer(prompt=30_000))
    settings = {"max_tokens": 100}
    await runtime.run(door.pipeline(cloud, settings=settings), "owls")
    assert await runtime.inbox() == []  # nothing was promised
    run = await runtime.run(door.pipeline(cloud, 2000, settings=settings), "owls")
    [page] = await runtime.inbox("desk")
    assert (page.run, run.usage.tokens) == (run.id, 30_005)
    assert "used 30,005 tokens, and had reserved" in page.text


@through("graph", protocols=["chat"])
async def test_a_graph_can_give_a_local_server_its_limit(runtime, serve, door):
    cloud = serve(Answer(tokens=30_000), like="ollama")
    settings = {"extra_body": {"max_tokens": 500}}
    run = await runtime.run(door.pipeline(cloud, 2000, model="local", settings=settings), "owls")
    assert run.usage.tokens == cloud.bill[0] <= 2000


@through()
@streamed_or_not
async def test_half_an_answer_before_a_refusal_is_no_result(site, runtime, serve, door, stream):
    cloud = serve(Answer("Take the", finish="refusal"))
    options = {"graph": {"way": "astream" if stream else "invoke"}, "chat": {}}
    options = options.get(door.kind, {"stream": stream})
    run = await runtime.run(door.pipeline(cloud, retry=Retry(3, delay=0), **options), "owls")
    assert (run.status, len(cloud.requests)) == ("failed", 1)
    assert "refused" in run.error.message
    assert site.events(run.id, "attempt_failed")[0].trouble == "refused"


@through("graph")
async def test_a_graphs_reply_at_its_own_limit_stands(runtime, serve, door):
    cloud = serve(Answer(tokens=500))
    run = await runtime.run(door.pipeline(cloud, **FAR, settings={"max_tokens": 100}), "owls")
    assert (run.output, run.usage) == ("Owls", Usage(*cloud.bill))


class Place(BaseModel):
    code: Annotated[str, Field(pattern="^[A-Z]+$")]
    pattern: tuple[int, int]


class Bird(BaseModel):
    home: Place | None
    kind: Literal["owl", "hawk"] | None = None
    ring: int | str
    young: list["Bird"] = []


BIRD = '{"home": {"code": "SE", "pattern": [1, 2]}, "kind": null, "ring": "x", "young": []}'


@pytest.mark.parametrize("like", ["openai", "databricks"])
@pytest.mark.parametrize(
    ("returns", "text", "value"),
    [
        (Bird, BIRD, Bird.model_validate_json(BIRD)),
        (list[Bird], f'{{"result": [{BIRD}]}}', [Bird.model_validate_json(BIRD)]),
        (Bird | None, '{"result": null}', None),
        (dict[str, int], '{"result": 1}', {"result": 1}),
        (Decimal, '{"result": 12345678901234567.8910}', Decimal("12345678901234567.8910")),
    ],
    ids=["object", "list", "optional", "dict", "decimal"],
)
async def test_a_chat_sends_a_schema_that_is_taken(runtime, serve, like, returns, text, value):
    cloud = serve(Answer(text), like=like)
    params = {"model": "gpt-5.4"} if like == "openai" else {}
    step = chat_stage(f"{cloud.url}/v1/chat/completions", returns=returns, params=params)(about)
    run = await runtime.run(pipeline_of(step), "owls")
    assert (run.status, run.output, cloud.refused) == ("completed", value, [])
    schema = cloud.requests[0].body["response_format"]["json_schema"]["schema"]
    jsonschema.validate(json.loads(text), schema)
    if returns is Bird:
        assert "^[A-Z]+$" in str(schema)
        assert not jsonschema.Draft202012Validator(schema).is_valid(
            {"home": {"code": 1}, "ring": 1}
        )


@through(*AGENTS, protocols=["responses"])
async def test_the_polls_of_a_background_job_are_free(site, runtime, serve, door):
    cloud = serve(Answer(polls=5))
    settings = {"openai_background": True}
    options = {"at_most": 1} if door.kind == "loop" else {}
    with quick_polls():
        run = await runtime.run(door.pipeline(cloud, 5000, settings=settings, **options), "owls")
    assert (run.output, run.usage, cloud.polls) == ("Owls hunt.", Usage(*cloud.bill), 5)
    assert len(reserved(site, run)) == 1


@through("stage", protocols=["responses"])
async def test_a_background_job_is_cancelled_with_its_run(site, runtime, serve, door):
    cloud = serve(Answer(polls=10**6))
    with quick_polls():
        await runtime.start(door.pipeline(cloud, settings={"openai_background": True}), "", id="r")
        await until(lambda: cloud.polls)
        await runtime.cancel("r")
        run = await runtime.wait("r", ended=True)
    assert (cloud.cancelled, [run.usage.tokens]) == (["id_1"], reserved(site, run))


def quick_polls():
    return patch.object(OpenAIResponsesModel, "continuation_delay", return_value=0.01)


@through()
async def test_an_overloaded_provider_is_named_and_costs_nothing(runtime, serve, door):
    cloud = serve(Error("overloaded", "The model is overloaded."))
    options = {"retry": Retry(5, delay=0), "settings": {"max_tokens": 1000}}
    run = await runtime.run(door.pipeline(cloud, 2000, **options), "owls")
    assert (run.error.kind, len(cloud.requests), run.usage) == ("exception", 5, Usage(0, 0))
    assert "overloaded" in run.error.message.lower()


@through()
async def test_a_budget_that_went_to_failures_names_them(runtime, serve, door):
    options = {"retry": Retry(5, delay=0), "settings": {"max_tokens": 1000}}
    run = await runtime.run(door.pipeline(serve(Raw(500)), 2000, **options), "owls")
    assert run.error.kind == "limit" and "the provider's HTTP 500" in run.error.message


@through()
async def test_a_spent_quota_is_not_retried(site, runtime, serve, door):
    cloud = serve(Error("quota"))
    run = await runtime.run(door.pipeline(cloud, retry=Retry(3, delay=0)), "owls")
    assert (run.status, len(cloud.requests), run.usage.tokens) == ("failed", 1, 0)
    assert site.events(run.id, "attempt_failed")[0].trouble == "quota_spent"


def __getattr__(name):
    """The pipeline of a worker that is to be killed, whose door is in its environment."""
    if name != "STREAMING":
        raise AttributeError(name)
    kind, protocol, url = os.environ["DOOR"].split()
    return around(Door(kind, protocol).step(url, stream=True))


@pytest.mark.servers
@pytest.mark.parametrize("door", ["stage chat", "loop anthropic", "stage google"])
async def test_a_client_can_drop_what_a_killed_worker_streamed(site, serve, monkeypatch, door):
    cloud = serve(Answer(stalls=True), Answer())
    monkeypatch.setenv("DOOR", f"{door} {cloud.url}")
    monkeypatch.setitem(globals(), "STREAMING", ask := __getattr__("STREAMING"))
    worker = site.spawn(ask, start={"r": "owls"})
    await until(lambda: cloud.requests and standing(site, "r") == "Owls")
    worker.kill()
    async with site.runtime(ask) as runtime:
        assert (await runtime.wait("r", ended=True)).output == "Owls hunt."
        pieces = [event.data async for event in runtime.events("r") if event.kind == "progress"]
    assert "".join(piece["text"] for piece in pieces) == "OwlsOwls hunt."
    assert standing(site, "r") == "Owls hunt."


class Counting(WrapperModel):
    requests = 0

    async def request(self, *arguments):
        self.requests += 1
        return await super().request(*arguments)


@through(*AGENTS)
async def test_the_users_objects_are_left_as_they_were(runtime, serve, door):
    cloud = serve(like="ollama")
    model = agents_model(door.protocol, cloud.url, "local", settings={"extra_headers": {"a": "b"}})
    chain = FallbackModel(inner := Counting(model))
    agent = Agent(outer := Counting(chain), model_settings={"max_tokens": 50}, name="answer")
    before = copy.deepcopy((dict(model.profile), model.settings, agent.model_settings))
    await agent.run("owls")
    step = agent_loop(agent, prompt=about, at_most=1) if door.kind == "loop" else None
    run = await runtime.run(around(step or agent_stage(agent, prompt=about), tokens=5000), "owls")
    await agent.run("owls")
    assert run.output == "Owls hunt." and cloud.requests[0].body == cloud.requests[2].body
    assert (model.profile, model.settings, agent.model_settings) == before
    assert (outer.wrapped, chain.models, inner.wrapped) == (chain, [inner], model)
    assert (outer.requests, inner.requests) == (3, 3)  # what the wrappers count still reaches them


@through()
async def test_cached_and_reasoning_tokens_cost_what_the_provider_bills(runtime, serve, door):
    written = 300 * (door.protocol == "anthropic")
    cloud = serve(Answer(cached=200, written=written, reasoning=700))
    run = await runtime.run(door.pipeline(cloud, **FAR), "owls " * 400)
    assert run.usage == Usage(*cloud.bill) and run.usage.dollars > 0
    assert await runtime.inbox() == []


@through(protocols=["anthropic"])
async def test_a_long_prompt_costs_its_tier(runtime, serve, door):
    cloud = serve(Answer(cached=1000))
    run = await runtime.run(door.pipeline(cloud, dollars=20), "owls " * 170_000)
    assert run.usage == Usage(*cloud.bill) and run.usage.tokens > 200_000


@through(protocols=["chat", "responses"])
async def test_a_service_tier_is_reserved_and_billed(site, runtime, serve, door):
    cloud = serve(Answer(tier="priority", tokens=1000, cached=8))
    key = "openai_service_tier" if door.kind in AGENTS else "service_tier"
    settings = {key: "priority", "max_tokens": 1000}
    if door.kind == "chat":
        settings = {"params": {key: "priority", "model": "gpt-5.4"}, "max_tokens": 1000}
    run = await runtime.run(door.pipeline(cloud, dollars=1, model="gpt-5.4", settings=settings), "")
    assert run.usage == Usage(*cloud.bill)
    assert Decimal(site.events(run.id, "tokens_reserved")[0].dollars) > run.usage.dollars


@through(protocols=["chat"])
async def test_a_model_with_no_price_is_not_called_under_a_dollar_cap(site, runtime, serve, door):
    cloud, options = serve(like="ollama"), {"model": "local", "settings": {"max_tokens": 50}}
    refused = await runtime.run(door.pipeline(cloud, dollars=5, **options), "owls")
    assert (refused.error.kind, cloud.requests) == ("limit", [])
    assert "prices={'local': (INPUT, OUTPUT)}" in refused.error.message
    counted = await runtime.run(door.pipeline(cloud, **options), "owls")
    assert counted.usage == Usage(cloud.bill[0], None)
    async with site.runtime(prices={"local": (1, 1)}) as priced:
        run = await priced.run(door.pipeline(cloud, dollars=5, **options), "owls")
    assert run.usage.dollars == Decimal(cloud.requests[-1].tokens) / 10**6


async def test_each_model_of_a_fallback_has_its_own_price(runtime, serve):
    first, second = serve(Answer(finish="refusal")), serve()
    models = agents_model("chat", first.url), agents_model("chat", second.url, "gpt-5.4")
    run = await runtime.run(asking(Agent(FallbackModel(*models))), "owls")
    assert (run.output, run.usage.dollars) == ("Owls hunt.", first.bill[1] + second.bill[1])


@through()
async def test_requests_wait_for_the_tokens_of_their_minute(site, runtime, serve, door):
    cloud = serve(Answer(tokens=600))
    options = {"rate": Rate("provider", tokens_per_minute=2000), "settings": {"max_tokens": 600}}
    ask = door.pipeline(cloud, **options)
    assert [(await runtime.run(ask, "owls")).status for _ in range(2)] == ["completed"] * 2
    third = asyncio.create_task(runtime.run(ask, "owls"))
    await until(lambda: site.tickets())
    site.clock.skip(61)
    assert (await third).output == "Owls hunt."
    assert cloud.requests[2].began - cloud.requests[0].ended > 60


async def test_a_members_requests_draw_on_a_rate(site, runtime, serve):
    cloud, rate = serve(), Rate("provider", tokens_per_minute=100)
    agent = Agent(agents_model("chat", cloud.url))
    member = agent_member(agent, name="a", prompt=lambda case: "Well?", rate=rate)
    run = await runtime.run(triage.pipeline_of(triage.pod_of(member)), triage.CASE)
    assert (run.output.reason, cloud.requests) == ("budget_tokens", [])
    assert "the rate 'provider' allows 100" in site.events(run.id, "turn_failed")[0].message


async def test_a_raised_limit_is_not_paid_for_again_after_a_wait(site, serve):
    cloud = serve(*[Answer(tool="look", reasoning=6000)] * 2, Answer(reasoning=6000))

    @stage
    def look() -> str:
        """Look."""
        return "An owl."

    def ask():
        agent = Agent(agents_model("chat", cloud.url), name="answer")
        loop = agent_loop(agent, prompt=about, at_most=3, tools=[tool(look, ask="desk")])
        return around(loop, tokens=100_000)

    async with site.runtime() as runtime:
        assert (await runtime.run(ask(), "owls", id="r")).status == "waiting"
    async with site.runtime(ask()) as runtime:
        [question] = await runtime.inbox()
        await runtime.answer(question.id, {"approved": True})
        assert (await runtime.wait("r", ended=True)).output == "Owls hunt."
    assert [request.limit for request in cloud.requests] == [4096, 8192, 8192]


async def test_a_reply_may_grow_to_the_largest_limit_that_models_have(runtime, serve):
    cloud = serve(Answer(tokens=100_000))
    run = await runtime.run(Door("stage", "chat").pipeline(cloud, **FAR), "owls")
    assert (run.output, cloud.requests[-1].limit) == ("Owls hunt.", 128_000)


def test_a_scripted_model_passes_a_cap_in_dollars(serve):
    loop = Door("loop", "chat").step(serve().url)
    with Sandbox() as sandbox:
        sandbox.script(loop, "Hoot.")
        run = sandbox.run_sync(around(loop, dollars=1), "owls")
    assert (run.output, run.usage.dollars) == ("Hoot.", 0)
