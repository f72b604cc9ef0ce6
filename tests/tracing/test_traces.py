"""What a run's trace holds, on each engine."""

import json

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from pydantic import BaseModel

from podwall import Breaker, Choreography, Queue, Ref, Retry, ask, context, each, pipeline, stage
from podwall.base.trace_context import trace_id
from tests.conformance.effects import effect, same, total
from tests.conformance.site import until
from tests.conformance.world import world
from tests.pods.triage import CASE, Case, Verdict, pipeline_of, pod_of, position

slow = pytest.mark.servers
a, b = map(effect, "ab")
shaky = effect("shaky", retry=Retry(2, delay=0.01), breaker=Breaker("bureau", failures=2))


@pipeline(owner="desk")
def chain(n: Ref[int]) -> Ref[int]:
    first = a(n)
    return total(first, b(first))


@pipeline
def failing(n: Ref[int]) -> Ref[int]:
    return shaky(a(n))


async def test_a_trace_is_whole_although_a_worker_was_killed(any_site, collector):
    site = any_site
    site.world.set("kill b")
    await site.spawn(chain, start={"r": 0}).killed()
    async with site.runtime(chain) as runtime:
        assert (await runtime.wait("r")).output == 3
    assert collector.tree() == [("chain", ["a", "b", "b", "total"])]
    [root], [last], [lost, again] = map(collector.named, ("chain", "total", "b"))
    assert root.trace == trace_id("r", site.history("r").summary.created, {})
    assert (root["podwall.run"], root["podwall.status"], root.error) == ("r", "completed", None)
    assert (lost.error, again.error, again["podwall.output.version"]) == ("crash", None, 2)
    assert lost["podwall.worker"] != again["podwall.worker"]
    assert last["podwall.input.versions"] == [1, 2]
    assert all(root.start <= span.start <= span.end <= root.end for span in collector.spans)


async def test_retries_a_breaker_and_compensations_show_and_are_counted(any_site, collector):
    any_site.world.set("fail shaky")
    async with any_site.runtime() as runtime:
        await runtime.run(failing, 0)
    below = ["a", "compensate a", "compensate shaky", "shaky", "shaky"]
    assert collector.tree() == [("failing", below)]
    [root], [first, second] = collector.named("failing"), collector.named("shaky")
    assert (root.error, root["podwall.error.stage"]) == ("exception", "shaky")
    assert (first["podwall.attempt"], second["podwall.attempt"], first.events) == (1, 2, [])
    [(name, change)] = second.events
    assert name == "breaker_changed"
    assert (change["podwall.name"], change["podwall.position"]) == ("bureau", "open")
    assert collector.total("podwall.attempts", stage="shaky", outcome="attempt_failed") == 2
    assert collector.total("podwall.attempts", task="compensate") == 2
    assert collector.total("podwall.attempt.duration") == 5
    assert collector.total("podwall.runs", status="failed") == 1
    assert collector.total("podwall.run.duration", pipeline="failing") == 1
    assert collector.total("podwall.breaker.transitions", position="open") == 1


@pipeline(queue=Queue("q", concurrency=1))
def in_line(n: Ref[int]) -> Ref[int]:
    return a(n)


async def test_a_queues_depth_places_and_age_are_gauges(site, collector):
    site.world.set("hold a")
    async with site.runtime(in_line, drain=0) as runtime:
        for n in range(3):
            await runtime.start(in_line, n)
            site.clock.skip(1000)
    depth, active, age = (
        collector.total(f"podwall.queue.{name}", queue="q") for name in ("depth", "active", "age")
    )
    assert (depth, active) == (2, 1)
    assert 2000 <= age < 3000  # that of the second run, since the first has a place


def spender(case, talk):
    with context().budget.reserve(50) as spend:
        world().die_once("died")
        spend.used(7)
    return position(Verdict.FLAKY)


def sure(proposal, case: Case):
    return None


spending = pipeline_of(pod_of(spender, checkpoint=sure))


@slow
async def test_a_turn_that_a_crash_cut_off_shows_what_it_cost(site, collector):
    await site.spawn(spending, start={"r": CASE.model_dump()}).killed()
    async with site.runtime(spending) as runtime:
        await runtime.wait("r")
    turn = ("invoke_agent spender", ["call"])
    assert collector.tree() == [
        ("decide", [("triage", [turn]), ("triage", ["checkpoint sure", turn])])
    ]
    costs = [(call.error, call["podwall.tokens"]) for call in collector.named("call")]
    assert costs == [("cut_off", 50), (None, 7)]


async def test_a_waiting_run_sends_what_it_has_and_later_the_rest(any_site, collector):
    @pipeline
    def asking(n: Ref[int]) -> Ref[int]:
        return b(ask("desk", "How many?", a(n), answer=int))

    async with any_site.runtime() as runtime:
        await runtime.run(asking, 0, id="r")
    assert [span.name for span in collector.spans] == ["a"]
    async with any_site.runtime(asking) as runtime:
        await runtime.answer((await runtime.inbox())[0].id, 5, by="desk-1")
        await runtime.wait("r", ended=True)
    assert collector.tree() == [("asking", ["a", "accept ask", "b"])]
    assert dict(collector.named("asking")[0].events)["answered"]["podwall.actor"] == "desk-1"


class Order(BaseModel):
    units: int


class Invoice(BaseModel):
    units: int


@stage
def bill(order: Order) -> Invoice:
    return Invoice(units=order.units)


@stage
def pack(order: Order) -> None: ...


@stage
def post(invoice: Invoice) -> None: ...


shop = Choreography("shop", owner="desk", stages=[bill, pack, post])


async def test_the_runs_that_an_event_causes_share_one_trace(any_site, collector):
    async with any_site.runtime(shop) as runtime:
        await runtime.publish(Order(units=1))
        await until(lambda: len(collector.spans) == 7)
    billed = ("shop.bill", ["bill", ("shop.post", ["post"])])
    assert collector.tree() == [("publish Order", [billed, ("shop.pack", ["pack"])])]


async def test_a_run_joins_its_callers_trace_and_a_stages_own_spans_join_the_run(
    any_site, collector
):
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("user")

    @stage
    def query(n: int) -> str:
        with tracer.start_as_current_span("SELECT") as own:
            return f"{own.context.trace_id:032x} {own.parent.span_id:016x}"

    @pipeline
    def lookup(n: Ref[int]) -> Ref[str]:
        return query(n)

    async with any_site.runtime() as runtime:
        with tracer.start_as_current_span("request") as request:
            run = await runtime.run(lookup, 0)
            assert trace.get_current_span() is request
    assert collector.tree(f"{request.context.span_id:016x}") == [("lookup", ["query"])]
    [attempt] = collector.named("query")
    assert run.output == f"{request.context.trace_id:032x} {attempt.id}"


@stage
def leak(secret: str) -> str:
    raise ValueError(f"cannot take {secret}")


@pipeline
def private(secrets: Ref[list[str]]) -> Ref[list[str | None]]:
    return each(secrets, leak.or_skip())


async def test_payloads_and_messages_are_sent_only_on_request(site, collector, settings):
    async with site.runtime() as runtime:
        await runtime.run(private, ["hunter2"])
    assert collector.named("leak")[0].error == "exception"
    assert not any(b"hunter2" in body for _, _, body in collector.requests)
    collector.spans.clear()
    settings(INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true")
    async with site.runtime() as runtime:
        await runtime.run(private, ["hunter2", "é" * 20_000])
    [root] = collector.named("private")
    [failed] = [
        span for span in collector.spans if span.attributes.get("podwall.step") == "leak[0]"
    ]
    assert failed.error == "ValueError: cannot take hunter2"
    assert (
        failed["mlflow.spanInputs"] == '"hunter2"' and "in leak" in failed["exception.stacktrace"]
    )
    assert json.loads(root["mlflow.spanOutputs"]) == [None, None]
    assert json.loads(root["mlflow.spanInputs"]).endswith("éé [...]")


@slow
async def test_a_run_with_more_spans_than_the_sdks_queue_holds_loses_none(
    site, collector, settings
):
    @pipeline
    def wide(items: Ref[list[int]]) -> Ref[list[int]]:
        return each(items, same, concurrency=200)

    settings(BSP_MAX_QUEUE_SIZE=256, BSP_MAX_EXPORT_BATCH_SIZE=256)
    async with site.runtime() as runtime:
        await runtime.run(wide, list(range(1500)))
    assert len(collector.named("same")) == 1500
